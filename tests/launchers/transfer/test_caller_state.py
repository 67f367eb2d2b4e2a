"""What `launch(fn)` does about the calling session's TF32 switches and GPU memory."""

import pickle
import warnings
from contextlib import ExitStack
from operator import attrgetter

import pytest
import torch

from tests.harness import Gpus, ranks

SWITCHES = ["cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision", "fp32_precision"]
SWITCHES += ["mkldnn.matmul.fp32_precision", "cuda.matmul.allow_tf32", "cudnn.allow_tf32"]


def read_switches():
    found = {}
    for name in SWITCHES:
        try:
            found[name] = attrgetter(f"backends.{name}")(torch)
        except RuntimeError:
            found[name] = "refused"  # torch's answer to an old switch that a new one contradicts
    return found


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high'); torch.backends.cudnn.allow_tf32 = False",
    ],
    ids=["new", "new, for all", "old"],
)
def test_tf32_switches_reach_the_workers(setting):
    def caller(w):
        from fastai_dist.launchers.transfer.caller_state import pack

        before = read_switches()
        exec(setting, {"torch": torch})
        return before, read_switches(), pickle.dumps(pack((print, ())).pickled)

    [(before, expected, data)] = ranks(caller, 1)

    def worker(w):
        pickle.loads(data).load(torch.device("cpu"), ExitStack())
        return read_switches()

    assert ranks(worker, 1) == [expected] != [before]


def test_a_function_that_sets_a_switch_itself_can_be_sent():
    def scenario(w):
        from fastai_dist.launchers.transfer.caller_state import pack

        cell = {"__name__": "__main__"}
        exec("import torch\ndef train(): torch.backends.cudnn.benchmark = True", cell)
        train, _ = pack((cell["train"], ())).pickled.load(torch.device("cpu"), ExitStack()).call
        train()
        return attrgetter("backends.cudnn.benchmark")(torch)

    assert ranks(scenario, 1) == [True]


@pytest.mark.parametrize("kept_gib, expected", [(1, []), (6, ["this process holds 6.0 GiB of GPU 0"])])
def test_cached_gpu_memory_is_released_before_the_workers_start(kept_gib, expected):
    def scenario(w):
        from fastai_dist.launchers.function import launch as function

        torch.ones(1, device="cuda")
        reserved = [14 << 30, 0]  # of a simulated card's 16 GiB
        torch.cuda.memory_reserved = reserved.__getitem__
        torch.cuda.empty_cache = lambda: reserved.__setitem__(0, kept_gib << 30)
        at_start = []
        function._run_cli = lambda *_: at_start.append(reserved[0] >> 30)
        with warnings.catch_warnings(record=True) as shown, pytest.raises(RuntimeError, match="no result"):
            w.fd.launch(print)
        return at_start, [str(warning.message).removeprefix("launch: ").partition(",")[0] for warning in shown]

    assert ranks(scenario, 1, gpus=Gpus(cards=2, simulated=True)) == [[[kept_gib], expected]]
