"""torchrun, accelerate, Open MPI and MPICH start a job with no configuration."""

import sys

import pytest

from tests.launchers.jobs import write, write_notebook
from tests.launchers.two_ranks import TRAIN, TWO, ranks
from tests.ports import free_port

pytestmark = pytest.mark.system

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", TRAIN + "\n    train()")


@pytest.mark.parametrize(
    "command",
    [
        "python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port PORT",
        "python -m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port PORT",
        "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2 python",
        "mpirun.mpich -iface lo -hosts 127.0.0.1 -n 2 python",
    ],
    ids=["torchrun", "accelerate", "openmpi", "mpich"],
)
def test_a_launcher_starts_two_ranks_that_train_together(jobs, tmp_path, script, command):
    words = [{"python": sys.executable, "PORT": free_port()}.get(word, word) for word in command.split()]
    job = jobs.start(*words, script, env=ONE_THREAD).ends()
    assert ranks(tmp_path) == TWO and "Traceback" not in job.err


def test_accelerates_notebook_launcher_works_after_the_import(jobs, tmp_path):
    last = f"""
        from accelerate import notebook_launcher
        os.environ.update(ACCELERATE_USE_CPU="true")
        notebook_launcher(lambda: train(in_notebook=True), num_processes=2, use_port="{free_port()}")
    """
    forget = """
        import os, re
        for name in filter(re.compile("RANK|WORLD_SIZE|ELASTIC|MASTER_|_FASTAI").search, list(os.environ)):
            del os.environ[name]  # as in a kernel that Jupyter started
    """
    jobs.launch("-n", 1, write_notebook(tmp_path / "a.ipynb", forget, TRAIN, last), env=ONE_THREAD).ends()
    assert ranks(tmp_path) == TWO
