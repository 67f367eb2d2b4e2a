"""The simulated GPUs refuse what real ones refuse, and count what they say they count."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import Gpus, assert_close, job, ranks
from tests.simulated_cuda import counting

SIMULATED = {"gpus": Gpus(simulated=True), "imports": False}


def join(w, backend="nccl"):
    torch.cuda.set_device(w.device)
    dist.init_process_group(backend, device_id=torch.device(w.device))


def test_tensors_on_different_devices_do_not_mix_and_a_rank_must_keep_to_its_card():
    def scenario(w):
        x = torch.ones(2, device="cuda")
        for other in ("cpu", "cuda:1"):
            with pytest.raises(RuntimeError, match="same device"):
                x + torch.ones(2, device=other)
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()

    [outcome] = job(scenario, 1, gpus=Gpus(cards=2, simulated=True), imports=False)
    assert "rank 0 has cuda:0, and used ['cuda:0', 'cuda:1']" in outcome.err


@pytest.mark.gpu
def test_waits_are_counted_in_order_with_their_call_sites():
    def scenario(w):
        x = torch.ones(256, device="cuda")
        with counting() as counts:
            counts.mark("start")
            y = x + x
            counts.mark("computed")
            y[0].item()
            y.cpu()
            torch.cuda.synchronize()
        [computing] = counts.between("start", "computed")
        return len(computing.waits), len(computing.kernels), computing.bytes, [wait.site for wait in counts.waits]

    [[waits, kernels, size, sites]] = ranks(scenario, 1, gpus=True, imports=False)
    assert (waits, kernels, size) == (0, 1, 3 * 1024)
    first = scenario.__code__.co_firstlineno + 6
    assert [site.partition(":")[2] for site in sites] == [f"{line} scenario" for line in range(first, first + 3)]


@pytest.mark.parametrize("gpus", [None, Gpus(simulated=True)], ids=["as on real cards", "simulated"])
def test_collectives_on_the_host_are_counted(gpus):
    def scenario(w):
        dist.init_process_group("gloo")
        own = dist.ProcessGroupGloo(dist.FileStore("store", 2), w.rank, 2)
        x = torch.ones(2)
        with counting() as counts:
            dist.all_reduce(x)
            own.allreduce([x]).wait()
        return x.tolist(), [(entry.name, entry.device, entry.bytes) for entry in counts.collectives]

    assert ranks(scenario, gpus=gpus, imports=False) == [[[4, 4], [["allreduce", "cpu", 8]] * 2]] * 2


def test_only_a_group_with_gloo_takes_host_tensors():
    def scenario(w):
        join(w)
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1))
        mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
        totals = [torch.ones(1), torch.ones(1, device="cuda")]
        for total in totals:
            dist.all_reduce(total, group=mixed)
        return dist.get_backend(), [total.item() for total in totals]

    assert ranks(scenario, **SIMULATED) == [["nccl", [2, 2]]] * 2


def test_lazy_nccl_blocks_the_host_only_when_it_reads():
    def scenario(w):
        join(w)
        x = torch.full((2,), w.rank + 1.0, device="cuda")
        while w.rank == 1 and not Path("rank 0 has gone on").exists():
            time.sleep(0.01)
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        gathered = torch.empty(4, device="cuda")
        dist.all_gather_into_tensor(gathered, x.add_(w.rank) * 2)
        event = torch.cuda.Event()
        event.record()
        assert w.rank == 1 or not (event.query() or work.is_completed())
        Path("rank 0 has gone on").touch()
        return gathered.tolist(), event.query(), work.is_completed()

    assert ranks(scenario, gpus=Gpus(lazy_nccl=True), imports=False, limit=60) == [[[6, 6, 8, 8], True, True]] * 2


@pytest.mark.parametrize("gpus", [Gpus(), Gpus(lazy_nccl=True)], ids=["eager", "lazy"])
def test_torchs_sync_batch_norm_under_ddp_matches_batch_norm_on_the_whole_batch(gpus):
    def step(model, x):
        (model(x) ** 3).sum().backward()
        return [param.grad for param in model.parameters()], list(model.buffers())

    def scenario(w):
        join(w)
        torch.manual_seed(0)
        x = torch.randn(7, 3)
        whole = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
        synced = nn.Sequential(nn.Linear(3, 4, bias=False), nn.SyncBatchNorm(4))
        synced.load_state_dict(whole.state_dict())
        grads, buffers = step(nn.parallel.DistributedDataParallel(synced.cuda()), x.chunk(2)[w.rank].cuda())
        return ([2 * grad for grad in grads], buffers), step(whole, x)

    for got, expected in ranks(scenario, gpus=gpus, imports=False):
        assert_close(got, expected, 1e-4)


@pytest.mark.gpu
def test_the_batch_norm_kernels_are_particular_about_types_and_zero_counts():
    def scenario(w):
        x = torch.randn(4, 3, 2, device="cuda").half()
        mean, invstd = torch.batch_norm_stats(x, 1e-5)
        assert mean.dtype == torch.batch_norm_update_stats(x, None, None, 0.0)[0].dtype == torch.float32

        def merged(*counts, dtype=torch.half):
            counts = torch.tensor(counts, dtype=dtype, device="cuda")
            means, invstds = mean.repeat(2, 1), invstd.repeat(2, 1)
            return torch.batch_norm_gather_stats_with_counts(x, means, invstds, None, None, 0.1, 1e-5, counts)[0]

        assert merged(0, 8).isnan().all() and torch.allclose(merged(8, 0), mean)
        with pytest.raises(RuntimeError):
            merged(8, 8, dtype=torch.float32)
        with pytest.raises(RuntimeError):
            torch.batch_norm_backward_elemt(x, x, mean, invstd, None, mean, mean, torch.ones(2, device="cuda"))

    ranks(scenario, 1, gpus=True, imports=False)
