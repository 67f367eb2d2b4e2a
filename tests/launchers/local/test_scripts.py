"""A launched script sees what `python` would show it, and its output arrives whole."""

import os

import psutil
import pytest

from fastai_dist.launchers.local.preload import leading_imports
from fastai_dist.launchers.ranks.output import open_terminal, read_some
from tests.launchers.jobs import ROOT, write

CITIZEN = """
    import atexit, json, os, random, sys, threading, time
    import numpy, torch

    rank = os.environ["RANK"]
    kept = open(f"unflushed-{rank}", "w")
    kept.write("all of it")
    atexit.register(lambda: print("exit", json.dumps(sys.modules["__main__"].rank)))
    threading.Thread(target=lambda: (time.sleep(0.3), print("thread", rank))).start()
    print("python", json.dumps([__name__, __file__, sys.argv, sys.path[0]]))
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR FASTAI_DIST_TIMEOUT".split()
    print("info", json.dumps([os.environ[name] for name in names]))
    print("draws", json.dumps([random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.double).item()]))
    print("forked", json.dumps("fastai_dist.launchers.ranks.program" not in open("/proc/self/cmdline").read()))
    print("threads", torch.get_num_threads())
    torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    print("sum", total.item())
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("forked", [True, False])
def test_a_script_runs_as_under_python(jobs, tmp_path, forked):
    script = write(tmp_path / "my code" / "train.py", CITIZEN)
    if not forked:  # a module of the user's that has the name of one which the launcher has loaded
        write(script.with_name("psutil.py"), "")
    job = jobs.launch("--timeout", "99", "my code/train.py", "-n", "7", "--help", "a b").ends()
    argv = ["my code/train.py", "-n", "7", "--help", "a b"]
    assert job.err == ""
    assert job.said("forked") == [forked] * 2
    assert job.said("python") == [["__main__", str(script), argv, str(script.parent)]] * 2
    assert job.said("info") == [[rank, "2", rank, "2", "0", "127.0.0.1", "99"] for rank in "01"]
    assert job.said("exit") == ["0", "1"] and job.said("thread") == [0, 1] and job.said("sum") == [2, 2]
    assert [(tmp_path / f"unflushed-{rank}").read_text() for rank in "01"] == ["all of it"] * 2
    assert all(first != second for first, second in zip(*job.said("draws")))
    assert job.said("threads") == [max(1, len(os.sched_getaffinity(0)) // 2)] * 2


def test_a_module_runs_as_under_python_m_with_the_users_thread_count(jobs, tmp_path):
    write(tmp_path / "pack" / "__init__.py", "NAME = 'pack'")
    source = """
        import json, os, sys
        from . import NAME
        print("saw", json.dumps([__name__, NAME, sys.argv, sys.path[0], os.environ["OMP_NUM_THREADS"]]))
    """
    module = write(tmp_path / "pack" / "train.py", source)
    job = jobs.launch("--nproc_per_node=3", "-m", "pack.train", "--lr", "1", env={"OMP_NUM_THREADS": "5"}).ends()
    assert job.said("saw") == [["__main__", "pack", [str(module), "--lr", "1"], str(tmp_path), "5"]] * 3


def test_a_rank_can_spawn_processes_that_return_the_scripts_classes(jobs, tmp_path):
    source = """
        import multiprocessing
        class Answer(int): pass
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply_async(Answer, [1]).get(60)) is Answer)
    """
    assert jobs.launch("-n", 1, write(tmp_path / "a.py", source)).ends().lines == ["True"]


def test_lines_stay_whole_and_each_rank_has_a_log(jobs, tmp_path):
    source = """
        import os
        rank = os.environ["RANK"].encode()
        os.write(1, b"\\r10%\\r20%\\r   \\r")
        for _ in range(200):
            for _ in range(10):
                os.write(1, rank * 700)
            os.write(1, b"\\n")
        os.write(2, b"no newline " + rank)
    """
    job = jobs.launch("-n", 3, "--log-dir", "logs/new", write(tmp_path / "a.py", source)).ends()
    assert sorted(job.out.split("\n")[:-1]) == [rank * 7000 for rank in "012" for _ in range(200)]
    assert sorted(job.err.splitlines()) == [f"no newline {rank}" for rank in "012"]
    for rank in "012":
        log = (tmp_path / f"logs/new/rank-{rank}.log").read_text()
        assert sorted(log.splitlines()) == [rank * 7000] * 200 + [f"no newline {rank}"]


def test_on_a_terminal_rank_0s_bar_is_live_and_other_lines_go_above_it(jobs, tmp_path):
    source = """
        import os, sys, time
        def wait(name):
            while not os.path.exists(name):
                time.sleep(0.02)
        if os.environ["RANK"] == "0":
            print(f"\\rbar {sys.stdout.isatty()}", end="")
        else:
            wait("bar")
            print("hello")
        wait("hello")
    """
    reader, writer = open_terminal()
    job = jobs.launch(write(tmp_path / "a.py", source), stdout=writer)
    os.close(writer)
    screen = b""
    while data := read_some(reader):
        screen += data
        for word in ("bar", "hello"):
            if word.encode() in screen:
                (tmp_path / word).touch()
    os.close(reader)
    job.ends()
    assert screen == b"\rbar True\r        \rhello\nbar True\n"


@pytest.mark.slow
def test_two_jobs_at_once_keep_apart_and_listen_on_loopback_only(jobs, tmp_path):
    source = """
        import json, os, sys, time
        from fastai_dist import *
        print("secret", json.dumps(os.environ["FASTAI_DIST_SECRET"]))
        print("met", json.dumps(gather_objects(sys.argv[1])))
        while not os.path.exists("seen"):
            time.sleep(0.05)
    """
    script = write(tmp_path / "a.py", source)
    both = {name: jobs.launch(script, name, env={"GLOO_SOCKET_IFNAME": None}) for name in "xy"}
    for name, job in both.items():
        assert job.wait_until_said("met", 2) == [[name, name]] * 2
        sockets = [socket for process in job.processes() for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        secret, same = job.said("secret")
        assert secret == same and len(secret) == 64
        assert not any(secret in word for process in job.processes() for word in process.cmdline())
    assert both["x"].said("secret") != both["y"].said("secret")
    (tmp_path / "seen").touch()
    assert [job.ends().err for job in both.values()] == ["", ""]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("'doc'\nimport os, torch.nn\nfrom fastai.vision.all import *", ["torch.nn", "fastai.vision.all"]),
        ("from fastai_dist import *\nimport pandas", ["fastai.basics", "pandas"]),
        ("import numpy, os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\nimport torch", ["numpy"]),
        ("import my_setup\nimport torch", []),
        ("import torch_xla\nimport torch", []),
        ("import torch\nnot python", ["torch"]),
        ("import torch\n(", []),
    ],
)
def test_only_imports_that_nothing_could_have_configured_are_shared(source, expected):
    assert list(leading_imports(source.encode())) == expected


def test_importing_fastai_shows_no_warning_and_the_scripts_own_are_shown(jobs, tmp_path):
    source = "from fastai.vision.all import *\nwarnings.warn('my own', FutureWarning)"
    job = jobs.launch("-n", 1, write(tmp_path / "a.py", source), env={"PYTHONWARNINGS": None}).ends()
    assert job.err.count("Warning: ") == 1 and "FutureWarning: my own" in job.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "forked"),
    [
        ("folder = tempfile.TemporaryDirectory()\natexit.register(folder.cleanup)\npath = lambda: folder.name", True),
        ("name = tempfile.mkdtemp()\natexit.register(shutil.rmtree, name)\npath = lambda: name", False),
    ],
    ids=["as wandb does", "by name"],
)
def test_a_rank_that_exits_deletes_no_temporary_folder_of_another(jobs, tmp_path, library, forked):
    write(tmp_path / "site/PIL.py", f"import atexit, shutil, tempfile\n{library}\nopen(path() + '/kept', 'w').close()")
    source = """
        import json, os, time
        import PIL
        if os.environ["RANK"] == "1":
            open("draft", "w").write(PIL.path())
            os.rename("draft", "other")
        else:
            while not os.path.exists("other") or os.path.exists(open("other").read()):
                time.sleep(0.05)
            forked = "launchers.ranks.program" not in open("/proc/self/cmdline").read()
            print("saw", json.dumps([os.listdir(PIL.path()), forked]))
    """
    (tmp_path / "tmp").mkdir()
    env = {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}", "TMPDIR": str(tmp_path / "tmp")}
    job = jobs.launch(write(tmp_path / "a.py", source), env=env).ends()
    assert job.said("saw") == [[["kept"], forked]] and job.err == "" and os.listdir(tmp_path / "tmp") == []
