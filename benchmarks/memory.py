"""Memory: of sharded training, of planning an epoch, and of get_preds."""

import re
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import torch
from fastai.vision.all import Callback, CrossEntropyLossFlat, DataLoader, DataLoaders, Learner
from safetensors.torch import save_file

from tests.harness import ranks

from .workloads import mlp, noise


def resident(kind="VmRSS"):
    return int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_since_now():
    Path("/proc/self/clear_refs").write_text("5")
    return partial(resident, "VmHWM")


class Gauge(Callback):
    """Looks at the second epoch, when the optimizer has its state."""

    def before_train(self):
        self.peak, self.stamps = peak_since_now(), [time.perf_counter()]

    def after_batch(self):
        self.stamps.append(time.perf_counter())

    def after_train(self):
        params = list(self.model.parameters())
        state = [value for held in self.opt.state.values() for value in held.values() if torch.is_tensor(value)]
        tensors = [getattr(t, "_local_tensor", t) for t in (*params, *(p.grad for p in params), *state)]
        kept = sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
        self.found = kept / 2**20, self.peak(), median(b - a for a, b in zip(self.stamps, self.stamps[1:]))


def _sharded(shard, w):
    base, gauge = resident(), Gauge()
    dls = DataLoaders(DataLoader(noise(2048)(8 * 3 * w.size), bs=8), DataLoader([], bs=8))
    learn = Learner(dls, mlp(2048, 24), CrossEntropyLossFlat())
    with learn.distrib_ctx(shard=shard):
        learn.fit(2, cbs=gauge)
    kept, peak, seconds = gauge.found
    return kept, peak - base, seconds


def sharding():
    print("\n| ranks | shard | weights, gradients and Adam, MiB | peak resident in training, MiB | s a step |")
    print("|---|---|---|---|---|")
    for n in (2, 4):
        whole = None
        for shard in (None, "optimizer", "model"):
            kept, peak, seconds = map(max, zip(*ranks(partial(_sharded, shard), n, limit=900)))
            whole = whole or (kept, peak)
            cells = f"{kept:.0f} ({kept / whole[0]:.1%}) | {peak:.0f} ({peak / whole[1]:.0%}) | {seconds:.2f}"
            print(f"| {n} | {shard} | {cells} |", flush=True)


def _never_whole(weights, w):
    """The peak of each stage. The stages follow each other with no gap, from before the model is built."""
    base, peaks = resident(), {}

    @contextmanager
    def stage(name):
        peak = peak_since_now()
        yield
        peaks[name] = peak() - base

    with ExitStack() as context:
        with stage("build on meta, and fill"):
            dls = DataLoaders(*(DataLoader(noise(2048)(8 * batches * w.size), bs=8) for batches in (3, 1)))
            with torch.device("meta"):
                model = mlp(2048, 24)
            learn = Learner(dls, model, CrossEntropyLossFlat())
            context.enter_context(learn.distrib_ctx(shard="model", weights=weights))
        with stage("fit"):
            learn.fit(1)
        with stage("fit again, with checkpoints"):
            learn.fit(1, cbs=w.fd.CheckpointCallback("checkpoints", every=2))
        with stage("get_preds, and leave the context"):
            learn.get_preds()
            context.close()
    with stage("load_checkpoint"), learn.distrib_ctx(shard="model"):
        learn.load_checkpoint("checkpoints")
    with stage("save"):
        learn.save("whole")
    with stage("load"):
        learn.load("whole")
    return peaks


def never_whole(n=4):
    state = mlp(2048, 24).state_dict()
    whole = 4 * sum(tensor.nbytes for tensor in state.values()) / 2**20
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.safetensors")
        save_file(state, file)
        del state
        for weights in (file, None):
            first, *others = ranks(partial(_never_whole, weights), n, limit=900)
            print(f"\nNever whole on {n} ranks, weights={weights and weights.name}. Whole state: {whole:.0f} MiB")
            print("\n| stage | peak resident growth of rank 0, MiB | of any other rank |\n|---|---|---|")
            for name in first:
                peaks = first[name], max(other[name] for other in others)
                print(f"| {name} |", *(f"{peak:.0f} ({peak / whole:.0%}) |" for peak in peaks), flush=True)


def _plan(count, world_size, w):
    dl = w.fd.DistributedDL(DataLoader(range(count), bs=64, shuffle=True), world_size - 1, world_size)
    base, peak, began = resident(), peak_since_now(), time.perf_counter()
    next(iter(dl))
    return time.perf_counter() - began, peak() - base


def _arithmetic(w):
    from fastai_dist.common.batching import batch_count, batch_span, rank_slice

    began, size = time.perf_counter(), 64 * 1024
    spans = [batch_span(10**7, size, step) for step in range(batch_count(10**7, size))]
    assert sum(len(rank_slice(len(span), rank, 1024)) for span in spans for rank in range(1024)) == 10**7
    return (time.perf_counter() - began) / 1024


def planning():
    print("\n| items | ranks | seconds to the first batch | peak MiB |\n|---|---|---|---|")
    for count, world_size in ((10**6, 2), (10**7, 2), (10**7, 1024)):
        seconds, peak = ranks(partial(_plan, count, world_size), 1)[0]
        print(f"| {count:,} | {world_size} | {seconds:.2f} | {peak:.0f} |")
    print(
        f"\nOne rank's arithmetic for an epoch of 10 million items on 1,024: {1000 * ranks(_arithmetic, 1)[0]:.2f} ms"
    )


def _predict(w):
    dl = DataLoader(noise(8)(20_000), bs=64)
    learn = Learner(DataLoaders(dl, dl), torch.nn.Linear(8, 5000), CrossEntropyLossFlat())
    base, peak = resident(), peak_since_now()
    with learn.distrib_ctx():
        predictions, _ = learn.get_preds()
    return (peak() - base) * 2**20 / predictions.nbytes


def predictions():
    print(f"\nget_preds with a result of 381 MiB on 2 ranks peaks at {max(ranks(_predict)):.2f} times its size")
