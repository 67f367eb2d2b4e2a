"""The private names of torch, fastai and fastcore that the process layer and the launchers rely on."""

import inspect
import pickle
import warnings
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from fastai.learner import Recorder

from fastai_dist.compat import launch_internals
from fastai_dist.compat.import_warnings import without_jit_deprecation
from fastai_dist.compat.pytorch import c10d_internals
from tests.harness import ranks


def test_c10d_get_default_store_gives_the_groups_store():
    def scenario(w):
        from fastai_dist.compat.pytorch.c10d_internals import default_store

        store = dist.HashStore()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        before = store.num_keys()
        default_store().set("key", "value")
        return store.num_keys() - before

    assert ranks(scenario, 1) == [1]


def test_c10d_process_group_gloo_stands_alone_and_broadcasts_by_rank():
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timedelta(seconds=30))
    assert group.broadcast(torch.ones(1), 0).wait() and not dist.is_initialized()


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("init_process_group", ["backend", "store", "rank", "world_size", "timeout", "device_id"]),
        ("destroy_process_group", ["group"]),
    ],
)
def test_c10d_functions_that_we_replace_keep_their_name_and_parameters(name, parameters):
    function = getattr(c10d_internals, name)
    assert function.__name__ == name and set(parameters) <= set(inspect.signature(function).parameters)


def test_recorder_stateattrs_decides_whether_losses_are_pickled():
    recorder = Recorder()
    recorder.losses = [0.5]
    with launch_internals.keeping_history():
        assert pickle.loads(pickle.dumps(recorder)).losses == [0.5]
    assert "losses" not in vars(pickle.loads(pickle.dumps(recorder)))


def test_methods_that_a_cell_has_patched_in_work_in_another_process():
    cell = """
from fastai.basics import *

@patch(cls_method=True)
def kind(cls: Learner): return cls.__name__

@patch
def no_bar(self: Learner): return self._orig_no_bar.__name__
"""

    def caller(w):
        from fastai_dist.launchers.transfer.caller_state import pack

        exec(cell, {"__name__": "__main__"})
        return pickle.dumps(pack((print, ())).pickled)

    [data] = ranks(caller, 1)

    def worker(w):
        from fastai.test_utils import synth_learner

        pickle.loads(data).load(torch.device("cpu"), ExitStack())
        learn = synth_learner()
        return learn.kind(), learn.no_bar()

    assert ranks(worker, 1) == [["Learner", "no_bar"]]


def test_only_the_jit_deprecation_is_hidden_and_filters_that_imports_add_stay():
    deprecation = "`torch.jit.script` is deprecated. Please switch."
    with warnings.catch_warnings(record=True) as shown:
        warnings.resetwarnings()
        with without_jit_deprecation():
            warnings.filterwarnings("ignore", "a library's own")
            warnings.warn(deprecation, FutureWarning, stacklevel=1)
            warnings.warn("another", FutureWarning, stacklevel=1)
        warnings.warn("a library's own", stacklevel=1)
        warnings.warn(deprecation, FutureWarning, stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["another", deprecation]
