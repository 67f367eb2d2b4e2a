"""The agent of one machine: it starts the ranks, watches them, and starts them again after a failure or a change."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from ... import settings
from ...network.signing import Signer
from ..cluster.membership import AttemptHistory, Membership, NodeResult
from ..cluster.one_machine import OneMachine
from ..cluster.restarts import SAVED_CODES, RestartDecision, decide
from ..ranks.exits import explain_exits, signal_name
from ..ranks.launch_options import LaunchOptions
from ..ranks.output import OutputForwarder, say
from ..ranks.scratch import Scratch
from .deadline import Deadline
from .fork_server import ForkServer

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3.5  # seconds for the other ranks to end by themselves after a failure
_ANSWER_SECONDS = 15.0  # for the other machines, after the ranks' deadline


class Agent:
    """Supervises one machine's ranks. `signals` grows by each signal that the launcher receives."""

    def __init__(self, options: LaunchOptions, fork_server: ForkServer, scratch: Path, signals: list[int]) -> None:
        self._options = options
        self._fork_server = fork_server
        self._scratch = Scratch(scratch)
        self._signals = signals
        self._forwarded = 0  # how many of those the ranks have had
        self._attempt = -1
        self._cluster = OneMachine(options)
        if options.machines.most > 1:
            from ..cluster.machines import Cluster  # imports torchelastic

            self._cluster = Cluster(options, self._exit_if_signalled)

    def run(self) -> int:
        """Run attempts until the job is over, and return its exit code."""
        history: AttemptHistory | None = AttemptHistory()
        while history:
            membership = self._cluster.join(history)
            self._exit_if_signalled()
            self._start_ranks(membership)
            # An attempt lasts until it has ended on every machine, so that all start again together.
            while not self._has_published or len(self._cluster.results) < len(membership.members):
                time.sleep(_POLL_SECONDS)
                self._poll()
            decision = self._conclude(membership)
            history = decision.next
        self._cluster.close(decision.code)
        return decision.code

    def _exit_if_signalled(self) -> None:
        if self._signals[self._forwarded :]:
            raise SystemExit(128 + self._signals[-1])

    def _start_ranks(self, membership: Membership) -> None:
        """Start this machine's ranks, with torchrun's variables."""
        self._attempt += 1
        self._deadline = Deadline(self._options.shutdown_timeout)
        self._has_published = False
        self._making_room = False
        self._report = self._scratch.path / str(self._attempt) / "report"
        self._scratch.restore(self._report.parent)
        self._was_cleaned = False
        if self._options.machines.elastic:
            size = f"{membership.world_size} rank(s) on {len(membership.members)} machine(s)"
            say(f"fastai_dist: starting {size}; this is machine {membership.node}.\n")
        self._output = OutputForwarder(self._options.log_dir, append=self._attempt > 0)
        self._pids = []
        # Valid for this job alone, so a script that logs its environment gives no lasting secret away.
        ranks_secret = Signer("the ranks' secret").sign(b"", membership.run_id).hex()
        for local_rank in range(self._options.ranks):
            rank = membership.first_rank + local_rank
            variables = {
                "RANK": rank,
                "WORLD_SIZE": membership.world_size,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": self._options.ranks,
                "GROUP_RANK": membership.node,
                "GROUP_WORLD_SIZE": len(membership.members),
                "MASTER_ADDR": membership.master_address,
                "MASTER_PORT": membership.members[0].store_port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "TORCHELASTIC_RUN_ID": membership.run_id,
                "TORCHELASTIC_RESTART_COUNT": membership.restarts,
                "TORCHELASTIC_MAX_RESTARTS": membership.max_restarts,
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
        """Check the signals, the other machines and the ranks, once."""
        self._restore_scratch()
        self._forward_signals()
        self._cluster.poll()
        for result in self._cluster.results.values():
            if result.code:
                self._set_deadline(result.code)
                if not self._report.exists():
                    with settings.patched_environ(**{settings.REPORT_FILE: str(self._report)}):
                        settings.write_failure_report(result.report)
        if not self._has_published:
            self._make_room()
            self._watch_ranks()
        elif self._deadline.seconds_left() < -_ANSWER_SECONDS:
            self._cluster.give_up()

    def _restore_scratch(self) -> None:
        """Make the attempt's folder again if a cleaner of /tmp has deleted it."""
        self._was_cleaned |= not self._report.parent.exists()
        with suppress(OSError):  # a full disk
            self._scratch.restore(self._report.parent)

    def _forward_signals(self) -> None:
        for number in self._signals[self._forwarded :]:
            self._forwarded += 1
            self._cluster.publish_leaving()
            self._fork_server.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)
            if number == signal.SIGINT and self._signals[: self._forwarded].count(number) > 1:
                self._deadline.end_in(0)
            elif number != signal.SIGUSR1:  # a script may handle that one, and go on
                self._deadline.begin_grace()

    def _make_room(self) -> None:
        """If a new machine waits, have the ranks save and exit, once they are able to, so that no step is lost."""
        if self._cluster.newcomer_waits and not self._making_room and all(map(_handles_sigusr1, self._pids)):
            self._making_room = True
            self._fork_server.send_signal(signal.SIGUSR1)

    def _set_deadline(self, code: int) -> None:
        """Set the time by which the other ranks must end, now that one has exited with `code`."""
        if code in SAVED_CODES or any(number != signal.SIGINT for number in self._signals):
            self._deadline.begin_grace()
        else:
            self._deadline.end_in(_EXIT_SECONDS)

    def _watch_ranks(self) -> None:
        """Publish this machine's result, once its ranks have ended or run out of time."""
        exits = self._fork_server.exits()
        failed = {rank: code for rank, code in exits.items() if code}
        for code in failed.values():
            self._set_deadline(code)
        if self._deadline.is_in_grace and self._is_saving():
            self._deadline.extend_grace()
        finished = len(exits) == self._options.ranks
        if not finished and self._deadline.seconds_left() > 0:
            return
        self._fork_server.clear()
        code = 0 if finished else settings.FOLLOWER_EXIT_CODE
        report = ""
        with suppress(FileNotFoundError):
            report = self._report.read_text(encoding="utf-8") if failed or not finished else ""
        if failed:
            code, report = explain_exits(failed, report, self._output.last_error)
        elif not finished and self._signals:
            code = 128 + self._signals[0]
            report = ""
        if not finished and self._signals and (not failed or self._deadline.is_in_grace):
            report += f"fastai_dist: the ranks were killed, as they had not ended on {signal_name(self._signals[0])}."
            report += " --shutdown-timeout gives them longer.\n" if self._deadline.is_in_grace else "\n"
        if failed and not self._signals:
            report += self._temporary_folder_hint()
        self._has_published = True
        self._cluster.publish_result(NodeResult(code, report, bool(self._signals), self._making_room))

    def _is_saving(self) -> bool:
        """Return whether a rank of this machine is writing a checkpoint, as `settings.saving` marks it."""
        with suppress(OSError):
            return any(settings.SAVING_MARK in name for name in os.listdir(self._report.parent))
        return False

    def _temporary_folder_hint(self) -> str:
        """Return a line for the report if the temporary folder is full or was emptied: errors seldom show that."""
        if not self._was_cleaned and not self._scratch.is_full():
            return ""
        what = "was emptied while the ranks ran" if self._was_cleaned else "is full"
        return f"fastai_dist: the temporary folder {self._scratch.path.parent} {what}. Name another in TMPDIR.\n"

    def _conclude(self, membership: Membership) -> RestartDecision:
        """Decide what follows the attempt, and print its report."""
        decision = decide(self._cluster.results, membership, self._options.machines, self._signals)
        self._output.finish(decision.report)
        with suppress(OSError):  # on a full disk, it is printed instead
            if self._options.report:
                self._options.report.write_text(decision.report, encoding="utf-8")
                return decision
        say(decision.report)
        return decision


def _handles_sigusr1(pid: int) -> bool:
    """Return whether the process handles SIGUSR1, as a rank does during a fit with CheckpointCallback."""
    with suppress(OSError):
        if caught := re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace")):
            return bool(int(caught[1], 16) >> (signal.SIGUSR1 - 1) & 1)
    return False
