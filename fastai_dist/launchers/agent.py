"""The torchelastic agent of one machine: it starts the ranks, watches them, and starts them again after a failure."""

import math
import os
import signal
import time
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.events import Event, EventSource

from .. import settings
from .cluster import Cluster, Outcome
from .nursery import PASSED_ON, Nursery
from .options import Options
from .output import Pump, write_all

_TO_FOLLOW = 3.5  # seconds for the other ranks to end by themselves after a failure
_TO_SAVE = 30.0  # and after a signal, on which they may save a checkpoint
_TO_ANSWER = 15.0  # for the other machines, after that
_SAVED_CODES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


class Agent(SimpleElasticAgent):
    def __init__(self, options: Options, nursery: Nursery, scratch: Path) -> None:
        self._options, self._nursery, self._scratch = options, nursery, scratch
        self._signals: list[int] = []
        self._passed_on, self._attempt, self._parent = 0, -1, os.getppid()
        self._cluster = Cluster(options, self._exit_if_signalled)
        spec = WorkerSpec(
            "default", options.ranks, self._cluster, entrypoint="fastai-dist", max_restarts=options.max_restarts
        )
        spec.monitor_interval = 0.05
        super().__init__(spec)
        self._outcome: Outcome | None = None  # of this attempt, on this machine
        self.code = 1

    def catch_signals(self) -> None:
        for number in PASSED_ON:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, lambda number, _: self._signals.append(number))

    def _exit_if_signalled(self) -> None:
        if self._signals[self._passed_on :]:
            raise SystemExit(128 + self._signals[-1])

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._exit_if_signalled()
        self._attempt += 1
        self._deadline, self._outcome = math.inf, None
        self._report = self._scratch / str(self._attempt) / "report"
        self._report.parent.mkdir()
        self._pump = Pump(self._options.log_dir, append=self._attempt > 0)
        pids = {}
        for worker in worker_group.workers:
            variables = {
                "RANK": worker.global_rank,
                "WORLD_SIZE": worker.world_size,
                "LOCAL_RANK": worker.local_rank,
                "LOCAL_WORLD_SIZE": self._options.ranks,
                "GROUP_RANK": worker_group.group_rank,
                "GROUP_WORLD_SIZE": worker_group.group_world_size,
                "MASTER_ADDR": worker_group.master_addr,
                "MASTER_PORT": worker_group.master_port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "TORCHELASTIC_RUN_ID": self._cluster.get_run_id(),
                "TORCHELASTIC_RESTART_COUNT": self._attempt,
                "TORCHELASTIC_MAX_RESTARTS": self._options.max_restarts,
                settings.REPORT_FILE: self._report,
            }
            outputs = self._pump.connect(worker.global_rank)
            env = {name: str(value) for name, value in variables.items()}
            pids[worker.local_rank] = self._nursery.start(worker.global_rank, env, *outputs)
            for descriptor in outputs:
                os.close(descriptor)
        self._pump.start()
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """An attempt goes on until it has ended on every machine, so that all restart together, or none does."""
        self._pass_on_signals()
        self._cluster.listen()
        for outcome in self._cluster.outcomes.values():
            if outcome.code:
                self._allow(outcome.code)
                if not self._report.exists():
                    with settings.variables(**{settings.REPORT_FILE: str(self._report)}):
                        settings.leave_report(outcome.report)
        if self._outcome is None:
            self._watch_ranks()
        elif time.monotonic() > self._deadline + _TO_ANSWER:
            self._cluster.give_up()
        if not self._cluster.complete:
            return RunResult(WorkerState.HEALTHY)
        self._conclude()
        state = WorkerState.FAILED if self.code else WorkerState.SUCCEEDED
        return RunResult(state, return_values={worker.global_rank: None for worker in worker_group.workers})

    def _pass_on_signals(self) -> None:
        if self._options.report and os.getppid() != self._parent:
            raise SystemExit(1)
        for number in self._signals[self._passed_on :]:
            self._passed_on += 1
            self._nursery.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            if number == signal.SIGINT and self._signals[: self._passed_on].count(number) > 1:
                self._deadline = -math.inf
            elif number != signal.SIGUSR1:  # a script may take that one as news, and go on
                self._deadline = min(self._deadline, time.monotonic() + _TO_SAVE)

    def _allow(self, code: int) -> None:
        """A rank has ended with `code`: set the time by which the others must have."""
        saving = code in _SAVED_CODES or any(number != signal.SIGINT for number in self._signals)
        self._deadline = min(self._deadline, time.monotonic() + (_TO_SAVE if saving else _TO_FOLLOW))

    def _watch_ranks(self) -> None:
        exits = self._nursery.exits()
        failed = {rank: code for rank, code in exits.items() if code}
        for code in failed.values():
            self._allow(code)
        finished = len(exits) == self._options.ranks
        if not finished and time.monotonic() < self._deadline:
            return
        self._nursery.clear()
        report = self._report.read_text(encoding="utf-8") if self._report.exists() else ""
        if failed:
            code, report = _explain(failed, report)
        elif finished:
            code, report = 0, ""
        elif self._signals:
            code = 128 + self._signals[0]
            report = f"fastai_dist: the ranks were killed, as they had not ended on {_name(self._signals[0])}.\n"
        else:
            code = settings.FOLLOWER_EXIT_CODE
        self._outcome = Outcome(code, report, final=bool(self._signals) or not self._remaining_restarts)
        self._cluster.announce(self._outcome)

    def _conclude(self) -> None:
        failures = [outcome for outcome in self._cluster.outcomes.values() if outcome.code]
        cause = min(failures, key=lambda o: o.code == settings.FOLLOWER_EXIT_CODE, default=Outcome(0))
        self.code, words = cause.code, cause.report
        if self._cluster.is_closed() or self._signals:
            self._remaining_restarts = 0
        if self.code and self._remaining_restarts:
            words += f"fastai_dist: starting again (restart {self._attempt + 1} of {self._options.max_restarts}).\n"
        self._pump.finish(words)
        if self._options.report:
            self._options.report.write_text(words, encoding="utf-8")
        else:
            write_all(2, words.encode(errors="replace"))

    def _stop_workers(self, worker_group: WorkerGroup, *args: Any, **kwargs: Any) -> None:
        """They are dead by the time that `_monitor_workers` reports a failure."""

    def _exit_barrier(self) -> None:
        """`_monitor_workers` has waited for the other machines, and without torchelastic's limit of 5 minutes."""

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._cluster.shutdown()

    def _construct_event(self, state: str, source: EventSource, *args: Any, **kwargs: Any) -> Event:
        """torchelastic's own asks DNS for the machine's name at every event, which can take seconds each."""
        return Event(f"torchelastic.worker.status.{state}", source)


def _explain(failed: dict[int, int], report: str) -> tuple[int, str]:
    """The job's exit code and last words, from the exit codes in their order and what the ranks reported."""
    rank, code = min(failed.items(), key=lambda item: item[1] == settings.FOLLOWER_EXIT_CODE)
    if code < 0 and (not report or f"rank {rank} died" in report):
        hint = " If nobody sent that, the machine ran out of memory." if code == -signal.SIGKILL else ""
        report += f"fastai_dist: rank {rank} was killed by {_name(-code)}.{hint}\n"
    return (128 - code if code < 0 else code), report or f"fastai_dist: rank {rank} exited with code {code}.\n"


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
