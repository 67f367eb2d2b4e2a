"""Which machines a job has, by the flags and by a cluster's variables."""

import os

import pytest

from fastai_dist.common.cgroups import usable_cores
from fastai_dist.errors import DistributedError
from fastai_dist.launchers import cli
from fastai_dist.launchers.ranks.launch_options import Machines
from fastai_dist.process.rank_info import port_for

PET = dict(PET_NNODES="2", PET_NODE_RANK="1", PET_MASTER_ADDR="master-0", PET_MASTER_PORT="23456")
SBATCH = dict(SLURM_JOB_ID="7", SLURM_NNODES="2", SLURM_NODEID="0")
STEP = dict(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2", SLURM_STEP_NODELIST="gpu[07-08]")
SRUN = {**SBATCH, **STEP, "SLURM_NODEID": "1"}


@pytest.fixture
def options(monkeypatch):
    def parse(flags, env):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {"FASTAI_DIST_DEVICE": "cpu", **env})
            return cli._options(cli._parser().parse_args(["launch", *flags.split(), "train.py"]))

    return parse


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ("--standalone --nnodes=1", {}, Machines()),
        ("--rdzv-backend=c10d --rdzv-endpoint=localhost:0", {}, Machines()),
        ("--nnodes 2 --node_rank 1 --master_addr a --master_port 5", {}, Machines(2, 2, 1, "a", 5)),
        ("--nnodes 2 --node-rank 0 --master-addr a", {}, Machines(2, 2, 0, "a", 29500)),
        ("--nnodes 2 --node-rank 0 --rdzv_backend c10d --rdzv_endpoint a", {}, Machines(2, 2, None, "a", 29400)),
        ("--nnodes 1:4 --rdzv-id x --rdzv-endpoint a:5", {"PET_NODE_RANK": "3"}, Machines(1, 4, None, "a", 5, "x")),
        ("", PET, Machines(2, 2, 1, "master-0", 23456)),
        ("--nnodes 3 --master-addr a", {**PET, "PET_RDZV_ENDPOINT": "b:5"}, Machines(3, 3, 1, "a", 23456)),
        ("", {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": "a:5"}, Machines(2, 3, None, "a", 5)),
        ("", SRUN, Machines(2, 2, 1, "gpu07", port_for("7.0"))),
        ("--nnodes 2", {**SRUN, "MASTER_ADDR": "a", "MASTER_PORT": "5"}, Machines(2, 2, None, "a", 5)),
        ("", {**SRUN, "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}, Machines()),
        ("--report r", {**PET, **SRUN}, Machines()),  # launch(fn)
    ],
)
def test_flags_come_first_and_then_the_clusters_variables(options, capsys, flags, env, expected):
    assert options(flags, env).machines == expected and capsys.readouterr().err == ""


def test_ranks_and_restarts_have_defaults_too(options):
    env = {"PET_NPROC_PER_NODE": "5", "PET_MAX_RESTARTS": "4"}
    both = options("", env), options("-n 1 --max-restarts 0", env)
    assert [(found.ranks, found.max_restarts) for found in both] == [(5, 4), (1, 0)]
    assert options("", {"PET_NPROC_PER_NODE": "cpu"}).ranks == usable_cores()


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ("--nnodes 1", PET, "PET_NNODES=2 shows several machines"),
        ("--nnodes 1", SRUN, "SLURM_STEP_NUM_NODES=2 shows several"),
        ("", SBATCH, "SLURM_NNODES=2 shows several"),
        ("", {"SM_HOSTS": '["algo-1","algo-2"]'}, "SM_HOSTS=.* shows several"),
        ("", {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "shows several"),
        ("", {**SRUN, "SLURM_STEP_NUM_TASKS": "8"}, "--ntasks-per-node=1"),
        ("", {"PET_NNODES": "many"}, "PET_NNODES: 'many' is not a whole number"),
        ("--nnodes 2 --rdzv-endpoint 127.0.0..1", {}, "is not a host name"),
        ("", {"PET_NNODES": "2"}, "needs --rdzv-endpoint"),
    ],
)
def test_machines_that_would_each_train_alone_are_refused(options, flags, env, words):
    with pytest.raises(DistributedError, match=words):
        options(flags, env)


@pytest.mark.parametrize("env", [PET, SRUN])
def test_standalone_on_a_cluster_runs_alone_and_says_so(options, capsys, env):
    assert options("--standalone", env).machines == Machines() and "a job of its own" in capsys.readouterr().err
