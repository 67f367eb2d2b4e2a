"""`fastai-dist doctor` runs a real job, and notices when that job is unsound."""

import pytest

from tests.launchers.jobs import CLI, write

CHECKS = ["collectives", "run once", "shuffles agree", "fit equals one process"]


def test_a_sound_machine_passes(jobs):
    job = jobs.start(*CLI, "doctor", "-n", 3).ends()
    assert [line[10:] for line in job.lines if line.startswith("ok ")] == CHECKS
    assert "fastai 2." in job.out and "rank 2: cpu" in job.out and "back end  gloo" in job.out
    assert job.lines[-1] == "All checks passed." and job.err == ""


@pytest.mark.system
def test_a_reduction_that_does_nothing_is_found_and_a_cure_is_given(jobs, tmp_path):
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
