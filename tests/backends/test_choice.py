"""Which device a rank gets. One that cannot be had is an error that says how to get it."""

import os
from importlib import metadata

import pytest
import torch
import torch.distributed as dist

from tests.harness import Gpus, job, ranks
from tests.learners import learner


@pytest.mark.parametrize(
    "installed, message", [(None, "torch-xla, which is not installed"), ("2.1.0", "torch-xla 2.1.0 does not work with")]
)
@pytest.mark.slow
def test_a_missing_or_mismatched_torch_xla_gives_the_install_command(installed, message):
    def scenario(w):
        def version(name, real=metadata.version):
            return real(name) if name != "torch-xla" else installed or real("no such package")

        metadata.version = version
        __import__("fastai_dist")

    [outcome] = job(scenario, 1, imports=False, env={"FASTAI_DIST_DEVICE": "xla"})
    assert outcome.code == 1 and message in outcome.err and "pip install" in outcome.err


def test_cuda_without_a_gpu_names_the_fix():
    [outcome] = job(lambda w: None, 1, env={"FASTAI_DIST_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""})
    assert outcome.code == 1 and "torch sees no GPU" in outcome.err and "--device cpu" in outcome.err


def device_and_sum(w):
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    return str(w.fd.process_state().device), total.item()


def as_under_srun(first_card):
    """With --gpus-per-task=1, each task sees one card, and its number is 0."""
    env = lambda rank: {"SIMULATED_GPUS": 1, "SIMULATED_FIRST_GPU": first_card(rank), "CUDA_VISIBLE_DEVICES": 0}
    return {"gpus": Gpus(simulated=True, own_card_only=False), "env": env}


def test_ranks_that_each_see_another_card_0_take_it():
    assert ranks(device_and_sum, **as_under_srun(lambda rank: rank)) == [["cuda:0", 2]] * 2


def test_if_nccl_cannot_reach_another_ranks_card_the_advice_names_slurms_binding():
    def scenario(w):
        def refuse(*args, **kwargs):
            assert os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] == "0"
            raise dist.DistBackendError("NCCL error: Cuda failure 101 'invalid device ordinal'")

        dist.init_process_group = refuse
        __import__("fastai_dist")

    outcomes = job(scenario, imports=False, **as_under_srun(lambda rank: rank))
    assert all(o.code for o in outcomes)
    assert "invalid device ordinal" in outcomes[0].err and "--gres-flags=allow-task-sharing" in outcomes[0].err


def test_ranks_that_see_the_same_single_card_are_refused():
    outcomes = job(device_and_sum, **as_under_srun(lambda rank: 0))
    assert all(outcome.code for outcome in outcomes)
    assert "2 ranks were started on a machine with 1 GPU" in "".join(outcome.err for outcome in outcomes)


@pytest.mark.parametrize("chosen, expected", [([2, 0], [2, 0]), ([0, 0], [0, 1])], ids=["spread", "all on card 0"])
def test_cards_that_a_script_chose_with_a_group_of_its_own_are_kept(chosen, expected):
    def scenario(w):
        torch.cuda.set_device(chosen[w.rank])
        dist.init_process_group("nccl")
        __import__("fastai_dist")
        return device_and_sum(w)

    results = ranks(scenario, imports=False, gpus=Gpus(cards=3, simulated=True, own_card_only=False))
    assert results == [[f"cuda:{index}", 2] for index in expected]


def with_too_old_a_driver():
    """NVML counts the cards, and CUDA cannot start. Returns the calls that would have opened the driver."""
    calls = []

    def start(*args):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    torch.cuda.device_count = lambda: 2
    torch.cuda.is_available = lambda: calls.append("is_available") or False
    torch.cuda.get_device_properties = torch.cuda.get_rng_state = start
    return calls


def test_with_too_old_a_driver_one_process_trains_on_the_cpu_as_fastai_does():
    def scenario(w):
        calls = with_too_old_a_driver()
        state = __import__("fastai_dist").process_state()
        on_import = list(calls)
        learner(w).fit(1, cbs=w.fd.CheckpointCallback("checkpoints"))
        return on_import, str(state.device)

    assert ranks(scenario, 1, imports=False, env={"FASTAI_DIST_DEVICE": ""}) == [[[], "cpu"]]


def test_with_too_old_a_driver_a_job_names_the_driver_and_the_way_to_the_cpu():
    def scenario(w):
        with_too_old_a_driver()
        __import__("fastai_dist")

    outcomes = job(scenario, imports=False, env={"FASTAI_DIST_DEVICE": ""})
    assert all(o.code for o in outcomes)
    assert all(words in outcomes[0].err for words in ("found version 12040", "Update the driver", "--device cpu"))
