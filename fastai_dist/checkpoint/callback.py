"""`CheckpointCallback`: when to save, and where to take a fit up again."""

import atexit
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from fastai.callback.core import Callback
from fastai.callback.schedule import LRFinder
from fastai.callback.tracker import TrackerCallback
from fastai.learner import Learner
from fastai.torch_core import rank_distrib
from torch import Tensor

from ..data import fingerprint
from ..data.feed import Feed, Plan
from ..data.loader import source_for, unwrap
from ..data.source import Start
from ..errors import DistributedError, Raised
from ..process import rng
from ..process.job import Job
from ..training import agreement
from ..training.cancels import Call
from ..training.record import CheckpointRequest
from ..training.session import Session
from . import contents, shards
from .folder import Folder
from .plain import from_plain, to_plain

_SECONDS = 300
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_fits_done: WeakKeyDictionary[Any, Counter[Path]] = WeakKeyDictionary()


class CheckpointCallback(Callback):
    """Save the whole state of a fit in the folder `path`, and resume from there when the script is run again.

    SIGTERM or SIGUSR1 makes all ranks save and exit. Works in one process too.

    Example:
        learn.fit(10, cbs=CheckpointCallback("checkpoints"))
    """

    def __init__(
        self,
        path: str | os.PathLike[str],  # A folder for this Learner's checkpoints
        every: int | None = None,  # Optimizer steps between saves; by default, five minutes and each epoch's end
        keep: int = 2,  # How many checkpoints of a fit are kept
    ) -> None:
        for name, value in (("every", 1 if every is None else every), ("keep", keep)):
            if not hasattr(value, "__index__") or value < 1:
                raise ValueError(f"CheckpointCallback: {name} must be a whole number from 1 up, not {value!r}.")
        self.checkpoint_folder = Path(path).expanduser().absolute()
        if self.checkpoint_folder.exists() and not self.checkpoint_folder.is_dir():
            raise ValueError(f"CheckpointCallback: {path} is a file. Name a folder; it is made if need be.")
        self.checkpoint_every = every
        self.checkpoints_kept = keep


def checkpoints_for(learn: Learner) -> "Callable[[Session], FitCheckpoints] | None":
    """What makes the checkpoint hooks of a fit, if the Learner has a CheckpointCallback and this is no `lr_find`."""
    callbacks = [cb for cb in learn.cbs if isinstance(cb, CheckpointCallback)]
    if len(callbacks) > 1:
        raise ValueError("The Learner has two CheckpointCallbacks. Give it one, either to Learner or to fit.")
    if not callbacks or any(isinstance(cb, LRFinder) for cb in learn.cbs):
        return None
    return partial(FitCheckpoints, callbacks[0])


