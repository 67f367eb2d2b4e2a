"""Bad input gets one line, and neither it nor --help waits for torch."""

import json

import pytest

from tests.launchers.jobs import CLI, code, notebook, write, write_notebook

TWO = "--nnodes 2 --rdzv-endpoint 127.0.0.1:29400"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("gone.py", "gone.py does not exist"),
        (".", "is a folder"),
        ("", "required: TARGET"),
        ("-n 0 a.py", "'0' is not a whole number from 1 up"),
        ("--nproc_per_node two a.py", "'two' is not a whole number"),
        ("--device tpu a.py", "invalid choice"),
        ("--timeout nan a.py", "not a positive number of seconds"),
        ("-m no_such_module", "no module named 'no_such_module'"),
        ("--nnodes 2 a.py", "needs --rdzv-endpoint"),
        (f"{TWO} --node-rank 2 a.py", "--node-rank 2 does not fit --nnodes 2"),
        ("--rdzv-endpoint host:port a.py", "is not HOST:PORT"),
        ("--nnodes 3:2 a.py", "'2' is not a whole number from 3 up"),
        ("--nnodes 2 --standalone a.py", "--standalone means one machine"),
        ("--rdzv_backend etcd a.py", "Use c10d"),
        ("--log-dir a.py a.py", "Cannot make the folder"),
        ("-p lr 1 a.py", "are for notebooks"),
        ("cut.ipynb", "cut.ipynb is not a notebook"),
        ("list.ipynb", "list.ipynb is not a notebook"),
        ("odd.ipynb", "cell 1 has the unknown type 'Code'"),
        ("r.ipynb", "Only Python notebooks"),
        ("plain.ipynb --epochs 3", "A notebook takes no arguments"),
        ("-p lr 1 plain.ipynb", "no cell tagged 'parameters'"),
        ("tagged.ipynb -p rate 1", "sets no such variable"),
        ("--output ./plain.ipynb plain.ipynb", "is the notebook itself"),
        ("--output gone/out.ipynb plain.ipynb", "cannot be written"),
        ("--output dangling plain.ipynb", "cannot be written"),
        pytest.param(f"--output {'a' * 300} plain.ipynb", "File name too long", id="long --output"),
        ("deep.ipynb -p lr 1", "cannot parse the 'parameters' cell"),
        ("settings.json", "settings.json is not a notebook"),
        ("--shutdown-timeout soon a.py", "'soon' is not a whole number"),
    ],
)
def test_bad_input_gets_one_line(jobs, tmp_path, arguments, words):
    write(tmp_path / "a.py", "print('ran')")
    write(tmp_path / "cut.ipynb", '{"cells": [')
    write(tmp_path / "list.ipynb", "[1]")
    write_notebook(tmp_path / "odd.ipynb", {"cell_type": "Code", "source": "print('ran')"})
    write(tmp_path / "r.ipynb", json.dumps(notebook("1", kernelspec={"language": "R"})))
    write_notebook(tmp_path / "plain.ipynb", "print('ran')")
    write_notebook(tmp_path / "tagged.ipynb", code("lr = 1", "parameters"))
    write_notebook(tmp_path / "deep.ipynb", code("lr = 1" + "+1" * 50_000, "parameters"))
    write(tmp_path / "settings.json", '{"lr": 1}')
    (tmp_path / "dangling").symlink_to("gone/out.ipynb")
    write(tmp_path / "torch.py", "raise SystemExit('torch was imported')")
    job = jobs.launch(*arguments.split()).ends(2)
    assert job.out == "" and job.err.count("\n") == 1 and words in job.err


@pytest.mark.parametrize("command", [[], ["launch"], ["doctor"]])
def test_help_imports_no_torch_even_under_srun(jobs, command):
    env = {"PYTHONPROFILEIMPORTTIME": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    job = jobs.start(*CLI, *command, "--help", env=env).ends()
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert "usage: fastai-dist" in job.out
    assert "argparse" in imported and not imported & {"torch", "fastai", "numpy"}


def test_a_bad_setting_is_refused_before_any_rank_starts(jobs, tmp_path):
    job = jobs.launch(write(tmp_path / "a.py", "print('ran')"), env={"FASTAI_DIST_TIMEOUT": "soon"}).ends(2)
    assert job.out == "" and "FASTAI_DIST_TIMEOUT='soon'" in job.err
