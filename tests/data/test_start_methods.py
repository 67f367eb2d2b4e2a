"""Loader workers know their rank and outlast a SIGTERM, however they are started."""

import multiprocessing
import signal

import pytest
import torch

from tests.harness import ranks
from tests.launchers.jobs import Jobs, write

SCRIPT = """
    import json, multiprocessing, os, sys, time
    import psutil, torch
    from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat
    from torch.utils.data import DataLoader, IterableDataset
    from fastai_dist import CheckpointCallback, process_state, run_alone

    def place():
        state = process_state()
        return [state.rank, state.local_rank, state.node_rank, state.world_size]

    ON_IMPORT = place()

    class Places(IterableDataset):
        def __iter__(self):
            yield json.dumps([place(), ON_IMPORT])

    def ask_a_worker():
        return json.loads(next(iter(DataLoader(Places(), batch_size=None, num_workers=1))))

    def preempt(cb):
        if cb.iter == 1:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            os.system(f"kill {' '.join(str(process.pid) for process in family)}")  # as a scheduler does
            time.sleep(0.5)

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv[1])
        with run_alone():
            if ON_IMPORT[0] == 1:
                print("alone", json.dumps(ask_a_worker()[0]))
        if ON_IMPORT[0] == 1:
            print("place", json.dumps(ask_a_worker()))
        rows = [(torch.ones(3), torch.ones(1))] * 64
        dls = DataLoaders.from_dsets(rows, rows, bs=2, num_workers=0)
        dls.train.fake_l.num_workers = 1
        learn = Learner(dls, torch.nn.Linear(3, 1), loss_func=MSELossFlat(), cbs=Callback(after_batch=preempt))
        with learn.distrib_ctx():
            learn.fit(1, cbs=CheckpointCallback("checkpoints"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_know_their_rank_and_outlast_a_sigterm_to_every_process(tmp_path, method):
    with Jobs(tmp_path) as jobs:
        job = jobs.launch("-n", 2, write(tmp_path / "train.py", SCRIPT), method).ends(128 + signal.SIGTERM)
    assert job.said("alone") == [[0, 0, 0, 1]] and job.said("place") == [[[1, 1, 0, 2]] * 2]
    assert "stopped by SIGTERM" in job.out and list(tmp_path.glob("checkpoints/*.pt"))


def test_workers_are_forked_where_python_would_use_a_fork_server():
    def scenario(w):
        multiprocessing.set_start_method(None, force=True)
        multiprocessing.context._default_context._default_context = multiprocessing.get_context("forkserver")  # 3.14
        __import__("fastai_dist")
        assert multiprocessing.get_start_method(allow_none=True) is None  # so the script may still choose
        unpicklable = lambda batch: w.fd.process_state().rank
        return list(torch.utils.data.DataLoader([0], collate_fn=unpicklable, num_workers=1))

    assert ranks(scenario, imports=False) == [[0], [1]]
