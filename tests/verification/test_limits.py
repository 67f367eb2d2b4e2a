"""Models that need loading first are compared. What cannot be compared gets a warning with the cause, and no error."""

import psutil
import pytest
from fastai.vision.all import *

from tests.harness import assert_close, ranks
from tests.learners import learner, mlp, per_rank, points
from tests.verification.checking import assert_all_pass, verdict

pytestmark = pytest.mark.slow


class ReturnsLoss(Module):
    def __init__(self):
        self.first, self.second = nn.Linear(5, 4), nn.Linear(4, 5)

    def forward(self, x):
        return F.mse_loss(self.second(self.first(x)), x)


def on_meta():
    with torch.device("meta"):
        return mlp(norm=True)


def test_weights_are_loaded_for_both_runs_and_a_model_on_meta_stays_there():
    def scenario(w):
        stored = mlp(norm=True).state_dict()
        built, empty = learner(w, norm=True, seed=1), learner(w, model=on_meta)
        before = deepcopy(built.model.state_dict())
        results = {
            "built": verdict(built, weights=stored),
            "meta": verdict(empty, shard="model", weights=stored),
            "meta, no weights": verdict(empty),
        }
        with_loss = learner(w, model=ReturnsLoss, loss_func=lambda loss, _: loss, metrics=None)
        results["only a loss"] = verdict(with_loss, shard="model", shard_units=[with_loss.model.first])
        assert_close(built.model.state_dict(), before, tol=0)
        assert empty.opt is None and all(param.is_meta for param in empty.model.parameters())
        with empty.distrib_ctx(shard="model", weights=stored), warnings.catch_warnings(record=True) as caught:
            in_shards = verdict(empty)
            with empty.unsharded():
                assert_close(empty.model.state_dict(), stored, tol=0)
            empty.fit(1)
        return results, in_shards, [str(warning.message) for warning in caught]

    results, in_shards, warned = zip(*ranks(scenario, 2))
    assert_all_pass(results)
    assert [error for _, error in in_shards] == [None, None]
    assert any("Call verify_distributed before distrib_ctx" in text for text in warned[0])


def test_what_cannot_be_compared_is_said_and_not_refused():
    def scenario(w):
        def said(learn):
            with warnings.catch_warnings(record=True) as caught:
                table, error = verdict(learn)
            assert error is None
            return table + "".join(str(warning.message) for warning in caught)

        after = lambda func, declare=noop: learner(w, model=lambda: nn.Sequential(mlp(), declare(Lambda(func))))
        items = (item for item in points(20))
        results = {
            "on batches of a few rows it raises RuntimeError: shape": said(after(lambda x: x.view(8, 3))),
            "draws its own random numbers": said(after(lambda x: x + tensor(np.random.rand(len(x), 3)), per_rank)),
            "use up the items": said(learner(w, dls=lambda: DataLoaders(DataLoader(items, bs=4), []))),
        }
        assert len(list(items)) == 20
        psutil.virtual_memory = lambda: SimpleNamespace(available=10**9 if w.on(0) else 100)
        return {**results, "memory cannot hold it": said(learner(w))}

    for cause, text in ranks(scenario, 2)[0].items():
        assert cause in text and "has not checked the model" in text, text
