"""The Ray Train recipe, on a local Ray cluster in a network namespace that leads nowhere. Needs root."""

import sys
import tempfile

import pytest

from tests.launchers.jobs import Jobs, write
from tests.launchers.network import Network
from tests.launchers.recipes import RECIPES, assert_trained_as_by_plain_fastai

pytestmark = pytest.mark.neighbours


@pytest.mark.timeout(480)
def test_the_ray_recipe_trains_as_one_process_does(tmp_path):
    # Without this file Ray asks the clouds' metadata servers where it is, even with its usage statistics off.
    write(tmp_path / "ray_bootstrap_config.yaml", "{}")
    with Network(tmp_path, 1) as network, Jobs(tmp_path) as jobs, tempfile.TemporaryDirectory() as short:
        env = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only
        }
        job = jobs.start(*network.on(0), sys.executable, RECIPES / "ray_train.py", "run", env=env)
        job.process.wait(420)  # Ray starts a dozen interpreters
        job.ends()
    workers = [line for line in (job.out + job.err).splitlines() if "RayTrainWorker pid=" in line]
    ours = {line.partition("fastai_dist: ")[2] for line in workers} - {""}
    assert len(ours) == 1 and ours.pop().startswith("2 ranks on"), job.err
    assert not any("Traceback" in line for line in workers), job.err
    assert_trained_as_by_plain_fastai(tmp_path / "run")
