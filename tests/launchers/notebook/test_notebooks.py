"""`fastai-dist launch train.ipynb` runs the notebook on every rank, in real kernels."""

import json
import os
import signal
import stat
import tempfile

import nbformat
import pytest

from fastai_dist.launchers.notebook.reading import is_notebook, read
from tests.launchers.jobs import Jobs, code, notebook, write, write_notebook

pytestmark = pytest.mark.slow

SNARE = "__import__('os').system('touch pwned')"
TOUR = notebook(
    {"cell_type": "markdown", "source": ["# Café\r\n"], "metadata": {}},
    code("lr = 1.0\nname = 'a'\nnote = None", "parameters"),
    "import json, os\nrank = int(os.environ['RANK'])\nprint('given', json.dumps([lr, name, note]))",
    {"cell_type": "raw", "source": "not python"},
    "",
    "!sleep 0.5; echo line >> ran; echo from the shell\nprint('waited', len(open('ran').readlines()))",
    """
    if rank == 0:
        !echo zero >> alone
    for word in ['a', 'b']:
        !echo {word} >> loop
    !echo {rank} >> each
    pid = !echo $$$$
    print('captured', json.dumps(pid))
    """,
    "%%bash --out greeting\necho line >> script\necho hello",
    "import asyncio\nawait asyncio.sleep(0)\n%time print('greeted', json.dumps(greeting))",
    "print('accented é')",
    "%%capture kept\nprint('hidden')",
    "%%writefile part.py\nfrom_part = 5\nraise SystemExit(0)",
    "%run part.py\n%run -m part\nprint('magics', json.dumps([kept.stdout, from_part]))",
    "import warnings\nwarnings.warn('on every rank')",
    "from fastai.callback.all import *\nfrom fastai.test_utils import *",
    "from fastai_dist import *\nprint('met', gather_objects(rank))",
    "learn = synth_learner()",
    "with learn.distrib_ctx():\n    learn.fit(2)",
    "learn.recorder.plot_loss();",
    "import atexit\nleft = open(f'open-{rank}', 'w')\nleft.write('flushed')",
    "atexit.register(lambda: open(f'exit-{rank}', 'w').close())\nf'the value of rank {rank}'",
    kernelspec={"name": "not-installed", "display_name": "Python 3"},
    colab={"provenance": []},
)


