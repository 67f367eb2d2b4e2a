"""On GPUs, whose kernels do not repeat to the bit, the probe still divides good models, and still refuses others."""

import pytest
from fastai.vision.all import *

from tests.applications import small_resnet, text
from tests.global_batch.parts import MIXING_LAYERS
from tests.harness import Gpus, ranks, rows_seen, same_as_one
from tests.learners import at, fitted, learner

NOISY = Gpus(noise=1e-6)


def saved_bytes(w, learn, cbs):
    """Train an epoch. Returns the most rows that a layer saw, and the most bytes that a step saved for backward."""
    steps = defaultdict(int)

    def count(tensor):
        steps[learn.train_iter] += 0 if tensor.is_leaf and tensor.requires_grad else tensor.nbytes
        return tensor

    with rows_seen() as seen, torch.autograd.graph.saved_tensors_hooks(count, noop), learn.no_bar():
        fitted(w, learn, 1, cbs=cbs)
    return max(map(max, seen.values())), max(size for step, size in steps.items() if step)


def assert_stay_divided(makers):
    """Each of `makers` gives a Learner whose `bs` is 4. One process at that size is what a rank may use."""

    def scenario(w):
        def measured(make, cbs):
            set_seed(0)
            return saved_bytes(w, make(), cbs)

        logger = lambda: at("after_batch", lambda learn: print(learn.loss.item(), learn.pred.shape, learn.y.shape))
        watchers = {"alone": lambda: None, "ActivationStats": ActivationStats, "a logger": logger}
        return {(name, how): measured(make, cbs()) for name, make in makers.items() for how, cbs in watchers.items()}

    [alone] = ranks(scenario, 1, gpus=NOISY, limit=220)
    for found in ranks(scenario, 2, gpus=NOISY, limit=220):
        for case, (rows, size) in found.items():
            assert rows == alone[case][0] and size < 1.2 * alone[case][1], (case, rows, size, alone[case])


def pictures(masks=False):
    items = [(torch.randn(3, 32, 32), torch.randint(2, (32, 32) if masks else ())) for _ in range(24)]
    dls = DataLoaders(*(TfmdDL(part, bs=4, num_workers=0) for part in (items, items[:8])), device=default_device())
    dls.c = 2
    return dls


@pytest.mark.slow
@pytest.mark.gpu(cards=2)
def test_a_unet_and_awd_lstm_stay_divided():
    unet = lambda: unet_learner(
        pictures(True), small_resnet, False, pretrained=False, loss_func=CrossEntropyLossFlat(axis=1)
    )
    assert_stay_divided({"unet": unet, "AWD-LSTM": partial(text, 4), "classifier": partial(text, 4, is_lm=False)})


@pytest.mark.neighbours
def test_timms_resnet_and_vit_and_bert_stay_divided():
    def from_timm(name, **options):
        import timm

        return Learner(pictures(), timm.create_model(name, num_classes=2, **options), CrossEntropyLossFlat())

    def bert():
        from transformers import BertConfig, BertForSequenceClassification

        class Logits(Module):
            def __init__(self):
                sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
                self.bert = BertForSequenceClassification(BertConfig(vocab_size=30, **sizes))

            def forward(self, ids):
                return self.bert(ids, attention_mask=ids > 0).logits

        items = [(torch.randint(30, (12,)), tensor(index % 2)) for index in range(24)]
        dls = DataLoaders(*(TfmdDL(items, bs=4, num_workers=0) for _ in range(2)), device=default_device())
        return Learner(dls, Logits(), CrossEntropyLossFlat())

    vit = partial(from_timm, "vit_tiny_patch16_224", img_size=32, depth=2, drop_path_rate=0.1)
    assert_stay_divided({"resnet": partial(from_timm, "resnet10t"), "ViT": vit, "BERT": bert})


@pytest.mark.gpu(cards=2)
def test_layers_that_mix_rows_are_still_found_and_the_replicas_are_not_said_to_drift():
    def scenario(w):
        warnings.filterwarnings("error", category=UserWarning, module="fastai_dist")
        make = lambda name: lambda: nn.Sequential(nn.Linear(5, 8), MIXING_LAYERS[name](), nn.Linear(8, 3))
        names = "batch statistics", "a gate that opens", "codebook", "batch norm on a table"
        return {name: fitted(w, learner(w, train=50, model=make(name)), 1) for name in names}

    same_as_one(scenario, 2, gpus=Gpus(noise=1e-7))
