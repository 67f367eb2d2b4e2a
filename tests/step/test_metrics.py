"""Validation loss and metrics have the value that they have in one process, on every rank."""

from fastai.vision.all import *

from tests.harness import same_as_one
from tests.learners import fitted, learner, points


class Spread(Metric):
    """Keeps a state that cannot be added up, and looks at the inputs."""

    def reset(self):
        self.batches = []

    def accumulate(self, learn):
        self.batches.append(float(learn.pred.std(correction=0) + learn.x.max() + learn.y.float().median()))

    @property
    def value(self):
        return self.batches[-1] + sum(self.batches) if self.batches else None


def largest(pred, y):
    return float(pred.max())


def test_every_kind_of_metric_for_any_size(n):
    def scenario(w):
        results = []
        for size in (0, 1, 2, 33):
            usual = [accuracy, error_rate, partial(top_k_accuracy, k=2), F1Score(average="macro")]
            for metrics in (usual + [Perplexity()] * (size > 0), [accuracy, Spread(), largest]):
                results.append(fitted(w, learner(w, valid=size, metrics=metrics), 1)["log"])
        return results

    same_as_one(scenario, n)


def test_train_metrics(n):
    def scenario(w):
        learn = learner(w, metrics=[accuracy, Spread(), BalancedAccuracy()])
        learn.recorder.train_metrics = True
        return fitted(w, learn)

    assert len(same_as_one(scenario, n)["log"][0]) == 8


def test_segmentation_metrics(n):
    def scenario(w):
        results = []
        for classes, metrics in ((2, [Dice(), JaccardCoeff()]), (3, [DiceMulti(), JaccardCoeffMulti()])):
            set_seed(1)
            data = [(torch.randn(2, 4, 4), (torch.rand(4, 4) ** (1 + i % 5) * classes).long()) for i in range(23)]
            dls = DataLoaders(TfmdDL(data, bs=w.bs(3)), TfmdDL(data, bs=w.bs(3)))
            loss = CrossEntropyLossFlat(axis=1)
            learn = Learner(dls, nn.Conv2d(2, classes, 1), loss, metrics=[*metrics, foreground_acc])
            with w.ctx(learn):
                results.append(learn.validate())
        return results

    same_as_one(scenario, n)


def test_loss_metrics_and_regression_metrics(n):
    class Parts:
        def __call__(self, pred, y):
            self.absolute, self.squared = (pred[:, 0] - y).abs().mean(), (pred[:, 0] - y).square().mean()
            return self.absolute + self.squared

    def scenario(w):
        data = [(x, y.float()) for x, y in points(29)]
        dls = lambda: DataLoaders(TfmdDL(data, bs=w.bs(4)), TfmdDL(data, bs=w.bs(4)))
        metrics = [*LossMetrics("absolute,squared"), rmse, mae, R2Score(), SpearmanCorrCoef()]
        return fitted(
            w, learner(w, dls=dls, model=lambda: nn.Linear(5, 1), loss_func=Parts(), metrics=deepcopy(metrics))
        )

    same_as_one(scenario, n)


def test_subclasses_of_fastais_metrics_torchmetrics_and_a_metric_that_reads_the_loss(n):
    class Margins(AccumMetric):
        def accum_values(self, preds, targs, learn=None):
            super().accum_values(preds - preds.mean(0), targs)

    class Renamed(AvgMetric):
        name = "renamed"

    class WorstLoss(Metric):
        def reset(self):
            self.worst = 0.0

        def accumulate(self, learn):
            self.worst = max(self.worst, float(learn.loss))

        value = property(lambda self: self.worst)

    class Wrapped(Metric):
        def __init__(self, inner):
            self.inner = inner

        def reset(self):
            self.inner.reset()

        def accumulate(self, learn):
            self.inner.update(learn.pred.detach(), learn.y)

        value = property(lambda self: float(self.inner.compute().sum()))

    def scenario(w):
        from torchmetrics import ConfusionMatrix

        margins = Margins(lambda preds, _: preds.abs().mean(), flatten=False, name="margins")
        metrics = [margins, Renamed(accuracy), WorstLoss(), Wrapped(ConfusionMatrix("multiclass", num_classes=3))]
        learn = learner(w, valid=33, metrics=metrics, loss_func=CrossEntropyLossFlat(weight=tensor([1.0, 2, 3])))
        return fitted(w, learn)

    assert same_as_one(scenario, n, machines=1)["log"][-1][-1] == 33
