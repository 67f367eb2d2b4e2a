"""A rank that stops in the debugger gets the launcher's terminal."""

import io
import os
import sys
import time
from contextlib import contextmanager

import pexpect
import pytest

from tests.launchers.jobs import CLI, LIMIT, ROOT, write, write_notebook

pytestmark = pytest.mark.slow


@contextmanager
def on_a_terminal(folder, *command):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "FASTAI_DIST_DEVICE": "cpu", "TERM": "dumb"}
    env.pop("PYTHONBREAKPOINT", None)
    program, *arguments = map(str, command)
    terminal = pexpect.spawn(program, arguments, cwd=folder, env=env, timeout=LIMIT, encoding="utf-8")
    try:
        yield terminal
    finally:
        terminal.close(force=True)


def prompt(terminal):
    """Wait for a prompt, and return its rank."""
    terminal.expect(r"\[rank (\d)\] (\(Pdb\)|ipdb>) ")
    return int(terminal.match[1])


def ends(terminal, code=0):
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == code, terminal.before
    return terminal.before


def test_the_watchdog_waits_for_a_rank_at_its_prompt_in_a_fit(tmp_path):
    source = """
        from fastai.basics import *
        from fastai.test_utils import *
        from fastai_dist import *

        class Stop(Callback):
            def after_pred(self):
                if rank_distrib() == 1 and self.training and self.iter == 1:
                    breakpoint()
                    print("went on")

        learn = synth_learner(cbs=Stop())
        with learn.distrib_ctx():
            learn.fit(1)
        process_state().print("trained")
    """
    with on_a_terminal(tmp_path, *CLI, "launch", "--timeout", 8, write(tmp_path / "a.py", source)) as terminal:
        assert prompt(terminal) == 1
        time.sleep(12)  # well past the timeout
        terminal.sendline("p self.iter + 41")
        assert prompt(terminal) == 1 and "42" in terminal.before and "fastai_dist:" not in terminal.before
        terminal.sendline("continue")
        rest = ends(terminal)
    assert "went on" in rest and "trained" in rest and "fastai_dist:" not in rest


def test_ranks_take_turns_and_one_can_step_into_a_wait_for_the_others(tmp_path):
    source = """
        import os, pdb, time
        rank = int(os.environ["RANK"])
        def barrier():
            open(f"came-{rank}", "w").close()
            while not all(os.path.exists(f"came-{other}") for other in range(3)):
                time.sleep(0.02)
        pdb.set_trace()
        barrier()
        print("done")
    """
    script = write(tmp_path / "a.py", source)
    with on_a_terminal(tmp_path, *CLI, "launch", "-n", 3, "--other-ranks", "hide", script) as terminal:
        order = []
        for command in ("until 9", "continue", "continue", "continue"):
            order.append(prompt(terminal))
            terminal.sendline("print('I am', rank)")
            assert prompt(terminal) == order[-1] and f"I am {order[-1]}" in terminal.before
            terminal.sendline(command)
        ends(terminal)
    assert sorted(order[:3]) == [0, 1, 2] and order[3] == order[0]


def test_a_job_that_ends_during_a_prompt_leaves_the_terminal_as_it_was(tmp_path):
    source = """
        import os, time
        if os.environ["RANK"] == "1":
            breakpoint()
        while not os.path.exists("fail"):
            time.sleep(0.02)
        raise SystemExit(3)
    """
    script = write(tmp_path / "a.py", source)
    with on_a_terminal(tmp_path, "sh", "-c", '"$@"; echo "code $?"; stty -a', "sh", *CLI, "launch", script) as terminal:
        assert prompt(terminal) == 1
        (tmp_path / "fail").touch()
        rest = ends(terminal)
    assert "code 3" in rest and " icanon" in rest and " echo " in rest


def test_a_notebooks_kernel_gets_the_terminal(tmp_path):
    cell = "import os\ndef work(x):\n    breakpoint()\n    return x\nif os.environ['RANK'] == '1':\n    print(work(41))"
    with on_a_terminal(tmp_path, *CLI, "launch", write_notebook(tmp_path / "a.ipynb", cell)) as terminal:
        assert prompt(terminal) == 1
        terminal.sendline("p x + 1")
        assert prompt(terminal) == 1 and "42" in terminal.before
        terminal.sendline("continue")
        assert "41" in ends(terminal)


def test_a_worker_of_launch_gets_the_terminal_of_the_calling_ipython(tmp_path):
    source = """
        from fastai_dist import *
        def work(x):
            display("shown")
            if process_state().rank == 1:
                breakpoint()
            return gather_objects(x)
        print("got", launch(work, 1))
    """
    ipython = sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}"
    with on_a_terminal(tmp_path, *ipython, write(tmp_path / "a.py", source)) as terminal:
        terminal.logfile_read = screen = io.StringIO()
        assert prompt(terminal) == 1
        terminal.sendline("x = 5")
        prompt(terminal)
        terminal.sendline("continue")
        assert "got [1, 5]" in ends(terminal)
    assert screen.getvalue().count("'shown'") == 1


def test_without_a_terminal_a_breakpoint_is_an_error(jobs, tmp_path):
    source = "import os\nif os.environ['RANK'] == '1':\n    breakpoint()\n"
    job = jobs.launch(write(tmp_path / "a.py", source)).ends(1)
    assert "RuntimeError: Rank 1 reached a breakpoint, but the job has no terminal" in job.err and job.out == ""
