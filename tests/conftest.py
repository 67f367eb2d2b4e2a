import os

import pytest

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MPLBACKEND="Agg")
pytest.register_assert_rewrite("tests.harness")


@pytest.fixture(params=[2, 3])
def n(request):
    """The number of ranks."""
    return request.param


def pytest_collection_modifyitems(config, items):
    """Tests marked gpu are run wherever there is one, and are left out elsewhere."""
    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy:
        import torch

        for item in needy:
            if torch.cuda.device_count() < item.get_closest_marker("gpu").kwargs.get("count", 1):
                items.remove(item)
                config.hook.pytest_deselected(items=[item])
