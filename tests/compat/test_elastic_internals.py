"""The private names of torchelastic's rendezvous, and of the standard library, that the launcher relies on."""

import ctypes
import inspect
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from fastai_dist.compat.pytorch.elastic_internals import Rendezvous


@pytest.mark.parametrize("use", ["_delay(seconds=1)", "get_method_name()", "self._start_heartbeats()"])
def test_torchelastic_still_calls_what_we_replace(use):
    assert use in inspect.getsource(dynamic_rendezvous)


def test_torchelastic_ranks_machines_by_name_and_starts_no_store_of_its_own(monkeypatch):
    monkeypatch.setattr(dynamic_rendezvous, "_delay", lambda seconds: None)
    monkeypatch.setattr(dynamic_rendezvous, "get_method_name", lambda: "")
    monkeypatch.setattr(Rendezvous, "_create_tcp_store_server", None)
    store = dist.HashStore()
    machines = [Rendezvous(C10dRendezvousBackend(store, "job"), name, 2, 2, 1) for name in "ba"]
    with ThreadPoolExecutor(2) as pool:
        assert [info.rank for info in pool.map(Rendezvous.next_rendezvous, machines)] == [1, 0]
    assert machines[0].names() == ["a", "b"] and not machines[0].has_spares()


def test_c10_exports_flags_caffe2_log_level():
    assert ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level").value in range(4)


def test_a_temporary_directory_is_deleted_by_its_finalizer():
    with (folder := tempfile.TemporaryDirectory()):
        assert folder._finalizer.alive
