"""Reading a rank's place from each launcher's variables. tests/launchers runs the launchers themselves."""

import pytest

from fastai_dist.errors import DistributedError
from fastai_dist.process.rank_info import find_rank_info, first_host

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
    assert find_rank_info({}) is None and find_rank_info(SBATCH) is None


def test_srun_meets_at_the_first_node_on_a_port_of_its_step():
    info = find_rank_info(SRUN)
    assert (info.rank, info.world_size, info.local_rank, info.address) == (3, 4, 1, "gpu07")
    assert info.port != find_rank_info({**SRUN, "SLURM_STEP_ID": "1"}).port
    chosen = find_rank_info({**SRUN, "MASTER_ADDR": "head", "MASTER_PORT": "2345"})
    assert (chosen.address, chosen.port) == ("head", 2345)


def test_python_in_the_shell_of_srun_pty_is_no_rank():
    assert find_rank_info({**SRUN, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40001"}) is None


def replica(rank, local_rank, world_size):
    """What the XLA back end reports under torch_xla.launch."""
    return {"RANK": str(rank), "WORLD_SIZE": str(world_size), "LOCAL_RANK": str(local_rank)}


def test_replicas_of_torch_xla_launch_share_a_machine_though_their_ordinals_have_gaps():
    env = {"PJRT_LOCAL_PROCESS_COUNT": "4", "MASTER_ADDR": "head"}
    found = [find_rank_info(env, replica(rank, local, 64)) for local, rank in enumerate([58, 59, 62, 63])]
    assert [info.rank for info in found] == [58, 59, 62, 63] and len({info.node for info in found}) == 1


def test_torch_xla_launch_needs_an_address_on_a_pod_only():
    env = {"PJRT_LOCAL_PROCESS_COUNT": "4"}
    assert find_rank_info(env, replica(3, 1, 4)).address == "127.0.0.1"
    with pytest.raises(DistributedError, match="torch_xla.launch does not say .* Export MASTER_ADDR"):
        find_rank_info(env, replica(3, 1, 8))


def test_the_innermost_launcher_wins():
    assert find_rank_info({**SRUN, **MPI}).launcher == "Open MPI"
    assert find_rank_info({**SRUN, **MPI, "RANK": "5", "WORLD_SIZE": "8"}).rank == 5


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
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0..1"}, "is not a host name"),
        ({**MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "Export MASTER_ADDR"),
    ],
)
def test_variables_that_do_not_fit_are_refused(env, words):
    with pytest.raises(DistributedError, match=words):
        find_rank_info(env)
