"""A snapshot undoes what a probe has done, and nothing that another thread has done meanwhile."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.harness import ranks


class Counter:
    def __init__(self, guard):
        self.guard = guard
        self.count = 0


def test_an_object_that_threads_share_is_not_rolled_back():
    def scenario(w):
        from fastai_dist.common.snapshot import Snapshot

        shared = [threading.Lock, threading.Condition, threading.Semaphore, queue.SimpleQueue]
        counters = [Counter(guard()) for guard in (*shared, ThreadPoolExecutor, threading.local, list)]
        snapshot = Snapshot(counters)
        for counter in counters:
            counter.count = 1
        snapshot.restore()
        return [counter.count for counter in counters]

    assert ranks(scenario) == [[1, 1, 1, 1, 0, 0, 0]] * 2
