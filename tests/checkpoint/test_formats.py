"""Stored checkpoints of format 2, which every later release must open. Those of format 1 are in test_folder.py."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, oracle, values
from tests.learners import at, fitted, learner, mlp, points, throw

FIXTURES = Path(__file__).parent / "fixtures" / "format-2"


def partly_frozen():
    model = mlp(norm=True)
    model[0].requires_grad_(False)
    return model


def script(w, shard=None, stop=None, **changes):
    """What wrote the fixtures: with stop=9, on 2 ranks, with shard=None or 'model', and frozen._WORTH_A_FILE = 1."""
    learn = learner(w, bs=8, train=50, model=partly_frozen, **changes)
    cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", 2, keep=1)]
    cbs += [SaveModelCallback(min_delta=9), CSVLogger()]
    cbs.append(at("before_batch", throw(SystemExit(0)), lambda learn: learn.train_iter == stop))
    return fitted(w, learn, 2, {"shard": shard, "split_batches": True}, cbs=cbs)


@pytest.mark.parametrize("kind", ["plain", "sharded"])
@pytest.mark.slow
def test_a_stored_one_loads_refuses_another_experiment_and_resumes(tmp_path, kind):
    """The fit ends by loading the best model, of epoch 0, which only the checkpoint has."""

    def unbroken(w):
        weights = {}
        note = at("before_batch", lambda x: weights.update(deepcopy(x.model.state_dict())), lambda x: x.train_iter == 8)
        return weights, script(w, cbs=note), pd.read_csv("history.csv").drop(columns="time").values

    def resumed(w):
        loaded = learner(w, model=partly_frozen, seed=1).load_checkpoint("checkpoints")
        other_data = lambda: DataLoaders.from_dsets(points(50, 7), points(13, 1))
        for changes, name in [({"lr": 0.1}, "the schedule of lr"), ({"dls": other_data}, "the items of the training")]:
            with pytest.raises(RuntimeError, match=f"another experiment.*{name}"):
                script(w, **changes)
        result = script(w)
        return (
            loaded.model.state_dict(),
            result,
            w.fd.rank0_first(pd.read_csv, "history.csv").drop(columns="time").values,
        )

    shutil.copytree(FIXTURES / kind, tmp_path / "checkpoints")
    outcomes = job(resumed, 3 if kind == "sharded" else 1, folder=tmp_path)
    assert_close(values(outcomes)[-1], oracle(unbroken))
    assert "resuming fit 1 in epoch 1, after step 8" in outcomes[0].out and outcomes[0].err == ""
