import os
import tempfile

import pytest

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MPLBACKEND="Agg")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
_config = tempfile.TemporaryDirectory(prefix="config-")  # the jobs' secret is made here, and not in the user's home
os.environ["XDG_CONFIG_HOME"] = _config.name
for _name in ("FASTAI_DIST_SECRET", "FASTAI_DIST_TRUST_NETWORK"):
    os.environ.pop(_name, None)
pytest.register_assert_rewrite("tests.harness")


@pytest.fixture(params=[2, 3])
def n(request):
    """The number of ranks."""
    return request.param


def pytest_collection_modifyitems(config, items):
    """With TEST_GPUS=real, leave out the tests marked `gpu(cards=N)` if the machine has fewer than N cards.

    `make gpu-check` takes whatever pytest is installed, and one before 8.4 collects fastai's `test_eq` and its kin.
    """
    if os.environ.get("TEST_GPUS") != "real":
        return
    from tests.harness import real_cards

    for item in list(items):
        cards = max((marker.kwargs.get("cards", 1) for marker in item.iter_markers("gpu")), default=0)
        if cards > len(real_cards()) or item.function.__module__.startswith("fast"):
            items.remove(item)
            config.hook.pytest_deselected(items=[item])
