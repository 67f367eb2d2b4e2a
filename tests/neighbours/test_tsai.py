import pytest
from fastai.vision.all import *

from tests.harness import same_as_one
from tests.learners import report

pytestmark = pytest.mark.neighbours


def test_classifier_regressor_and_weighted_and_partial_loaders(n):
    def scenario(w):
        import tsai.basics as ts

        if not w.is_oracle:
            __import__("fastai_dist")
        series = np.random.default_rng(0).normal(size=(92, 2, 16)).astype("float32")
        signal = series[:, 0].mean(1)
        labels = np.array(list("abc"))[np.digitize(signal, [-0.1, 0.1])]
        splits = list(range(61)), list(range(61, 92))
        common = dict(
            splits=splits, bs=w.bs(5), arch="InceptionTimePlus", arch_config=dict(nf=2, depth=1), opt_func=SGD
        )

        def classifier(**options):
            return ts.TSClassifier(
                series, labels, tfms=[None, ts.TSClassification()], metrics=accuracy, **common, **options
            )

        cases = {
            "classifier": lambda: classifier(batch_tfms=ts.TSStandardize(by_sample=True)),
            "regressor": lambda: ts.TSRegressor(
                series, signal, tfms=[None, ts.TSRegression()], batch_tfms=ts.TSStandardize(), metrics=rmse, **common
            ),
            "weighted": lambda: classifier(weights=np.arange(1.0, 93)),
            "partial": lambda: classifier(partial_n=0.6),
        }
        results = {}
        for name, make in cases.items():
            set_seed(0)
            sys.modules["tsai.utils"].rng = np.random.default_rng(w.rank)  # which set_seed does not reach
            learn = make()
            if name == "regressor":  # the statistics are those of one batch, whose size differs from the oracle's
                standardize = learn.dls.after_batch[0]
                standardize.mean, standardize.std = torch.zeros(1), torch.ones(1)
            with w.ctx(learn):
                learn.fit(1, 0.05)
                learn.fit_one_cycle(1, 0.05)
                results[name] = report(learn), learn.get_preds(), learn.get_X_preds(series[61:], bs=w.bs(4))[0]
        return results

    results = same_as_one(scenario, n, machines=1, imports=n == 3)
    assert len(results["classifier"][2]) == 31
