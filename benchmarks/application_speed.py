"""The time that fastai's applications take on 2 ranks: for a training batch, and for users' other calls."""

import os
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from fastai.vision.all import Callback, CancelFitException, set_seed, to_device

from tests.harness import ranks

from .applications import APPLICATIONS
from .contenders import import_fastai_distributed, second_epoch

BASELINE = "fastai.distributed"
BARE = "bare DDP loop"
CALLED = ("vision", "tabular")


def ours(app, w, over_gloo=False, **options):
    if over_gloo:
        os.environ["LOCAL_RANK"] = "0"
    import fastai_dist  # noqa: F401

    learn = _learner(app, w.size)
    return learn, learn.distrib_ctx(**options)


def stock(app, w):
    import_fastai_distributed()
    learn = _learner(app, w.size)
    return learn, learn.distrib_ctx(sync_bn=False)


def silent(app, w):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    return _learner(app, 1), nullcontext()


def _learner(app, size):
    set_seed(0)
    return app.learner(size)


LEARNERS = {
    "fastai_dist": ours,
    "fastai_dist over gloo": partial(ours, over_gloo=True),
    "fastai_dist over gloo, sync_bn=False": partial(ours, over_gloo=True, sync_bn=False),
    BASELINE: stock,
    "Learners that never communicate": silent,
}


@contextmanager
def _quiet(contender, name, w):
    learn, context = LEARNERS[contender](APPLICATIONS[name], w)
    with learn.no_bar(), learn.no_logging(), context:
        yield learn


def _epoch(contender, name, w):
    if contender == BARE:
        dist.init_process_group("gloo")
        return bare_epoch(APPLICATIONS[name], w)
    with _quiet(contender, name, w) as learn:
        return learner_epoch(learn)


def learner_epoch(learn):
    """The seconds of the second epoch's training. No callback times it, so the Learner has only fastai's."""
    seconds, train = [], learn._do_epoch_train
    learn._do_epoch_train = lambda: seconds.append(_seconds(train))
    learn._do_epoch_validate = lambda: None
    learn.fit(2)
    return seconds[-1]


def bare_epoch(app, w, convert=lambda model: model):
    """The Learner's model and loss, with fused Adam and bucket views. Tables are in memory as tensors already."""
    learn = _learner(app, 1)
    learn.dls.to(w.device)
    model = convert(learn.model.to(w.device).train())
    set_seed(w.rank)
    batches = to_device(list(learn.dls.train), w.device) if app.is_table else learn.dls.train
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    opt = torch.optim.AdamW([param for param in ddp.parameters() if param.requires_grad], fused=True)

    def epoch():
        for *inputs, target in batches:
            output = ddp(*(x.as_subclass(torch.Tensor) for x in inputs))
            loss = learn.loss_func(output[0] if isinstance(output, tuple) else output, target)
            loss.backward()
            opt.step()
            opt.zero_grad(set_to_none=False)
        loss.item()  # waits for a GPU

    return second_epoch(epoch)


class _FirstBatch(Callback):
    def after_batch(self):
        raise CancelFitException


def _calls(contender, name, w):
    """The seconds of each call. All but the first two are made twice, and the second is timed."""
    with _quiet(contender, name, w) as learn:
        once = {
            "first batch": partial(learn.fit, 1, cbs=_FirstBatch()),
            "lr_find": partial(learn.lr_find, num_it=12, stop_div=False, show_plot=False, suggest_funcs=None),
        }
        if contender == BASELINE:
            del once["lr_find"]  # it never ends: only rank 0 reloads the weights, and waits there for the others
        twice = {"validate": learn.validate, "get_preds": learn.get_preds, "save": partial(learn.save, "model")}
        if name == "vision":
            twice["tta"] = partial(learn.tta, n=1)
        return {
            **{call: _seconds(func) for call, func in once.items()},
            **{c: second_epoch(f) for c, f in twice.items()},
        }


def _seconds(func):
    began = time.perf_counter()
    func()
    return time.perf_counter() - began


def _on_two_ranks(scenario, *args):
    return ranks(partial(scenario, *args), imports=False, env=lambda rank: {"LOCAL_RANK": rank}, limit=120)


def _takes_part(contender, name):
    return "sync_bn" not in contender or name.startswith(("vision", "tabular"))


def training(rounds, names):
    times = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name in names or APPLICATIONS:
            for contender in filter(partial(_takes_part, name=name), [*LEARNERS, BARE]):
                seconds = max(_on_two_ranks(_epoch, contender, name))
                times[name][contender].append(1000 * seconds / APPLICATIONS[name].batches)
    _table(f"ms a training batch (times faster than {BASELINE})", times, [*LEARNERS, BARE])


def calls(rounds):
    times = defaultdict(lambda: defaultdict(list))
    contenders = [contender for contender in LEARNERS if "sync_bn" not in contender]
    for _ in range(rounds):
        for name in CALLED:
            for contender in contenders:
                by_rank = _on_two_ranks(_calls, contender, name)
                for call in by_rank[0]:
                    times[f"{name}: {call}"][contender].append(1000 * max(seconds[call] for seconds in by_rank))
    _table(f"ms a call (times faster than {BASELINE})", times, contenders)


def _table(title, times, contenders):
    print(f"\n| {title} | {' | '.join(contenders)} |\n|---|{'---|' * len(contenders)}")
    for name, row in times.items():
        ms = {contender: median(values) for contender, values in row.items()}
        ratios = {c: f" ({ms[BASELINE] / ms[c]:.2f})" if BASELINE in ms else "" for c in ms}
        cells = (f"{ms[c]:.1f}{ratios[c]}" if c in ms else "" for c in contenders)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