class FitCheckpoints:
    """The `CheckpointHooks` of one fit. They are called between events, when no callback is half done."""

    def __init__(self, callback: CheckpointCallback, session: Session) -> None:
        self.session = session
        self.learn = session.learn
        self.every = callback.checkpoint_every
        self._done = _fits_done.setdefault(self.learn, Counter())
        path = callback.checkpoint_folder
        self.folder = Folder(path, self._done[path] + 1, callback.checkpoints_kept)
        self.steps = 0
        self._saved_at = time.monotonic()
        self._signal = 0
        self._trains = False  # not so for a fit that an earlier run has finished
        self._stopped = False
        self._resumed: dict[str, Any] | None = None  # until the pass that it belongs to has begun
        self._handlers: dict[int, Any] = {}

    def _on_signal(self, number: int, _: Any) -> None:
        self._signal = number

    def request(self) -> CheckpointRequest:
        return CheckpointRequest(self.every is None and time.monotonic() - self._saved_at > _SECONDS, self._signal)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._signal and not self._stopped:  # too late for a checkpoint, so it has its usual effect
            signal.raise_signal(self._signal)

    def before_epochs(self) -> int:
        learn = self.learn
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        self._fingerprint = {
            **fingerprint.of_model(learn.model),
            **agreement.of_data(learn),
            "the number of epochs": learn.n_epoch,
            "the optimizer's parameter groups": str([len(group) for group in learn.opt.param_lists]),
        }
        state = _from_rank0(self.session.job, "rank 0 to read a checkpoint", self._read)
        self._trains = True
        first_epoch = 0 if state is None else self._resume(state)
        self._epoch_random = rng.get_state(self.session.backend)
        return first_epoch

    def _read(self) -> dict[str, Any] | None:
        state = self.folder.read_newest()
        if state and (different := fingerprint.difference(state["fingerprint"], self._fingerprint)):
            name, saved, now = different
            raise DistributedError(
                f"The checkpoint {state['file']} is from another run. It differs in {name}: it has {saved}, and this "
                f"run has {now}. Give CheckpointCallback another folder or, if the split is random, set a seed."
            )
        return state

    def _resume(self, state: dict[str, Any]) -> int:
        """Put the Learner in the checkpoint's state, and return the epoch to go on with."""
        learn = self.learn
        getattr(learn.dls, "n_inp", None)  # may load an item and so draw random numbers, the first time only
        with self.session.placement.whole():
            contents.put_weights(learn, from_plain(state.pop("weights")))
        contents.put_progress(learn, state["progress"])
        for source, saved in zip(self._sources(), state["loaders"]):
            source.set_state(saved)
        rng.set_state(state["random"], self.session.backend)
        self.steps = state["steps"]
        self._resumed = state if state["pass"] else None
        if state["finished"]:
            self._trains = False
            for tracker in (cb for cb in learn.cbs if isinstance(cb, TrackerCallback)):
                vars(tracker)["run"] = False  # SaveModelCallback's file may be a later fit's by now
            _say(f"skipping fit {self.folder.fit}, which had finished; its result is from {state['file']}")
            return int(learn.n_epoch)
        place = f"in epoch {state['epoch']}, after step {self.steps}"
        _say(f"resuming fit {self.folder.fit} {place}, from {state['file']}")
        return int(state["epoch"])

    def _sources(self) -> list[Any]:
        loaders = getattr(self.learn.dls, "loaders", ())
        return [
            source_for(unwrap(dl), 0, 1, self.session.options.split_batches, i == 0) for i, dl in enumerate(loaders)
        ]

    def resumed_plan(self) -> Plan | None:
        if self._resumed is None:
            return None
        saved = self._resumed["pass"]
        return Plan(saved["random"], saved["loader"], Start(saved["position"], saved["size"]))

    def before_batches(self) -> None:
        """before_epoch and before_train have fired again, and have reset some of what was restored."""
        state = self._resumed
        self._resumed = None
        if state is not None:
            contents.put_progress(self.learn, state["progress"])
            ranks = state["pass"]["ranks"]
            job = self.session.job
            if len(ranks) == (job.world_size if job else 1):
                contents.put_own(self.learn.model, ranks[job.rank if job else 0])
                rng.set_state(ranks[job.rank if job else 0]["random"], self.session.backend)

    def after_step(self, feed: Feed, request: CheckpointRequest, settle: Call) -> None:
        self.steps += 1
        if request.is_due or request.signal or (self.every and self.steps % self.every == 0):
            settle()
            self._save(self.learn.epoch, feed)
            self._stop(request.signal)

    def after_epoch(self) -> None:
        self._epoch_random = rng.get_state(self.session.backend)
        number = self._signalled()
        if number or self.every is None:
            self._save(self.learn.epoch + 1)
            self._stop(number)

    def after_fit(self) -> None:
        if self._trains:
            self._epoch_random = rng.get_state(self.session.backend)
            self._save(self.learn.n_epoch, finished=True)
        self._done[self.folder.path] += 1
        self._stop(self._signalled())

    def _signalled(self) -> int:
        return max(self.session.job.all_gather("news of a signal", self._signal)) if self.session.job else self._signal

    def _stop(self, number: int) -> None:
        if number:
            name = signal.Signals(number).name if number in _SIGNALS else "a signal"
            _say(f"stopped by {name} after step {self.steps} of fit {self.folder.fit}; run the script again to resume")
            self._stopped = True
            for later in self._handlers:  # a launcher signals the other ranks once the first has gone
                atexit.register(signal.signal, later, signal.SIG_IGN)
            raise SystemExit(128 + number)

    def _save(self, epoch: int, feed: Feed | None = None, finished: bool = False) -> None:
        learn = self.learn
        job = self.session.job
        self.session.backend.flush()
        own = None
        if feed:
            own = contents.take_own(learn.model, bool(job) and not self.session.options.sync_bn)
            own["random"] = rng.get_state(self.session.backend)
        mine = own, contents.has_gradients(learn)
        ranks, pending = zip(*(job.all_gather("a checkpoint", mine) if job else [mine]))
        weights = {**contents.take_weights(learn), **(contents.take_gradients(learn) if any(pending) else {})}
        sharded = job is not None and self.session.placement.sharded
        file = None
        if job and sharded:
            file = _from_rank0(self.session.job, "the name of a checkpoint", self.folder.next_file)
            with job.waiting("the shards of a checkpoint"):
                shards.write(file, {name: value for name, value in weights.items() if isinstance(value, Tensor)})
            rest = {name: value for name, value in weights.items() if not isinstance(value, Tensor)}
            weights = {name: value for part in job.all_gather("a checkpoint", rest) for name, value in part.items()}

        def write() -> None:
            state = {
                "fingerprint": self._fingerprint,
                "epoch": epoch,
                "steps": self.steps,
                "finished": finished,
                "random": self._epoch_random,
                "loaders": [source.get_state() for source in self._sources()],
                "pass": feed and {**_place_in(feed), "ranks": list(ranks)},
                "progress": contents.take_progress(learn),
                "weights": weights,
                "shards": shards.checksums(file) if file else {},
            }
            self.folder.write(file or self.folder.next_file(), to_plain(state))

        if job or not rank_distrib():  # outside the context it is as with learn.save
            _from_rank0(self.session.job, "rank 0 to write a checkpoint", write)
        self._saved_at = time.monotonic()


def _place_in(feed: Feed) -> dict[str, Any]:
    plan = feed.plan
    return {"random": plan.random, "loader": plan.loader, "position": feed.position, "size": plan.start.size}


def _from_rank0(job: Job | None, what: str, func: Call) -> Any:
    """Rank 0 calls `func`, and every rank gets its result or its exception."""
    if job is None:
        return func()
    result = raised = None
    try:
        result = func() if job.rank == 0 else None
    except Exception as error:
        raised = Raised.pack(error, 0)
        raise
    finally:
        result, raised = job.broadcast(what, (result, raised))
    if raised:
        raise raised.unpack()
    return result


def _say(text: str) -> None:
    if not rank_distrib():
        print(f"fastai_dist: {text}", flush=True)
