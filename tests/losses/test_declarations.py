"""Predictions that are too large to gather, and what the user can declare of a loss or a metric."""

import psutil
import pytest
from fastai.vision.all import *

from tests.harness import assert_close, ranks, same_as_one
from tests.losses.regression import error, regression, trained


def declared(func, reduction):
    func.batch_reduction = reduction
    return func


def test_a_declared_loss_or_metric_is_exact_and_sees_only_its_slice(n):
    def scenario(w):
        lengths = []

        def total(pred, y):
            lengths.append(len(pred))
            return error(pred, y).sum()

        count = lambda pred, y: (~y.isnan()).sum()
        functions = {
            "mean": declared(lambda pred, y: total(pred, y) / len(y), "mean"),
            "sum": declared(lambda pred, y: total(pred, y) / 8, "sum"),
            "ratio": declared(lambda pred, y: total(pred, y) / count(pred, y).clamp(min=1), count),
        }
        metrics = list(functions.values())
        results = {name: trained(w, regression(w, f, missing=0.6, metrics=metrics)) for name, f in functions.items()}
        assert max(lengths) == 6 // w.size
        results["gather"] = trained(w, regression(w, declared(lambda p, y: total(p, y).sqrt(), "gather")))
        return results

    same_as_one(scenario, n)


def test_a_gather_that_cannot_fit_stops_the_fit_before_its_first_step_and_names_the_declaration():
    def scenario(w):
        boundary = sys.modules["fastai_dist.gathering.boundary"]
        boundary._LARGE = 60  # bytes: the predictions and targets have more, and the probe's sample has not
        psutil.virtual_memory = lambda: SimpleNamespace(available=10**9 if w.on(0) else 100)

        def masked(pred, y):
            return error(pred, y).sum() / ((~y.isnan()).sum() + 1)

        learn = regression(w, masked)
        before = deepcopy(learn.model.state_dict())
        with pytest.raises(RuntimeError, match="The loss masked needs the global batch.*MiB free.*batch_reduction"):
            trained(w, learn)
        assert_close(learn.model.state_dict(), before, 0)

    ranks(scenario)


def test_an_unknown_declaration_is_refused():
    def scenario(w):
        with pytest.raises(ValueError, match="batch_reduction='average' on <lambda>.*'mean', 'sum', 'gather'"):
            trained(w, regression(w, declared(lambda pred, y: pred.mean(), "average")))

    ranks(scenario)


def test_fastais_and_torchs_losses_are_known_and_subclasses_that_change_them_are_not():
    from fastai_dist.losses.known import Kind, reduction_of

    class Root(nn.MSELoss):
        def forward(self, pred, y):
            return super().forward(pred, y).sqrt()

    class Configured(CrossEntropyLossFlat):
        def decodes(self, x):
            return x

    kinds = {
        Kind.CLASS_MEAN: [CrossEntropyLossFlat(), Configured(), F.nll_loss, LabelSmoothingCrossEntropyFlat()],
        Kind.MEAN: [MSELossFlat(), FocalLossFlat(), nn.BCEWithLogitsLoss(), partial(F.kl_div, reduction="batchmean")],
        Kind.SUM: [DiceLoss(), nn.CrossEntropyLoss(reduction="sum"), partial(F.l1_loss, reduction="sum")],
        None: [Root(), BaseLoss(Root), lambda pred, y: F.mse_loss(pred, y), partial(F.mse_loss, weight=torch.ones(1))],
    }
    for kind, losses in kinds.items():
        assert [getattr(reduction_of(loss), "kind", None) for loss in losses] == [kind] * len(losses)
