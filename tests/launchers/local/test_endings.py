"""However a job ends, the launcher says why once, returns its code, and leaves nothing behind."""

import os
import platform
import signal
import tempfile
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


def test_a_rank_that_aborts_in_native_code_is_named_with_its_last_error(jobs, tmp_path):
    source = """
        import os, resource, time
        from fastai_dist import *
        if process_state().rank == 1:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.write(2, b"  what():  CUDA error: device-side assert\\nframe #0: c10::Error::Error()\\n")
            os.abort()
        time.sleep(600)
    """
    job = jobs.launch("--other-ranks", "hide", write(tmp_path / "a.py", source)).ends(134)
    reason = "rank 1 was killed by SIGABRT. Its last error was: what():  CUDA error: device-side assert"
    assert job.err == f"fastai_dist: {reason}\n"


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
        import torch.distributed
        store, rank, _ = next(torch.distributed.rendezvous("env://"))  # the launcher's
        print("ready 1")
        while not os.path.exists("stopped"):
            time.sleep(0.05)
        print("more than a pipe holds\\n" * 10000)
        store.set(f"came-{rank}", "1")
        store.wait(["came-0", "came-1"])
        open(f"done-{rank}", "w").close()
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


def test_ranks_save_and_the_launcher_ends_on_a_signal_though_nobody_reads_its_output(jobs, tmp_path):
    source = """
        import os, signal, sys
        signals = []
        signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
        open("ready-" + os.environ["RANK"], "w").close()
        while not signals:
            print("x" * 100)
        print("more than a pipe holds\\n" * 10000)
        open("saved-" + os.environ["RANK"], "w").close()
        sys.exit(143)
    """
    reader, writer = os.pipe()
    with open(reader), open(writer):
        command = *CLI, "launch", write(tmp_path / "a.py", source)
        job = jobs.start("sh", "-c", 'exec "$@" 2>&1', "sh", *command, stdout=writer)
        job.wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        job.process.terminate()
        job.ends(143)
    assert len(list(tmp_path.glob("saved-*"))) == 2


SHORT_GRACE = """
    import sys
    from fastai_dist.launchers import cli
    from fastai_dist.launchers.local import deadline
    deadline.GRACE_SECONDS = 3
    sys.exit(cli.main())
"""
SLOW_SAVER = """
    import contextlib, signal, sys, time
    sys.argv[0] = "fastai-dist"  # so that the import joins no job
    from fastai_dist import settings
    def save(number, frame):
        with settings.saving() if "says so" in sys.argv else contextlib.nullcontext():
            time.sleep(7)
        print("saved 1")
        sys.exit(143)
    signal.signal(signal.SIGTERM, save)
    print("ready 1")
    time.sleep(600)
"""


def test_a_slow_save_is_waited_for_unless_a_shutdown_timeout_is_set(jobs, tmp_path):
    launch = CLI[0], write(tmp_path / "bin" / "fastai-dist", SHORT_GRACE), "launch", "-n", 1
    script = write(tmp_path / "a.py", SLOW_SAVER)
    variable = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "300"}
    waited_for = [jobs.start(*launch, script, "says so"), jobs.start(*launch, script, env=variable)]
    killed = [jobs.start(*launch, script), jobs.start(*launch, "--shutdown_timeout=1", script, "says so", env=variable)]
    for job in waited_for + killed:
        job.wait_until_said("ready", 1)
        job.process.terminate()
    assert [job.ends(143).said("saved") for job in waited_for + killed] == [[1], [1], [], []]
    assert all("had not ended on SIGTERM. --shutdown-timeout" in job.err for job in killed)


def test_loader_workers_and_a_restart_outlast_a_cleaner_of_the_temporary_folder(jobs, tmp_path):
    source = """
        import os, torch
        os.rename(os.environ["TMPDIR"], f"cleaned-{os.getpid()}")
        print("loaded", len(list(torch.utils.data.DataLoader(torch.ones(3), num_workers=1, timeout=60))))
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.rename(os.environ["TMPDIR"], "cleaned again")
            os._exit(3)
    """
    with tempfile.TemporaryDirectory() as temporary:
        arguments = "-n", 1, "--max-restarts", 1, write(tmp_path / "a.py", source)
        job = jobs.launch(*arguments, env={"TMPDIR": temporary}).ends()
        assert os.listdir(temporary) == []
    assert job.said("loaded") == [3, 3] and f"{temporary} was emptied" in job.err and "Traceback" not in job.err


@pytest.mark.system
def test_a_full_temporary_folder_is_named(jobs, tmp_path):
    source = "import os\nos.system('cat /dev/zero > /mnt/filler 2> /dev/null')\nraise ValueError('no luck')"
    small = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m tmp /mnt && exec "$@"', "sh"
    job = jobs.start(*small, *CLI, "launch", write(tmp_path / "a.py", source), env={"TMPDIR": "/mnt"}).ends(1)
    assert "ValueError: no luck" in job.err and "the temporary folder /mnt is full" in job.err


def test_thousands_of_arguments_reach_a_rank_that_needs_a_new_interpreter(jobs, tmp_path):
    write(tmp_path / "run 12:30/platform.py", Path(platform.__file__).read_text())  # shadows one of the launcher's
    source = "import json, sys\nprint('got', json.dumps([sys.argv[1:], open('/proc/self/cmdline').read(200)]))"
    names = ["-n", "", *(f"data/train/img_{index:06}.jpg" for index in range(6000))]
    job = jobs.launch("-n", 1, write(tmp_path / "run 12:30/a.py", source), *names).ends()
    [(arguments, command)] = job.said("got")
    assert arguments == names and "launchers.ranks.program" in command
