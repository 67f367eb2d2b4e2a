"""What code of the user's own costs on 2 ranks, what one process's dropout does, and how long a probe takes."""

import sys
import time
from functools import partial
from statistics import median

from fastai.text.all import *
from fastai.vision.all import *
from torch.utils import data
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import oracle, ranks

from .contenders import Stopwatch
from .workloads import WORKLOADS


class Centre(Module):
    def forward(self, x):
        return x - x.mean(0)


class Blend(Callback):
    def before_batch(self):
        self.learn.xb = (self.x.lerp(self.x.flip(0), 0.2),)


class LogsLoss(Callback):
    def after_batch(self):
        self.last = self.loss.item()


class Brighten(Transform):
    def encodes(self, x: Tensor):
        return x * (1 + 0.1 * torch.rand(len(x), 1, 1, 1)) if x.ndim == 4 else x


def own_loss(pred, target):
    return F.cross_entropy(pred, target)


def declared_loss(pred, target):
    return F.cross_entropy(pred, target)


declared_loss.batch_reduction = "mean"


def of_workload(name, w, batches, layer_at=None, after_batch=None, loss_func=None, cbs=None):
    load = WORKLOADS[name]
    items, model = load.items(2 * load.bs * batches), load.model()
    if layer_at is not None:
        model.insert(layer_at, Centre())
    make = lambda items: DataLoader(items, bs=w.bs(load.bs), after_batch=after_batch, device="cpu")
    dls = DataLoaders(make(items), make([]), device="cpu")
    return Learner(dls, model, loss_func or CrossEntropyLossFlat(), cbs=cbs and cbs())


def texts(w, batches, pads):
    """A bag of embeddings. Without `pads`, the texts are as long as the longest already."""
    lengths = torch.randint(16, 129, (64 * batches,)).tolist()
    items = [(torch.randint(1, 1000, (length if pads else 128,)), tensor(length % 2)) for length in lengths]
    pad = lambda rows: (nn.utils.rnn.pad_sequence([x for x, _ in rows], True), torch.stack([y for _, y in rows]))
    make = lambda items: data.DataLoader(items, w.bs(32), collate_fn=pad if pads else None)
    layers = nn.Embedding(1000, 128), nn.Linear(128, 256), nn.ReLU(), Lambda(lambda x: x.mean(1)), nn.Linear(256, 2)
    return Learner(DataLoaders(make(items), make([]), device="cpu"), nn.Sequential(*layers), CrossEntropyLossFlat())


def with_loaders(items, bs, model, **kwargs):
    dls = DataLoaders(DataLoader(items, bs=bs), DataLoader([], bs=bs), device="cpu")
    return Learner(dls, model, CrossEntropyLossFlat(), **kwargs)


def resnet(w, batches, arch=resnet18, size=64):
    model = create_vision_model(arch, 10, pretrained=False)
    return with_loaders([(torch.randn(3, size, size), index % 10) for index in range(16 * batches)], 8, model)


def awd_lstm(w, batches):
    model = get_language_model(AWD_LSTM, 2000, {**awd_lstm_lm_config, "emb_sz": 200, "n_hid": 400})
    return with_loaders(
        [tuple(torch.randint(2000, (2, 36))) for _ in range(32 * batches)], 16, model, cbs=rnn_cbs(2, 1)
    )


def bert(w, batches):
    from transformers import BertConfig, BertForSequenceClassification

    class Logits(Module):
        def __init__(self):
            sizes = dict(hidden_size=128, num_hidden_layers=4, num_attention_heads=4, intermediate_size=512)
            self.bert = BertForSequenceClassification(BertConfig(vocab_size=2000, **sizes))

        def forward(self, ids):
            return self.bert(ids).logits

    return with_loaders([(torch.randint(2000, (64,)), index % 2) for index in range(32 * batches)], 16, Logits())


