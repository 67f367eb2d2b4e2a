"""The status that a rank sends in each heartbeat, and the sampling with which its watchdog completes it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from . import stacks

STORE = "store"  # in `Status.calls`, the channel of the collectives that go through the store
ON_DEVICE = "on the device: "  # in `Status.calls`, the prefix of each kind of collective queued on the device


class Wait(NamedTuple):
    """The collective call that a rank is in. `Job.waiting` describes the first four fields."""

    what: str
    no_timeout: bool = False
    computing: bool = False
    mismatch: str = ""
    on_device: bool = False  # the collective is queued on the device, and the host may be anywhere
    advice: str = ""  # what to try if it hangs although every rank is in it

    @property
    def is_blocking(self) -> bool:
        """Whether the rank can do nothing more until the others make the same call."""
        return not (self.no_timeout or self.computing or self.on_device)


class DeviceWork(NamedTuple):
    """The latest collective that was queued on the device."""

    what: str
    is_done: Callable[[], bool]


@dataclass
class Status:
    """What a rank reports in a heartbeat."""

    activity: str = "the script"
    wait: Wait | None = None
    wait_count: int = 0  # tells one long wait from many short ones
    open_runs: list[int] = field(default_factory=list)  # the fits and evaluations that it is in, outermost first
    has_run: bool = False  # it has begun one
    failed_run: int = 0  # one that it left with an exception, since the last store collective
    error: str = ""  # that exception
    ended: bool = False
    alone: bool = False  # inside `run_alone`
    # Set by its watchdog, while it stands still:
    calls: dict[str, int] = field(default_factory=dict)  # how many collectives it has begun, on each channel
    stack: str = ""
    device_error: str = ""  # what the device answers to every query, as after a device-side assert
    paused: bool = False  # it is at a debugger's prompt, or its launcher is stopped, as by Ctrl-Z
    # Set by the receiver:
    silent: bool = False  # no heartbeat: stopped, cut off, or in a long C call that holds the GIL
    stopped: bool = False  # by SIGSTOP or a debugger

    @property
    def position(self) -> object:
        """A value that changes whenever the rank makes progress, or comes under other time limits."""
        return self.activity, self.wait_count, self.calls, self.ended, self.alone, self.stopped

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Status":
        """Rebuild a status from `vars(status)` after a trip through JSON."""
        wait = Wait(*fields["wait"]) if fields["wait"] else None
        return cls(**{**fields, "wait": wait})


class Waiting:
    """A context that sets `status.wait`. It is a class, since it is entered often and a generator is slower."""

    __slots__ = ("_outer", "_status", "_wait")

    def __init__(self, status: Status, wait: Wait) -> None:
        self._status = status
        self._wait = wait

    def __enter__(self) -> None:
        self._outer = self._status.wait
        self._status.wait_count += 1
        self._status.wait = self._wait

    def __exit__(self, *exception: object) -> None:
        self._status.wait_count += 1
        self._status.wait = self._outer


class StatusSampler:
    """Adds the stack, the real wait and the collective counts to the status of a rank that makes no progress.

    Make it on the main thread, which is the one that it samples.
    """

    def __init__(self) -> None:
        self.count_calls: Callable[[], dict[str, int]] = dict
        self._main_thread = threading.get_ident()
        self._launchers = stacks.ancestors()
        self._calls: dict[str, int] = {}
        self._position: object = None
        self._sample = stacks.StackSample()
        self._sampled_at = 0.0

    def observe(self, status: Status, device_work: DeviceWork | None, now: float, interval: float) -> Status:
        """Return a completed copy of `status`. The stack is sampled after each `interval` without progress."""
        status = replace(status, calls=self._calls)
        if status.position == self._position:
            with suppress(Exception):  # the main thread may be destroying a group
                self._calls = status.calls = self.count_calls()
        if status.position != self._position:
            self._position = status.position
            self._sample = stacks.StackSample()
            self._sampled_at = now
            return status

        if now >= self._sampled_at + interval:
            self._sampled_at = now
            # Walking the frames of a running thread can fail: https://github.com/python/cpython/issues/106883
            with suppress(Exception):
                self._sample = stacks.sample(self._main_thread)
        status.stack = self._sample.stack
        status.paused = self._sample.at_prompt or any(map(stacks.is_stopped, self._launchers))
        if not status.ended:
            status.wait = self._host_wait(status)
            try:
                if device_work and not device_work.is_done():
                    status.wait = Wait(device_work.what, on_device=True)
            except Exception as error:
                status.device_error = str(error).strip().partition("\n")[0]
        return status

    def _host_wait(self, status: Status) -> Wait | None:
        if status.wait and not status.wait.computing:
            return status.wait
        if self._sample.collective:  # of the script's own, or FSDP's. Outside a run, its group's timeout applies.
            return Wait(
                f"torch.distributed.{self._sample.collective}", no_timeout=not (status.open_runs or status.wait)
            )
        if self._sample.in_user_code:
            return None  # it is held up in a hook of the user's, and not by another rank
        return status.wait