@pytest.fixture(scope="module")
def tour(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tour")
    saved = json.dumps(TOUR, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig")
    (folder / "Mon café.IPYNB").write_bytes(saved)
    with Jobs(folder) as jobs:
        parameters = "-p", "lr", "-1e-3", "-p", "name", "1.10", "-p", "note", SNARE
        env = {"MPLBACKEND": None, "PYTHONIOENCODING": "ascii"}
        job = jobs.launch("--output", "out.ipynb", "Mon café.IPYNB", *parameters, env=env).ends()
    assert (folder / "Mon café.IPYNB").read_bytes() == saved
    return job, folder


def test_the_kernels_are_ranks_of_one_job_and_say_only_their_warning_once(tour):
    job, folder = tour
    assert job.said("met") == [[0, 1]] * 2
    assert len(job.err.splitlines()) == 2 and "UserWarning: on every rank" in job.err  # and its line of source
    assert (folder / "exit-0").exists() and (folder / "exit-1").exists()
    assert (folder / "open-0").read_text() == "flushed"


def test_parameters_stay_data(tour):
    job, folder = tour
    assert job.said("given") == [[-0.001, "1.10", SNARE]] * 2 and not (folder / "pwned").exists()


def test_a_command_runs_once_while_the_other_rank_waits(tour):
    job, folder = tour
    assert job.said("waited") == [1, 1] and job.out.count("from the shell") == 1
    files = {name: (folder / name).read_text().split() for name in ("alone", "loop", "each", "script")}
    assert files == {"alone": ["zero"], "loop": ["a", "b"], "each": ["0", "1"], "script": ["line"]}
    first, second = job.said("captured")
    assert first == second and first[0].isdecimal()
    assert job.said("greeted") == ["hello\n"] * 2


def test_rank_0s_progress_and_values_show_in_the_terminal(tour):
    job, _ = tour
    header = next(index for index, line in enumerate(job.lines) if line.startswith("epoch"))
    assert [line.split()[0] for line in job.lines[header : header + 3]] == ["epoch", "0", "1"]
    assert job.out.count("train_loss") == job.out.count("the value of rank") == 1 and "<div" not in job.out
    assert job.out.count("accented \\xe9") == 2  # this terminal takes only ASCII


def test_the_output_is_rank_0s_valid_notebook_with_its_plot(tour):
    done = nbformat.read(tour[1] / "out.ipynb", 4)
    nbformat.validate(done)
    assert done.cells[2].metadata.tags == ["injected-parameters"]
    assert "image/png" in done.cells[-3].outputs[-1].data
    assert done.cells[-1].outputs[0].data["text/plain"] == "'the value of rank 0'"


def test_a_failure_names_the_rank_and_the_cell_and_keeps_the_output(jobs, tmp_path):
    cells = [
        "from fastai_dist import *\nprint('begun')",
        "if process_state().rank == 1:\n    raise ValueError('a bad batch')\nprocess_state().barrier()",
        "print('too far')",
    ]
    job = jobs.launch("--output", "out.ipynb", write_notebook(tmp_path / "a.ipynb", *cells).name).ends(1)
    assert job.err.startswith("fastai_dist: rank 1 failed in cell 2 of a.ipynb:\n") and "too far" not in job.out
    assert job.err.endswith("ValueError: a bad batch\n") and job.err.count("Traceback") == 1 and "\x1b" not in job.err
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[0].outputs[0].text.startswith("begun")


def test_capture_and_run_work_as_usual_without_an_error(tour):
    assert tour[0].said("magics") == [["hidden\n", 5]] * 2


@pytest.mark.parametrize("cell", ["%%capture\nraise ValueError('boom')", "%run bad.py\nprint('went on')"])
def test_an_error_under_a_magic_fails_the_job(jobs, tmp_path, cell):
    write(tmp_path / "bad.py", "raise ValueError('boom')")
    job = jobs.launch("-n", 1, write_notebook(tmp_path / "a.ipynb", cell, "print('went on')").name).ends(1)
    assert "failed in cell 1 of a.ipynb" in job.err and job.err.endswith("ValueError: boom\n")
    assert "went on" not in job.out


def test_the_other_ways_to_fail_under_a_magic_raise_too(jobs, tmp_path):
    write(tmp_path / "bad.py", "raise ValueError('boom')")
    write(tmp_path / "leaves.py", "raise SystemExit(3)")
    write_notebook(tmp_path / "bad.ipynb", "%%capture\n1 / 0")
    cell = """
        lines = "-m bad", "-t bad.py", "-i bad.py", "bad.ipynb", "leaves.py", "-e leaves.py"
        runs = [f"%run {line}" for line in lines]
        for source in [*runs, "%%capture\\n1 = 2", "%%capture\\n%no_such_magic", "%%capture\\n%run bad.py"]:
            try:
                exec(get_ipython().transform_cell(source))
                print("raised", "null")
            except BaseException as error:
                print("raised", f'"{type(error).__name__}"')
    """
    job = jobs.launch("-n", 1, write_notebook(tmp_path / "a.ipynb", cell)).ends()
    raised = [json.loads(line.removeprefix("raised ")) for line in job.lines if line.startswith("raised ")]
    assert raised[:6] == ["ValueError"] * 3 + ["ZeroDivisionError", "SystemExit", None]
    assert raised[6:] == ["SyntaxError", "UsageError", "ValueError"]


def test_a_kernel_that_dies_is_named(jobs, tmp_path):
    cell = "import os, time\nos.kill(os.getpid(), 9) if os.environ['RANK'] == '1' else time.sleep(600)"
    job = jobs.launch(write_notebook(tmp_path / "a.ipynb", cell).name).ends(137)
    assert job.err == "fastai_dist: the kernel of rank 1 died in cell 1 of a.ipynb (signal 9).\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_kernels(jobs, tmp_path, number):
    cell = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (print("saved 1"), sys.exit(143)))
        print("ready 1", flush=True)
        time.sleep(600)
    """
    job = jobs.launch(write_notebook(tmp_path / "a.ipynb", cell))
    job.wait_until_said("ready", 2)
    job.process.send_signal(number)
    job.ends(-number if number == signal.SIGKILL else 128 + number)
    assert job.said("saved") == [1, 1] * (number == signal.SIGTERM) and job.err.count("\n") <= 1


def test_format_3_and_utf_16_are_read(tmp_path):
    cell = {"cell_type": "code", "input": ["x = 'é'\n", "x"], "language": "python", "outputs": [], "metadata": {}}
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {"name": ""}, "worksheets": [{"cells": [cell]}]}
    write(tmp_path / "old.ipynb", json.dumps(old))
    (tmp_path / "wide.ipynb").write_text(json.dumps(notebook("x = 'é'\r\nx"), ensure_ascii=False), encoding="utf-16")
    for name in ("old.ipynb", "wide.ipynb"):
        assert [cell.source for cell in read(tmp_path / name, []).cells] == ["x = 'é'\nx"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_notebook_is_known_by_its_content(tmp_path, encoding):
    (tmp_path / "a.py").write_text("\r\n" + json.dumps(notebook("é" * 2000), ensure_ascii=False), encoding=encoding)
    assert is_notebook(tmp_path / "a.py")
    assert not any(is_notebook(write(tmp_path / "a.ipynb.txt", source)) for source in ("", "{1: print(1)}", "x = {}"))


def test_an_odd_notebook_outlasts_a_cleaner_and_is_written_through_a_link(jobs, tmp_path):
    cleaner = '!rm -r "$TMPDIR"/fastai_dist-*/*/cell-*'
    cells = code("layers = [1]", "parameters"), cleaner, "!echo once >> ran", "print('got', layers)"
    odd = notebook(*cells, "import sys; sys.exit(False)", kernelspec="python3")
    odd["cells"][1]["metadata"]["tags"] = None
    (tmp_path / "link").symlink_to(write(tmp_path / "real", "old"))
    saved = write(tmp_path / "run 12:30/a.ipynb.txt", json.dumps(odd))
    with tempfile.TemporaryDirectory(prefix="12:30") as temporary:
        job = jobs.launch("--output", "link", saved, "-p", "layers", "[10,5]", env={"TMPDIR": temporary}).ends()
    assert job.said("got") == [[10, 5]] * 2 and (tmp_path / "ran").read_text() == "once\n" and job.err == ""
    assert (tmp_path / "link").is_symlink() and len(nbformat.read(tmp_path / "real", 4).cells) == 6


def test_the_output_may_be_a_pipe_and_a_full_device_gets_a_line(jobs, tmp_path):
    saved = write_notebook(tmp_path / "a.ipynb", "x = 1")
    assert json.loads(jobs.launch("-n", 1, "--output", "/dev/stdout", saved).ends().out)["cells"]
    if os.geteuid() == 0:
        os.mknod(tmp_path / "full", stat.S_IFCHR | 0o666, os.stat("/dev/full").st_rdev)
        job = jobs.launch("-n", 1, "--output", "full", saved).ends(1)
        assert "--output full could not be written: No space" in job.err and "Traceback" not in job.err
        assert (tmp_path / "full").is_char_device()
