"""Reading a rank's place from each launcher's variables. test_other_launchers.py runs the launchers themselves."""

import pytest

from fastai_dist.errors import DistributedError
from fastai_dist.process.seat import find_seat, first_host

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}
SRUN = {
    **SBATCH,
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


def test_plain_python_and_a_plain_sbatch_shell_are_no_ranks():
    assert find_seat({}) is None and find_seat(SBATCH) is None


def test_srun_meets_at_the_first_node_on_a_port_of_its_step():
    seat = find_seat(SRUN)
    assert (seat.rank, seat.world_size, seat.local_rank, seat.address) == (3, 4, 1, "gpu07")
    assert seat.port != find_seat({**SRUN, "SLURM_STEP_ID": "1"}).port
    chosen = find_seat({**SRUN, "MASTER_ADDR": "head", "MASTER_PORT": "2345"})
    assert (chosen.address, chosen.port) == ("head", 2345)


def test_the_innermost_launcher_wins():
    assert find_seat({**SRUN, **MPI}).launcher == "Open MPI"
    assert find_seat({**SRUN, **MPI, "RANK": "5", "WORLD_SIZE": "8"}).rank == 5


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],cpu1", "gpu07"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 does not fit WORLD_SIZE=2"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK='one' is not a whole number"),
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "70000"}, "is not a port"),
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "Export MASTER_ADDR"),
    ],
)
def test_variables_that_do_not_fit_are_refused(env, words):
    with pytest.raises(DistributedError, match=words):
        find_seat(env)
