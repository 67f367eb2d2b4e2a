"""Stored checkpoints of formats 2 and 3, which every later release must open. Format 1: files/test_folder.py."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, oracle, values
from tests.learners import at, fitted, learner, mlp, points, throw

FIXTURES = Path(__file__).parent / "fixtures"


def partly_frozen():
    model = mlp(norm=True)
    model[0].requires_grad_(False)
    return model


def with_relu():
    model = partly_frozen()
    model[2] = nn.ReLU()
    return model


class Average(Callback):
    """Only the fixtures of format 3 have it. It pulls the last layer towards its running average."""

    def before_fit(self):
        self.mean, self.steps = self.model[-1].bias.detach().clone(), 0

    def after_step(self):
        self.steps += 1
        self.mean.lerp_(self.model[-1].bias.detach(), 1 / self.steps)
        self.model[-1].bias.data.lerp_(self.mean, 0.1)


def script(w, version, shard=None, stop=None, **changes):
    """What wrote the fixtures: with stop=9, on 2 ranks, with shard=None or 'model', and frozen._WORTH_A_FILE = 1."""
    learn = learner(w, bs=8, train=50, **{"model": partly_frozen, "opt_func": Adam, **changes})
    cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", 2, keep=1)]
    cbs += [SaveModelCallback(min_delta=9), CSVLogger(), *[Average()] * (version > 2)]
    cbs.append(at("before_batch", throw(SystemExit(0)), lambda learn: learn.train_iter == stop))
    return fitted(w, learn, 2, {"shard": shard, "split_batches": True}, cbs=cbs)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kind", ["plain", "sharded"])
@pytest.mark.slow
def test_a_stored_one_loads_refuses_another_experiment_and_resumes(tmp_path, kind, version):
    """The fit ends by loading the best model, of epoch 0, which only the checkpoint has."""

    def unbroken(w):
        weights = {}
        note = at("before_batch", lambda x: weights.update(deepcopy(x.model.state_dict())), lambda x: x.train_iter == 8)
        return weights, script(w, version, cbs=note), pd.read_csv("history.csv").drop(columns="time").values

    def resumed(w):
        loaded = learner(w, model=partly_frozen, seed=1, opt_func=Adam).load_checkpoint("checkpoints")
        other_data = lambda: DataLoaders.from_dsets(points(50, 7), points(13, 1))
        edits = [({"lr": 0.1}, "the schedule of lr"), ({"dls": other_data}, "the items of the training")]
        edits.append(({"model": with_relu}, "layer 2: it has Tanh" if version == 2 else "of the model's layer 3"))
        for changes, name in edits:
            with pytest.raises(RuntimeError, match=f"another experiment.*{name}"):
                script(w, version, **changes)
        result = script(w, version)
        return (
            loaded.model.state_dict(),
            result,
            w.fd.rank0_first(pd.read_csv, "history.csv").drop(columns="time").values,
        )

    shutil.copytree(FIXTURES / f"format-{version}" / kind, tmp_path / "checkpoints")
    outcomes = job(resumed, 3 if kind == "sharded" else 1, folder=tmp_path)
    assert_close(values(outcomes)[-1], oracle(unbroken))
    assert "resuming fit 1 in epoch 1, after step 8" in outcomes[0].out and outcomes[0].err == ""
