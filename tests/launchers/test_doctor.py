"""`fastai-dist doctor` runs a real job, and notices when that job is faulty."""

import pytest

from tests.harness import Gpus, ranks
from tests.launchers.jobs import CLI, write

pytestmark = pytest.mark.slow

CHECKS = ["collectives", "run once", "shared memory", "shuffles agree", "fit equals one process"]


def test_a_healthy_machine_passes(jobs):
    job = jobs.start(*CLI, "doctor", "-n", 3).ends()
    assert [line[10:] for line in job.lines if line.startswith("ok ")] == CHECKS
    assert "fastai 2." in job.out and "rank 2: cpu" in job.out and "back end  gloo" in job.out
    assert job.lines[-1] == "All checks passed." and job.err == ""


def test_a_reduction_that_does_nothing_is_found_and_a_fix_is_given(jobs, tmp_path):
    fault = """
        import sys, torch.distributed
        from fastai_dist.launchers.cli import main
        real = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda tensor, *args, **kwargs: real(tensor.clone(), *args, **kwargs)
        sys.exit(main())
    """
    job = jobs.start(CLI[0], write(tmp_path / "bin" / "fastai-dist", fault), "doctor").ends(1)
    assert "FAILED    collectives: an all-reduce gave [1.0] in place of 3.0. Name the network interface" in job.out
    assert "did not pass" in job.lines[-1]


@pytest.mark.gpu(cards=2)
def test_on_gpus_it_also_fits_batch_norm_in_half_precision(jobs):
    job = jobs.start(*CLI, "doctor", "-n", 2, env=Gpus().env(2)).ends()
    assert [line[10:] for line in job.lines if line.startswith("ok ")] == [*CHECKS, "batch norm in half precision"]
    assert "rank 1: cuda:1" in job.out and "back end  nccl" in job.out


def test_the_half_precision_check_runs_in_float16_and_notices_batch_norm_that_is_not_synced():
    def scenario(w):
        import torch
        from fastai.learner import Learner

        from fastai_dist.launchers.doctor_checks import half_precision_fit

        seen = set()
        torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.add((type(m).__name__, y.dtype)))
        distrib_ctx = Learner.distrib_ctx
        Learner.distrib_ctx = lambda learn: distrib_ctx(learn, sync_bn=False)
        return half_precision_fit(), ("BatchNorm2d", torch.float16) in seen

    for fault, in_half in ranks(scenario, gpus=Gpus(simulated=True)):
        assert "differ from one process's" in fault and in_half


def test_a_first_nccl_collective_that_hangs_gets_advice_before_the_timeout(jobs, tmp_path):
    fault = """
        import sys, time
        from fastai_dist.launchers.cli import main
        from tests.simulated_cuda import nccl
        nccl.work_queue.put = lambda work, put=nccl.work_queue.put: put(lambda: time.sleep(600))
        sys.exit(main())
    """
    command = CLI[0], write(tmp_path / "bin" / "fastai-dist", fault), "doctor", "-n", 2, "--timeout", 6
    job = jobs.start(*command, env=Gpus(lazy_nccl=True).env(2)).ends(None)
    warning, _, report = job.err.partition("NCCL_P2P_DISABLE=1")
    assert "warning: the ranks have waited" in warning and "in a collective that all have reached" in warning
    assert "NCCL_P2P_DISABLE=1" in report and "did not pass" in job.lines[-1]


@pytest.mark.system
def test_dockers_small_shared_memory_is_named_by_the_doctor_and_by_a_job_that_fills_it(jobs, tmp_path):
    source = """
        import torch, fastai_dist
        list(torch.utils.data.DataLoader([torch.zeros(1 << 20)] * 32, 32, num_workers=1))
    """
    docker = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh"
    doctor = jobs.start(*docker, *CLI, "doctor").ends(1)
    assert "FAILED    shared memory: /dev/shm has 6" in doctor.out and "--shm-size" in doctor.out
    job = jobs.start(*docker, *CLI, "launch", write(tmp_path / "a.py", source)).ends(1)
    assert "--shm-size" in job.err.splitlines()[-1]
