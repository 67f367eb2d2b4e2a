"""A device that cannot be had is an error that says how to get it."""

from importlib import metadata

import pytest

from tests.harness import job


@pytest.mark.parametrize(
    "installed, message", [(None, "torch-xla, which is not installed"), ("2.1.0", "torch-xla 2.1.0 does not work with")]
)
def test_a_missing_or_mismatched_torch_xla_gives_the_install_command(installed, message):
    def scenario(w):
        def version(name, real=metadata.version):
            return real(name) if name != "torch-xla" else installed or real("no such package")

        metadata.version = version
        __import__("fastai_dist")

    [outcome] = job(scenario, 1, imports=False, env={"FASTAI_DIST_DEVICE": "xla"})
    assert outcome.code == 1 and message in outcome.err and "pip install" in outcome.err


def test_cuda_without_a_gpu_names_the_cure():
    [outcome] = job(lambda w: None, 1, env={"FASTAI_DIST_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""})
    assert outcome.code == 1 and "torch sees no GPU" in outcome.err and "--device cpu" in outcome.err
