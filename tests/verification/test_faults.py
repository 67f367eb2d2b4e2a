"""`verify_distributed` raises on every rank if a declaration is wrong, and names what differs and the declaration."""

import pytest
from fastai.vision.all import *

from tests.harness import ranks
from tests.learners import at, learner, loaders, per_rank, points
from tests.verification.checking import lines, verdict

ON_THREE_RANKS = ("mixing layer", "transform", "metric")


class Block(Module):
    """Applies `mix` between two layers."""

    def __init__(self, mix):
        self.first, self.second, self.mix = nn.Linear(5, 8), nn.Linear(8, 3), mix

    def forward(self, x):
        return self.second(self.mix(self.first(x)).tanh())


class MinibatchStd(Module):
    def forward(self, x):
        return x + x.std(0)


class Centres(Module):
    def __init__(self):
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.detach().mean(0), 0.1)
        return x


class BatchStandardise(Transform):
    def encodes(self, x: Tensor):
        return (x - x.mean()) / x.std() if x.is_floating_point() else x


def declared(func, reduction):
    def own(pred, y):
        return func(pred, y)

    own.batch_reduction = reduction
    return own


def worst(pred, y):
    return F.cross_entropy(pred, y, reduction="none").max()


def centre_gradient(x):
    if x.requires_grad:
        x.register_hook(lambda grad: grad - grad.mean(0))
    return x


def cases(w):
    """By name: a function that gives the Learner, the options, and what the message must say."""
    block = lambda mix: lambda: learner(w, model=lambda: nn.Sequential(OrderedDict(block=Block(per_rank(mix)))))
    other_items = lambda: DataLoaders(*(TfmdDL(points(30, w.rank), bs=4, num_workers=0) for _ in range(2)))
    standardised = lambda: loaders(4, after_batch=[per_rank(BatchStandardise())])
    shift = per_rank(at("before_batch", lambda learn: setattr(learn, "xb", (learn.x - learn.x[0],))))
    summed = partial(F.cross_entropy, reduction="sum")
    in_validation = Lambda(lambda x: x if torch.is_grad_enabled() else x.roll(1, 0))
    return {
        "mixing layer": (block(MinibatchStd()), {}, "the layer block.mix (MinibatchStd) is declared per_rank"),
        "sync_bn": (lambda: learner(w, norm=True), {"sync_bn": False}, "sync_bn=False has each rank normalise"),
        "buffer": (block(Centres()), {}, "the buffer block.mix.centre differs"),
        "transform": (lambda: learner(w, dls=standardised), {}, "BatchStandardise is declared per_rank"),
        "loss": (lambda: learner(w, loss_func=declared(summed, "mean")), {}, "own is declared to be a mean over rows"),
        "metric": (lambda: learner(w, metrics=[accuracy, declared(worst, "mean")]), {}, "the metric own differs"),
        "other items": (lambda: learner(w, dls=other_items), {}, "The ranks disagree on the items"),
        "in validation": (block(in_validation), {}, "the valid_loss differs"),
        "backward": (block(Lambda(centre_gradient)), {}, "the gradient of block.first."),
        "callback": (lambda: learner(w, norm=True, cbs=[MixUp(), shift]), {}, "At is declared per_rank"),
    }


def run(is_chosen, n):
    def scenario(w):
        chosen = {name: case for name, case in cases(w).items() if is_chosen(name)}
        return {name: (*verdict(make(), **options), said) for name, (make, options, said) in chosen.items()}

    results = ranks(scenario, n, limit=200)
    wrong = [
        f"--- {name}, rank {rank}\n{table}{error}"
        for rank, own in enumerate(results)
        for name, (table, error, said) in own.items()
        if said not in (error or "") or error != results[0][name][1]
    ]
    assert not wrong, "\n".join(wrong)
    return {name: lines(table) for name, (table, _, _) in results[0].items()}


@pytest.mark.slow
def test_a_layer_a_transform_and_a_metric_are_named():
    tables = run(lambda name: name in ON_THREE_RANKS, 3)
    assert tables["transform"]["training loss"] == "DIFFERENT"
    assert [name for name, said in tables["metric"].items() if "DIFFERENT" in said] == ["own"]


@pytest.mark.slow
def test_each_other_kind_of_fault_is_named():
    run(lambda name: name not in ON_THREE_RANKS, 2)


@pytest.mark.slow
def test_the_options_are_those_of_the_context_and_a_fit_refuses_the_call():
    def scenario(w):
        learn = learner(w, norm=True)
        inside_a_fit = []
        with learn.distrib_ctx(sync_bn=False):
            errors = [verdict(learn)[1], verdict(learn, sync_bn=True)[1]]
        learn.fit(
            1, cbs=[w.fd.DistributedTrainer(), at("before_fit", lambda _: inside_a_fit.append(verdict(learn)[1]))]
        )
        return errors + inside_a_fit

    for of_context, given, inside_a_fit in ranks(scenario, 2):
        assert "sync_bn=False" in of_context
        assert given is None
        assert "cannot run inside a fit" in inside_a_fit


@pytest.mark.slow
def test_a_gradient_that_is_far_off_is_not_called_the_same_where_rounding_is_magnified():
    def depends_on_the_rows(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: grad * (1.3 if len(grad) < 7 else 1))

    def scenario(w):
        set_seed(0)
        dl = DataLoader([(torch.randn(3, 32, 32), index % 2) for index in range(7)], bs=4)
        learn = Learner(DataLoaders(dl, dl), resnet50(num_classes=2), CrossEntropyLossFlat())
        learn.model.conv1.register_forward_hook(per_rank(depends_on_the_rows))
        return verdict(learn)[0]

    assert lines(ranks(scenario, limit=200)[0])["gradients"].startswith(("DIFFERENT", "not compared"))