conv, small = partial(of_workload, "conv"), partial(of_workload, "small")
# By the case that they are compared with: the number of batches, and the Learners.
OWN_CODE = {
    "conv": (12, {
        "conv": conv,
        "conv, with a layer that mixes rows after the sixth convolution": partial(conv, layer_at=12),
        "conv, with a callback that mixes the images": partial(conv, cbs=Blend),
        "conv, with a batch transform": partial(conv, after_batch=Brighten()),
    }),
    "small": (200, {
        "small": small,
        "small, with a callback that reads the loss": partial(small, cbs=LogsLoss),
        "small, with a declared loss": partial(small, loss_func=declared_loss),
        "small, with a loss that is not declared": partial(small, loss_func=own_loss),
    }),
    "texts": (40, {
        "texts of one length": partial(texts, pads=False),
        "texts, with a collate function that pads": partial(texts, pads=True),
    }),
}  # fmt: skip
DROPOUT = {"resnet18 with fastai's head": resnet, "AWD-LSTM": awd_lstm, "BERT": bert}


def _fit(learn, w, epochs, cbs=None):
    with learn.no_bar(), learn.no_logging(), w.ctx(learn):
        learn.fit(epochs, cbs=cbs)


def _milliseconds(make, batches, w, draws_as_they_come=False):
    if draws_as_they_come:  # each rank then draws for its slice from the shared state: the least that dropout can cost
        sys.modules["fastai_dist.global_batch.draws"].Draws.modules = set()
        sys.modules["fastai_dist.global_batch.draws"].Draws.are_all_private = False
    set_seed(0)
    watch = Stopwatch()
    _fit(make(w, batches), w, 2, watch)
    return 1000 * watch.seconds / batches


def _arithmetic(make, w):
    """Of two batches, without the first, in which the probe runs."""
    totals = []
    for batches in (1, 3):
        set_seed(0)
        learn = make(w, batches)
        with FlopCounterMode(display=False) as counter:
            _fit(learn, w, 1)
        totals.append(counter.get_total_flops())
    return totals[1] - totals[0]


def _probing_seconds(w):
    verdicts = sys.modules["fastai_dist.global_batch.verdicts"].Verdicts
    probe, spent = verdicts.probe, []

    def timed(*args, **kwargs):
        began = time.perf_counter()
        verdict = probe(*args, **kwargs)
        spent.append(time.perf_counter() - began)
        return verdict

    verdicts.probe = timed
    learn = resnet(w, 1, resnet50, 224)
    learn.dls.loaders[1] = learn.dls.train
    _fit(learn, w, 1)
    return sum(spent)


def _take_turns(rounds, cases):
    times = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            times[name].append(max(ranks(case, limit=600)))
    return times


def _spread(times):
    return f"{median(times):.1f} ({min(times):.1f}-{max(times):.1f})"


def own_code(rounds):
    print(f"\n| | ms a batch: median (range) of {rounds} | times the first | a rank's arithmetic |\n|---|---|---|---|")
    for group, (batches, cases) in OWN_CODE.items():
        times = _take_turns(rounds, {name: partial(_milliseconds, make, batches) for name, make in cases.items()})
        first = median(next(iter(times.values())))
        for name, make in cases.items():
            count = partial(_arithmetic, make)
            share = f"{max(ranks(count)) / oracle(count, 2):.0%}" if group == "conv" else ""
            print(f"| {name} | {_spread(times[name])} | {median(times[name]) / first:.2f} | {share} |", flush=True)
    print(f"\nProbing resnet50 at 224 pixels, for training and validation: {max(ranks(_probing_seconds)):.1f} s")


def dropout(rounds):
    print(f"\n| ms a batch: median (range) of {rounds} | by default | with masks for the slice only |\n|---|---|---|")
    for name, make in DROPOUT.items():
        cases = {least: partial(_milliseconds, make, 6, draws_as_they_come=least) for least in (False, True)}
        print(f"| {name} | {' | '.join(map(_spread, _take_turns(rounds, cases).values()))} |", flush=True)
