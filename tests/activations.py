"""The memory that a training batch takes on the CPU, from the profiler's record of each allocation."""

from itertools import accumulate

import torch
from fastai.callback.core import Callback


class ActivationPeaks(Callback):
    """Keeps in `bytes` the peak of the forward and backward passes, for the batches that `when` picks."""

    run_valid = False
    per_rank = True

    def __init__(self, when):
        self.when = when
        self.bytes = []

    def before_batch(self):
        if self.when(self.learn):
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
            self.profile.start()

    def before_step(self):
        if self.when(self.learn):
            self.profile.stop()
            events = [event for event in self.profile.profiler.kineto_results.events() if event.name() == "[memory]"]
            events.sort(key=lambda event: event.start_ns())
            self.bytes.append(max(accumulate(event.nbytes() for event in events)))
            self.profile = None
