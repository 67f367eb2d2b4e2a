"""The private names of torch-xla that the XLA back end uses are where we expect them."""

import inspect
from functools import reduce
from importlib import import_module

import pytest

from tests.harness import ranks

pytestmark = pytest.mark.xla


@pytest.mark.parametrize(
    "module, name, parameters",
    [
        ("torch_xla", "_XLAC._xla_runtime_is_initialized", None),
        ("torch_xla._internal.pjrt", "initialize_multiprocess", ["local_rank", "local_world_size"]),
        ("torch_xla._internal.tpu", "num_local_processes", []),
    ],
)
def test_the_function_exists(module, name, parameters):
    def scenario(w):
        function = reduce(getattr, name.split("."), import_module(module))
        return None if inspect.isbuiltin(function) else list(inspect.signature(function).parameters)

    assert ranks(scenario, 1, imports=False, env={"PJRT_DEVICE": "CPU"}) == [parameters]
