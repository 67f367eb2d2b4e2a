"""The torchelastic agent of one machine: it starts the ranks, watches them, and starts them again after a failure."""

import math
import os
import signal
import time
from pathlib import Path

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState

from .. import settings
from ..compat.elastic_internals import ElasticAgent
from .cluster import Cluster, NodeResult
from .fork_server import FORWARDED_SIGNALS, ForkServer
from .launch_options import LaunchOptions
from .output import OutputForwarder, write_all

_EXIT_SECONDS = 3.5  # seconds for the other ranks to end by themselves after a failure
_SAVE_SECONDS = 30.0  # and after a signal, on which they may save a checkpoint
_ANSWER_SECONDS = 15.0  # for the other machines, after that
_SAVED_CODES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


class Agent(ElasticAgent):
    """Supervises one machine's ranks. After `run`, `code` is the job's exit code."""

    def __init__(self, options: LaunchOptions, fork_server: ForkServer, scratch: Path) -> None:
        self._options = options
        self._fork_server = fork_server
        self._scratch = scratch
        self._signals: list[int] = []
        self._forwarded = 0  # how many of those the ranks have had
        self._attempt = -1
        self._parent = os.getppid()
        self._cluster = Cluster(options, self._exit_if_signalled)
        spec = WorkerSpec(
            "default", options.ranks, self._cluster, entrypoint="fastai-dist", max_restarts=options.max_restarts
        )
        spec.monitor_interval = 0.05
        super().__init__(spec)
        self._result: NodeResult | None = None  # of this attempt, on this machine
        self.code = 1

    def catch_signals(self) -> None:
        """Collect the signals that are to be forwarded to the ranks."""
        for number in FORWARDED_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, lambda number, _: self._signals.append(number))

    def _exit_if_signalled(self) -> None:
        if self._signals[self._forwarded :]:
            raise SystemExit(128 + self._signals[-1])

    def start_workers(self, worker_group: WorkerGroup) -> dict[int, int]:
        """Start this machine's ranks, with torchrun's variables."""
        self._exit_if_signalled()
        self._attempt += 1
        self._deadline = math.inf  # when the ranks that still run are killed
        self._result = None
        self._report = self._scratch / str(self._attempt) / "report"
        self._report.parent.mkdir()
        self._output = OutputForwarder(self._options.log_dir, append=self._attempt > 0)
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
            outputs = self._output.connect(worker.global_rank)
            env = {name: str(value) for name, value in variables.items()}
            pids[worker.local_rank] = self._fork_server.start(worker.global_rank, env, *outputs)
            for descriptor in outputs:
                os.close(descriptor)
        self._output.start()
        return pids

    def monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Poll the ranks. An attempt lasts until it has ended on every machine, so that all restart together."""
        self._forward_signals()
        self._cluster.receive_results()
        for result in self._cluster.results.values():
            if result.code:
                self._set_deadline(result.code)
                if not self._report.exists():
                    with settings.variables(**{settings.REPORT_FILE: str(self._report)}):
                        settings.leave_report(result.report)
        if self._result is None:
            self._watch_ranks()
        elif time.monotonic() > self._deadline + _ANSWER_SECONDS:
            self._cluster.give_up()
        if not self._cluster.complete:
            return RunResult(WorkerState.HEALTHY)
        self._conclude()
        state = WorkerState.FAILED if self.code else WorkerState.SUCCEEDED
        return RunResult(state, return_values={worker.global_rank: None for worker in worker_group.workers})

    def _forward_signals(self) -> None:
        if self._options.report and os.getppid() != self._parent:
            raise SystemExit(1)
        for number in self._signals[self._forwarded :]:
            self._forwarded += 1
            self._fork_server.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            if number == signal.SIGINT and self._signals[: self._forwarded].count(number) > 1:
                self._deadline = -math.inf
            elif number != signal.SIGUSR1:  # a script may handle that one, and go on
                self._deadline = min(self._deadline, time.monotonic() + _SAVE_SECONDS)

    def _set_deadline(self, code: int) -> None:
        """A rank has ended with `code`: set the time by which the others must have."""
        saving = code in _SAVED_CODES or any(number != signal.SIGINT for number in self._signals)
        self._deadline = min(self._deadline, time.monotonic() + (_SAVE_SECONDS if saving else _EXIT_SECONDS))

    def _watch_ranks(self) -> None:
        """Once this machine's ranks have ended or run out of time, announce its result."""
        exits = self._fork_server.exits()
        failed = {rank: code for rank, code in exits.items() if code}
        for code in failed.values():
            self._set_deadline(code)
        finished = len(exits) == self._options.ranks
        if not finished and time.monotonic() < self._deadline:
            return
        self._fork_server.clear()
        report = self._report.read_text(encoding="utf-8") if self._report.exists() else ""
        if failed:
            code, report = _explain(failed, report)
        elif finished:
            code = 0
            report = ""
        elif self._signals:
            code = 128 + self._signals[0]
            report = f"fastai_dist: the ranks were killed, as they had not ended on {_signal_name(self._signals[0])}.\n"
        else:
            code = settings.FOLLOWER_EXIT_CODE
        self._result = NodeResult(code, report, final=bool(self._signals) or not self.remaining_restarts)
        self._cluster.announce(self._result)

    def _conclude(self) -> None:
        """Choose the job's exit code from all machines' results, and print the report."""
        failures = [result for result in self._cluster.results.values() if result.code]
        cause = min(failures, key=lambda o: o.code == settings.FOLLOWER_EXIT_CODE, default=NodeResult(0))
        self.code = cause.code
        report = cause.report
        if self._cluster.is_closed() or self._signals:
            self.forbid_restarts()
        if self.code and self.remaining_restarts:
            report += f"fastai_dist: starting again (restart {self._attempt + 1} of {self._options.max_restarts}).\n"
        self._output.finish(report)
        if self._options.report:
            self._options.report.write_text(report, encoding="utf-8")
        else:
            write_all(2, report.encode(errors="replace"))

    def close(self) -> None:
        """Close the connections to the other machines."""
        self._cluster.shutdown()


def _explain(failed: dict[int, int], report: str) -> tuple[int, str]:
    """The job's exit code and final report, from the ranks' exit codes (earliest first) and what they reported."""
    rank, code = min(failed.items(), key=lambda item: item[1] == settings.FOLLOWER_EXIT_CODE)
    if code < 0 and (not report or f"rank {rank} died" in report):
        hint = " If nobody sent that, the machine ran out of memory." if code == -signal.SIGKILL else ""
        report += f"fastai_dist: rank {rank} was killed by {_signal_name(-code)}.{hint}\n"
    exit_code = 128 - code if code < 0 else code
    return exit_code, report or f"fastai_dist: rank {rank} exited with code {code}.\n"


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
