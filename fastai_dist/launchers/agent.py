"""The agent of one machine: it starts the ranks, watches them, and starts them again after a failure or a change."""

import math
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from .. import settings
from ..signing import Signer
from .clock import AwakeClock
from .fork_server import ForkServer
from .launch_options import LaunchOptions
from .one_machine import OneMachine
from .output import OutputForwarder, write_all
from .roster import NodeResult, Roster

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3.5  # seconds for the other ranks to end by themselves after a failure
_SAVE_SECONDS = 30.0  # and after a signal, on which they may save a checkpoint
_ANSWER_SECONDS = 15.0  # for the other machines, after that
_SAVED_CODES = (128 + signal.SIGTERM, 128 + signal.SIGUSR1)


class Agent:
    """Supervises one machine's ranks. `signals` grows by each signal that the launcher receives."""

    def __init__(self, options: LaunchOptions, fork_server: ForkServer, scratch: Path, signals: list[int]) -> None:
        self._options = options
        self._fork_server = fork_server
        self._scratch = scratch
        self._signals = signals
        self._forwarded = 0  # how many of those the ranks have had
        self._attempt = -1
        self._restarts = 0  # attempts that followed a failure
        self._clock = AwakeClock()
        self._cluster = OneMachine(options)
        if options.machines.most > 1:
            from .cluster import Cluster  # imports torchelastic

            self._cluster = Cluster(options, self._exit_if_signalled)

    def run(self) -> int:
        """Run attempts until the job is over, and return its exit code."""
        again = True
        while again:
            roster = self._cluster.join(self._restarts)
            self._exit_if_signalled()
            self._start_ranks(roster)
            # An attempt lasts until it has ended on every machine, so that all start again together.
            while not self._announced or len(self._cluster.results) < len(roster.members):
                time.sleep(_POLL_SECONDS)
                self._poll()
            code, again = self._conclude(roster)
        self._cluster.close(code)
        return code

    def _exit_if_signalled(self) -> None:
        if self._signals[self._forwarded :]:
            raise SystemExit(128 + self._signals[-1])

    def _start_ranks(self, roster: Roster) -> None:
        """Start this machine's ranks, with torchrun's variables."""
        self._attempt += 1
        self._deadline = math.inf  # when the ranks that still run are killed
        self._announced = False
        self._making_room = False
        self._report = self._scratch / str(self._attempt) / "report"
        self._report.parent.mkdir()
        if self._options.machines.elastic:
            size = f"{roster.world_size} rank(s) on {len(roster.members)} machine(s)"
            write_all(2, f"fastai_dist: starting {size}; this is machine {roster.node}.\n".encode())
        self._output = OutputForwarder(self._options.log_dir, append=self._attempt > 0)
        self._pids = []
        # Good for this job alone, so a script that logs its environment gives no lasting secret away.
        ranks_secret = Signer("the ranks' secret").sign(b"", roster.run_id).hex()
        for local_rank in range(self._options.ranks):
            rank = roster.first_rank + local_rank
            variables = {
                "RANK": rank,
                "WORLD_SIZE": roster.world_size,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": self._options.ranks,
                "GROUP_RANK": roster.node,
                "GROUP_WORLD_SIZE": len(roster.members),
                "MASTER_ADDR": roster.master_address,
                "MASTER_PORT": roster.members[0].store_port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "TORCHELASTIC_RUN_ID": roster.run_id,
                "TORCHELASTIC_RESTART_COUNT": roster.restarts,
                "TORCHELASTIC_MAX_RESTARTS": roster.max_restarts,
                settings.REPORT_FILE: self._report,
                settings.SECRET: ranks_secret,
            }
            outputs = self._output.connect(rank)
            env = {name: str(value) for name, value in variables.items()}
            self._pids.append(self._fork_server.start(rank, env, *outputs))
            for descriptor in outputs:
                os.close(descriptor)
        self._output.start()

    def _poll(self) -> None:
        """Look once at the signals, the other machines and the ranks."""
        now = self._clock.now()
        self._forward_signals()
        self._cluster.poll()
        for result in self._cluster.results.values():
            if result.code:
                self._set_deadline(result.code)
                if not self._report.exists():
                    with settings.variables(**{settings.REPORT_FILE: str(self._report)}):
                        settings.leave_report(result.report)
        if not self._announced:
            self._make_room()
            self._watch_ranks()
        elif now > self._deadline + _ANSWER_SECONDS:
            self._cluster.give_up()

    def _forward_signals(self) -> None:
        for number in self._signals[self._forwarded :]:
            self._forwarded += 1
            self._fork_server.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            if number == signal.SIGINT and self._signals[: self._forwarded].count(number) > 1:
                self._deadline = -math.inf
            elif number != signal.SIGUSR1:  # a script may handle that one, and go on
                self._deadline = min(self._deadline, self._clock.now() + _SAVE_SECONDS)

    def _make_room(self) -> None:
        """If a new machine waits, have the ranks save and exit, once they are able to, so that no step is lost."""
        if self._cluster.newcomer_waits and not self._making_room and all(map(_handles_sigusr1, self._pids)):
            self._making_room = True
            self._fork_server.send_signal(signal.SIGUSR1)

    def _set_deadline(self, code: int) -> None:
        """A rank has ended with `code`: set the time by which the others must have."""
        saving = code in _SAVED_CODES or any(number != signal.SIGINT for number in self._signals)
        self._deadline = min(self._deadline, self._clock.now() + (_SAVE_SECONDS if saving else _EXIT_SECONDS))

    def _watch_ranks(self) -> None:
        """Once this machine's ranks have ended or run out of time, announce its result."""
        exits = self._fork_server.exits()
        failed = {rank: code for rank, code in exits.items() if code}
        for code in failed.values():
            self._set_deadline(code)
        finished = len(exits) == self._options.ranks
        if not finished and self._clock.now() < self._deadline:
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
        self._announced = True
        self._cluster.announce(NodeResult(code, report, bool(self._signals), self._making_room))

    def _conclude(self, roster: Roster) -> tuple[int, bool]:
        """Print the attempt's report. Returns its exit code, and whether this machine is to join another."""
        results = self._cluster.results
        failures = [result for result in results.values() if result.code]
        cause = min(failures, key=lambda result: result.code == settings.FOLLOWER_EXIT_CODE, default=NodeResult(0))
        report = cause.report
        leavers = [node for node, result in results.items() if result.leaving]
        stopped = 0 in leavers or (leavers and not self._options.machines.elastic)
        planned = cause.code in _SAVED_CODES and bool(leavers or results[0].making_room)
        goes_on = bool(cause.code) and not stopped and (planned or roster.restarts < roster.max_restarts)
        again = goes_on and not self._signals
        self._restarts = roster.restarts
        if goes_on and planned and self._signals:
            report = f"fastai_dist: this machine has left the job on {_signal_name(self._signals[0])}.\n"
        elif again and planned:
            change = f"without machine {', '.join(map(str, leavers))}" if leavers else "with a new machine"
            report = f"fastai_dist: starting again, {change}.\n"
        elif again:
            self._restarts += 1
            report += f"fastai_dist: starting again (restart {self._restarts} of {roster.max_restarts}).\n"
        self._output.finish(report)
        if self._options.report:
            self._options.report.write_text(report, encoding="utf-8")
        else:
            write_all(2, report.encode(errors="replace"))
        return cause.code, again


def _handles_sigusr1(pid: int) -> bool:
    """Whether the process has a handler for SIGUSR1, as a rank has during a fit with CheckpointCallback."""
    with suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace")):
            return bool(int(caught[1], 16) >> (signal.SIGUSR1 - 1) & 1)
    return False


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
