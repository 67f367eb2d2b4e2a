import pytest
from fastai.vision.all import *

from tests.harness import same_as_one
from tests.learners import fitted, learner, report

pytestmark = pytest.mark.neighbours


def test_optimizers_ema_metrics_profiler_and_lr_find(n, recipe):
    shim = recipe("fastxtend")

    def scenario(w):
        exec(shim, {})
        from fastxtend import metrics
        from fastxtend.callback import ema, lr_finder, profiler  # noqa: F401
        from fastxtend.optimizer import adan, fused, lion, stableadam

        if not w.is_oracle:
            __import__("fastai_dist")
        optimizers = {
            "ranger": fused.ranger(foreach=True),
            "adam": fused.adam(foreach=True),
            "lamb": fused.lamb(foreach=True),
            "sgd": fused.sgd(mom=0.9, foreach=True),
            "adan": adan.adan(foreach=True),
            "lion": lion.lion(foreach=True),
            "stableadam": stableadam.stableadam(foreach=True),
        }
        results = {name: fitted(w, learner(w, opt_func=opt_func), 3) for name, opt_func in optimizers.items()}

        learn = learner(w, cbs=ema.EMACallback(decay=0.9), train=50, norm=True)
        results["ema"] = fitted(w, learn), learn.model_ema.state_dict()

        both, smooth = metrics.LogMetric.Both, metrics.MetricType.Smooth
        chosen = [
            metrics.Accuracy(log_metric=both),
            metrics.Accuracy(metric_type=smooth, log_metric=metrics.LogMetric.Train),
            metrics.F1Score(average="macro"),
            error_rate,
        ]
        results["metrics"] = fitted(w, learner(w, metrics=chosen))

        learn = learner(w).profile(mode=profiler.ProfileMode.Simple, show_report=False)
        results["profiler"] = fitted(w, learn), list(learn.profile_report["Number of Calls"])

        learn = learner(w)
        with w.ctx(learn):
            learn.lr_find(end_lr=0.1, num_it=12, show_plot=False, suggest_funcs=None)
            found = report(learn)["losses"]
            learn.fit(1)
        results["lr_find"] = found, report(learn), type(learn.dls.valid).__name__
        return results

    same_as_one(scenario, n, machines=1, imports=n == 3)
