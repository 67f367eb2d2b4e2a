"""However a job ends, the launcher says why once, returns its code, and leaves nothing behind."""

import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.launchers.jobs import CLI, write

pytestmark = pytest.mark.slow

SLEEPER = """
    import json, os, signal, subprocess, sys, time
    def save(number, frame):
        time.sleep(4.5 if os.environ["RANK"] == "0" else 0)  # longer than is allowed after a failure
        print("saved", number)
        sys.exit(128 + number)
    if "save" in sys.argv:
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGUSR1, save)
    if "deaf" in sys.argv:
        signal.signal(signal.SIGINT, lambda *_: print("heard 1"))
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("ready", json.dumps([os.getpid(), os.environ["_FASTAI_DIST_REPORT"]]))
    time.sleep(600)
"""


def test_one_rank_raising_gives_one_traceback(jobs, tmp_path):
    source = """
        import torch
        from fastai_dist import *
        if process_state().rank == 1:
            raise ValueError("a bad batch")
        torch.distributed.all_reduce(torch.ones(1))
    """
    job = jobs.launch("-n", 3, "--log-dir", ".", write(tmp_path / "a.py", source)).ends(1)
    assert job.err.splitlines() == [
        "fastai_dist: rank 1 failed:",
        "Traceback (most recent call last):",
        f'  File "{tmp_path}/a.py", line 4, in <module>',
        '    raise ValueError("a bad batch")',
        "ValueError: a bad batch",
    ]
    assert (tmp_path / "rank-0.log").read_text() == job.err


def test_an_error_that_every_rank_meets_before_joining_is_shown_once(jobs, tmp_path):
    job = jobs.launch("-n", 3, write(tmp_path / "a.py", "import torch.no_such_module")).ends(1)
    assert job.err.count("Traceback") == job.err.count("No module named 'torch.no_such_module'") == 1
    assert job.err.count("  File ") == 1


def test_the_exit_code_is_that_of_the_rank_that_failed(jobs, tmp_path):
    source = "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)"
    assert jobs.launch(write(tmp_path / "a.py", source)).ends(7).err == "fastai_dist: rank 1 exited with code 7.\n"


def test_a_killed_rank_is_named(jobs, tmp_path):
    source = """
        import os, time
        from fastai_dist import *
        if process_state().rank == 1:
            os.kill(os.getpid(), 9)
        rank0_first(time.sleep, 600)
    """
    job = jobs.launch(write(tmp_path / "a.py", source)).ends(137)
    assert "rank 1 was killed by SIGKILL" in job.err and "Traceback" not in job.err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_ranks_get_a_signal_and_the_time_to_save_and_are_not_restarted(jobs, tmp_path, number):
    job = jobs.launch("--max-restarts", 3, write(tmp_path / "a.py", SLEEPER), "save")
    job.wait_until_said("ready", 2)
    job.process.send_signal(number)
    assert job.ends(128 + number).said("saved") == [number] * 2 and len(job.said("ready")) == 2


def test_an_interrupt_ends_the_job_in_one_line(jobs, tmp_path):
    job = jobs.launch(write(tmp_path / "a.py", SLEEPER))
    job.wait_until_said("ready", 2)
    job.process.send_signal(signal.SIGINT)
    assert job.ends(130).err.count("\n") == 1 and "was interrupted" in job.err


def test_a_second_interrupt_kills_ranks_that_ignore_the_first(jobs, tmp_path):
    job = jobs.launch(write(tmp_path / "a.py", SLEEPER), "deaf")
    job.wait_until_said("ready", 2)
    job.process.send_signal(signal.SIGINT)
    job.wait_until_said("heard", 2)
    job.process.send_signal(signal.SIGINT)
    assert "the ranks were killed" in job.ends(130).err


def test_a_killed_launcher_leaves_no_process_and_no_file(jobs, tmp_path):
    job = jobs.launch(write(tmp_path / "a.py", SLEEPER))
    (pid, report), _ = job.wait_until_said("ready", 2)
    psutil.Process(pid).suspend()
    assert Path(report).parent.exists()
    job.process.kill()
    job.ends(-signal.SIGKILL)
    assert not Path(report).parent.exists()


@pytest.mark.parametrize(("restarts", "code"), [(2, 0), (1, 1)])
def test_a_failed_job_is_started_again_as_often_as_allowed(jobs, tmp_path, restarts, code):
    source = """
        import os
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt)
        assert attempt == 2 or os.environ["RANK"] == "0", "not yet"
    """
    job = jobs.launch("--max-restarts", restarts, "--log-dir", ".", write(tmp_path / "a.py", source)).ends(code)
    assert job.said("attempt") == sorted([*range(restarts + 1)] * 2)
    assert job.err.count("AssertionError: not yet") == 2 and job.err.count("starting again") == restarts
    assert (tmp_path / "rank-1.log").read_text().count("attempt") == restarts + 1


def test_ctrl_z_holds_up_no_rank(jobs, tmp_path):
    source = """
        import os, time
        from fastai_dist import *
        print("ready 1")
        while not os.path.exists("stopped"):
            time.sleep(0.05)
        print("more than a pipe holds\\n" * 10000)
        process_state().barrier()  # through the launcher's store
        open(f"done-{process_state().rank}", "w").close()
    """
    job = jobs.launch(write(tmp_path / "a.py", source))
    job.wait_until_said("ready", 2)
    job.process.send_signal(signal.SIGSTOP)
    (tmp_path / "stopped").touch()
    job.wait_until(lambda: len(list(tmp_path.glob("done-*"))) == 2)
    job.process.send_signal(signal.SIGCONT)
    assert job.ends().err == ""


def test_time_spent_suspended_is_not_taken_from_the_time_to_end(jobs, tmp_path):
    source = """
        import os, sys, time
        if os.environ["RANK"] == "1":
            sys.exit(7)
        print("ready", os.getpid())
        while not os.path.exists("resumed"):
            time.sleep(0.01)
        time.sleep(0.3)
        print("tidied 1")
    """
    job = jobs.launch(write(tmp_path / "a.py", source))
    job.wait_until_said("ready", 1)
    time.sleep(0.3)
    job.send_to_all(signal.SIGSTOP)
    time.sleep(4)
    (tmp_path / "resumed").touch()
    job.send_to_all(signal.SIGCONT)
    assert job.ends(7).said("tidied") == [1]


@pytest.mark.system
def test_ranks_and_loader_workers_that_are_killed_leave_no_file(jobs, tmp_path):
    source = """
        import os, torch
        torch.multiprocessing.set_sharing_strategy(["file_descriptor", "file_system"][int(os.environ["RANK"])])
        batches = iter(torch.utils.data.DataLoader(torch.ones(100, 1000), num_workers=1))
        batch = next(batches)
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        print("held", len(os.listdir("/dev/shm")))
        os.kill(os.getpid(), 9)
    """
    shell = 'mount -t tmpfs tmpfs /dev/shm && "$@"; find /dev/shm -mindepth 1'
    command = *CLI, "launch", write(tmp_path / "a.py", source)
    job = jobs.start("unshare", "--mount", "sh", "-c", shell, "sh", *command, env={"TMPDIR": "/dev/shm"}).ends()
    assert min(job.said("held")) > 2 and "killed by SIGKILL" in job.err
    assert [line for line in job.lines if "/dev/shm" in line and "torchinductor" not in line] == []
