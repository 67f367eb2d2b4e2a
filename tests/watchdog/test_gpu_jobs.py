"""Jobs on GPUs: NCCL returns before a collective is done, and the job must still end and say why."""

import pytest
import torch.distributed as dist
from fastai.vision.all import *

from tests.faults import LIMIT, fault_in_fit, nap
from tests.harness import Gpus, job, ranks, values
from tests.learners import fitted, learner, per_rank

LAZY = Gpus(lazy_nccl=True)


@pytest.mark.parametrize("rank, event", [(1, "before_batch"), (0, "after_loss")])
@pytest.mark.slow
def test_a_rank_that_is_stuck_behind_nccl_is_named_with_its_stack(rank, event):
    outcomes = job(fault_in_fit(rank, nap, event, timeout=6), gpus=LAZY, limit=LIMIT)
    report = outcomes[0].err
    assert all(o.code for o in outcomes) and "The job is ended" in report
    assert re.findall(r"waited \d+ s for (.*)", report)[-1] == f"rank {rank}"
    assert f"rank {1 - rank}: waits for " in report and "in nap" in report.partition(f"Stack of rank {rank}")[2]


def test_a_rank_that_exits_in_a_fit_does_not_block_in_nccls_destroy():
    def scenario(w):
        if w.rank == 1:
            dist.destroy_process_group = lambda group=None: nap()  # real NCCL's waits for the other ranks
        import fastai_dist  # noqa: F401

        fault_in_fit(1, lambda: sys.exit(7), "before_batch")(w)

    outcomes = job(scenario, gpus=LAZY, imports=False, limit=LIMIT)
    assert outcomes[0].code and outcomes[1].code == 7


def test_a_good_job_destroys_its_group_and_says_nothing():
    def scenario(w):
        destroy = dist.destroy_process_group
        dist.destroy_process_group = lambda group=None: (print("destroyed"), destroy(group))
        import fastai_dist  # noqa: F401

        learn = learner(w, norm=True)
        with learn.no_bar(), learn.no_logging():
            fitted(w, learn, 1)

    outcomes = job(scenario, gpus=LAZY, imports=False)
    values(outcomes)
    assert [(o.out, o.err) for o in outcomes] == [("destroyed\n", "")] * 2


@pytest.mark.gpu(cards=2)
def test_collectives_work_on_cpu_tensors_too():
    def scenario(w):
        totals = [torch.ones(1), torch.ones(1, device=w.device)]
        for total in totals:
            dist.all_reduce(total)
        return w.fd.process_state().backend, [total.item() for total in totals]

    assert ranks(scenario, gpus=True) == [["nccl", [2, 2]]] * 2


class SkipsNorm(nn.Module):
    """Skips batch norm when `skips()` says so, which no probe can foresee."""

    def __init__(self, skips):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.skips = skips

    def forward(self, x):
        x = self.first(x)
        return self.last(x if self.skips() else self.norm(x))


@pytest.mark.parametrize(
    "reads, reason",
    [(False, "The ranks are out of step"), pytest.param(True, "rank 0: waits for batch norm", marks=pytest.mark.slow)],
    ids=["the hosts meet", "a host waits for its card"],
)
def test_ranks_that_have_queued_different_collectives_are_named_in_seconds(reads, reason):
    def scenario(w):
        from tests.simulated_cuda.stream import work_queue

        learn = learner(w, model=lambda: SkipsNorm(lambda: w.rank == 1 and learn.iter == 2))
        hang = lambda *_: work_queue.put(nap) if learn.iter == 2 else None  # as NCCL would from here on
        learn.model.register_forward_pre_hook(per_rank(hang))
        if reads:
            learn.model.norm.register_forward_hook(per_rank(lambda *_: torch.cuda.synchronize()))
        with learn.no_bar():
            fitted(w, learn, 1)

    outcomes = job(scenario, gpus=LAZY, limit=LIMIT)
    assert all(o.code for o in outcomes) and reason in outcomes[0].err and "The job is ended" not in outcomes[0].err


def test_a_device_side_assert_is_the_reason_even_if_only_the_watchdog_sees_it():
    def assert_on_card():
        def query(event):
            raise RuntimeError("CUDA error: device-side assert triggered\nCompile with TORCH_USE_CUDA_DSA")

        torch.cuda.Event.query = query
        nap()

    outcomes = job(fault_in_fit(1, assert_on_card, "after_step"), gpus=LAZY, limit=LIMIT)
    assert all(o.code for o in outcomes)
    assert re.search("the GPU of rank 1 failed in training.*: CUDA error: device-side assert", outcomes[0].err)
