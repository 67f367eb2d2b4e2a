"""`--device xla` for scripts, notebooks and `launch(fn)`, on XLA's CPU device."""

import sys

import pytest

from tests.launchers.jobs import CLI, write, write_notebook

pytestmark = pytest.mark.xla

TRAIN = """
    import json
    from fastai.basics import *
    from fastai_dist import *

    def train():
        data = [(x, 2 * x) for x in torch.rand(32, 1)]
        dls = DataLoaders.from_dsets(data, data, bs=4, num_workers=0)
        learn = Learner(dls, nn.Linear(1, 1), loss_func=MSELossFlat())
        before = learn.model.weight.item()
        with learn.distrib_ctx():
            learn.fit(1, 0.1)
        weights = gather_objects(learn.model.weight.item())
        return [process_state().backend, len(weights), len(set(weights)), weights[0] != before]
"""
TOGETHER = ["xla", 2, 1, True]
ENV = {"PJRT_DEVICE": "CPU"}


@pytest.mark.parametrize("kind", ["py", "ipynb"])
def test_the_cli_starts_ranks_that_train_together(jobs, tmp_path, kind):
    source = TRAIN + "\n    print('trained', json.dumps(train()))"
    path = (write if kind == "py" else write_notebook)(tmp_path / f"a.{kind}", source)
    assert jobs.launch("--device", "xla", path, env=ENV).ends().said("trained") == [TOGETHER] * 2


def test_launch_runs_a_function_on_xla_ranks(jobs, tmp_path):
    script = write(tmp_path / "a.py", TRAIN + "\n    print('trained', json.dumps(launch(train)))")
    job = jobs.start(sys.executable, script, env={**ENV, "FASTAI_DIST_DEVICE": "xla"})
    assert job.ends().said("trained") == [TOGETHER]


def test_doctor_passes(jobs):
    job = jobs.start(*CLI, "doctor", "--device", "xla", env=ENV).ends()
    assert "back end  xla" in job.out and job.lines[-1] == "All checks passed."
