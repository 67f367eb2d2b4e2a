"""How soon a call with `nprocs=2` reaches its first batch, and how much it sends to the worker."""

import time
from statistics import median

from fastai.basics import *
from fastai.callback.training import ShortEpochCallback

from tests.harness import ranks

ITEM = 3 * 128 * 128  # floats


class FirstBatch(Callback):
    def before_batch(self):
        vars(self).setdefault("began", time.perf_counter())


def measure(learn):
    """Seconds from the call to its first batch, and the MiB sent."""
    from fastai_dist.live.caller import pool

    first, sent, start = FirstBatch(), pool.bytes_sent, time.perf_counter()
    with learn.distrib_ctx(nprocs=2), learn.no_logging():
        learn.fit(1, cbs=[first, ShortEpochCallback(pct=0.01)])
    return first.began - start, (pool.bytes_sent - sent) / 2**20


def make_learner(x):
    dl = DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(len(x), 1)), bs=8)
    return Learner(DataLoaders(dl, dl), nn.Linear(x.shape[1], 1), loss_func=MSELossFlat())


def run(rounds):
    def scenario(w):
        def repeated(learn):
            return tuple(map(median, zip(*(measure(learn) for _ in range(rounds)))))

        small = make_learner(torch.rand(64, 5))
        rows = {"A small Learner, first call": measure(small), "Later calls": repeated(small)}
        x = torch.rand(2**30 // 4 // ITEM, ITEM)
        large = make_learner(x)
        rows |= {"1 GiB of data in memory, first call": measure(large), "Later calls, unchanged": repeated(large)}
        x[0] = 0
        return rows | {"After a change to the data": measure(large)}

    print("\n| `nprocs=2` | Seconds to the first batch | MiB sent |\n|---|---|---|")
    for name, (seconds, sent) in ranks(scenario, 1)[0].items():
        print(f"| {name} | {seconds:.2f} | {sent:.1f} |")
