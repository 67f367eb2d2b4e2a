"""The launchers' rendezvous: one round of torchelastic's for each attempt, with its state signed.

Machine 0 serves the store, and keeps the job's description there. Another launcher checks that before it writes
anything, so one that belongs to another job is refused without disturbing this one.
"""

import json
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from ...compat.pytorch.elastic_internals import Rendezvous
from ...errors import DistributedError
from ...network.addresses import host_store, resolve, resolves
from ...network.refusals import RefusalLog, refuse_self
from ...network.signing import BadSignature, Signer
from ..ranks.launch_options import LaunchOptions
from ..ranks.output import say
from .endpoint import Endpoint, PeerMonitor
from .membership import AttemptHistory, Member, Membership

_JOB_KEY = "fastai_dist/job"
_FIRST_LAST_CALL = 10.0  # seconds for which an elastic job that has enough machines waits for more
_LAST_CALL = 2.0  # and when it forms again, with launchers that are already running

ResultMessage = tuple[int, dict[str, Any] | None]  # a machine and its `NodeResult`; None if it has had a signal


@dataclass
class _JobRecord:
    """The description of the job that machine 0 keeps in the store."""

    id: str
    nnodes: str
    name: str  # a digest of --rdzv-id
    command: str  # and of the script's name and arguments
    round: int = 0
    code: int | None = None  # the exit code, once the job is over

    @property
    def round_key(self) -> str:
        return f"fastai_dist/{self.id}/{self.round}"


def _digest(value: object) -> str:
    """Hash `value`, keyed with the secret, since a script's arguments may be confidential."""
    return Signer().sign(b"", json.dumps(value)).hex()


class _RoundOver(Exception):
    """Machine 0 has begun another round, or has ended the job."""


class _SignedBackend(C10dRendezvousBackend):
    """torchelastic's c10d back end, with a signature on the state, which the rendezvous unpickles."""

    def __init__(self, store: dist.Store, key: str, before_poll: Callable[[], None]) -> None:
        super().__init__(store, key)
        self._context = key
        self._before_poll = before_poll

    def get_state(self) -> tuple[bytes, Any] | None:
        self._before_poll()
        found = super().get_state()
        return found and (Signer().verified(found[0], self._context), found[1])

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        found = super().set_state(Signer().sign(state, self._context), token)
        return found and (Signer().verified(found[0], self._context), found[1], found[2])


class LauncherRendezvous:
    """One launcher's side of the rendezvous with one machine 0. Call its methods through `endpoint.submit`."""

    def __init__(self, options: LaunchOptions) -> None:
        self.endpoint = Endpoint(options.machines)
        self.monitors: dict[int, PeerMonitor] = {}  # on machine 0: of the attempt's other machines
        self._options = options
        self._machines = options.machines
        self._job: _JobRecord | None = None  # as of the last round that this launcher entered
        self._handler: Rendezvous | None = None
        self._unreachable = ""
        self._refusals = RefusalLog(options.machines.port)

    def join(self, history: AttemptHistory) -> Membership:
        """Enter rounds until one starts with this machine. Raises SystemExit if the job ends first."""
        if not self.endpoint.is_open:
            self.endpoint.open()
        while True:
            self._job = self._begin_round() if self.endpoint.is_host else self._wait_for_round()
            with suppress(_RoundOver):
                return self._join_round(self._job, history)

    def _belongs_to(self, job: _JobRecord) -> bool:
        """Return whether this launcher is part of `job`.

        With `--rdzv-id` or `--node-rank`, its command may differ from machine 0's, as in a path.
        """
        is_placed = self._machines.rdzv_id or self._machines.node_rank is not None
        has_command = job.command == _digest(self._options.command)
        return job.name == _digest(self._machines.rdzv_id) and bool(is_placed or has_command)

    def _begin_round(self) -> _JobRecord:
        name = _digest(self._machines.rdzv_id)
        command = _digest(self._options.command)
        job = self._job or _JobRecord(uuid.uuid4().hex, self._machines.nnodes, name, command)
        job.round += 1
        self.endpoint.set_json(_JOB_KEY, asdict(job))
        return job

    def _read_job(self) -> _JobRecord | None:
        self.endpoint.pause(0)
        try:
            found = self.endpoint.get_json(_JOB_KEY)
        except BadSignature:
            raise DistributedError(refuse_self(self.endpoint.store, self._machines.port)) from None
        return found and _JobRecord(**found)

    def _wait_for_round(self) -> _JobRecord:
        """Wait for a round that this launcher has not been in, and check that the job is this launcher's."""
        while (job := self._read_job()) is None or job == self._job or job.code is not None:
            if job and self._job and job.code is not None:  # at first sight, it would be the previous job
                say("fastai_dist: the job has ended without this machine.\n")
                raise SystemExit(job.code)
            self.endpoint.pause()
        if job.nnodes != self._machines.nnodes:
            raise DistributedError(
                f"This machine has --nnodes {self._machines.nnodes}, but machine 0 has {job.nnodes}. Make them equal."
            )
        if not self._belongs_to(job):
            raise DistributedError(
                f"This launcher is refused: the job at {self._machines.endpoint} has another script, other arguments "
                "or another --rdzv-id. Give each job its own port; if the commands of one job must differ, give all "
                "its machines the same --rdzv-id."
            )
        return job

    def _check_round(self) -> None:
        """Raise `_RoundOver` if machine 0 has moved on. On machine 0, print the launchers that were refused."""
        if self.endpoint.is_host:
            for line in self._refusals.new_lines(self.endpoint.store):
                say(f"fastai_dist: {line}\n")
        elif self._read_job() != self._job:
            raise _RoundOver

    def _join_round(self, job: _JobRecord, history: AttemptHistory) -> Membership:
        """Join one round, and wait until machine 0 has checked its members."""
        endpoint = self.endpoint
        store = host_store(self._machines.host, 0) if endpoint.is_host else None
        own = self._describe(history, store.port if store else 0)
        backend = _SignedBackend(endpoint.store, job.round_key, self._check_round)
        while not endpoint.is_host and backend.get_state() is None:  # so that no round is complete without machine 0
            endpoint.pause()
        last_call = _FIRST_LAST_CALL if job.round == 1 else _LAST_CALL
        name = json.dumps(astuple(own))
        self._handler = Rendezvous(backend, name, self._machines.least, self._machines.most, last_call)
        node = self._handler.next_rendezvous().rank
        members = self.members()
        check_key = f"{job.round_key}/check"
        if endpoint.is_host:
            all_alive = self._monitor_members(members)
            endpoint.set_json(check_key, {"alive": all_alive, "refused": _duplicates(members) if all_alive else []})
        while (check := endpoint.get_json(check_key)) is None:  # machine 0 is a member, and so always gives one
            endpoint.pause()
        if node in check["refused"]:
            raise DistributedError(f"Another machine has --node-rank {own.node_rank} already. Give each its own.")
        if check["refused"] or not check["alive"]:
            raise _RoundOver
        return Membership(members, node, job.id, store)

    def _describe(self, history: AttemptHistory, store_port: int) -> Member:
        node_rank = self._machines.node_rank
        address, port = self.endpoint.monitor_socket.getsockname()
        order = "0" if self.endpoint.is_host else f"1 {node_rank:08}" if node_rank else "2"
        return Member(
            order=order,
            name=socket.gethostname(),
            address=address,
            port=port,
            node_rank=node_rank,
            ranks=self._options.ranks,
            max_restarts=self._options.max_restarts,
            host_address=resolve(self._machines.host),
            store_port=store_port,
            **vars(history),
        )

    def _monitor_members(self, members: list[Member]) -> bool:
        """On machine 0: connect a monitor to each other member. Return False if one cannot be reached."""
        self.monitors = {}
        for node, member in list(enumerate(members))[1:]:
            try:
                self.monitors[node] = PeerMonitor(member.address, member.port)
            except OSError as error:
                if not isinstance(error, ConnectionRefusedError):  # then its launcher has simply exited
                    self._unreachable = f"{member.name}, which cannot be reached at {member.address} ({error})"
                return False
        self._unreachable = ""
        return True

    def members(self) -> list[Member]:
        """Return the machines that have joined the latest round so far."""
        return [Member(*json.loads(name)) for name in self._handler.names()] if self._handler else []

    def has_spares(self) -> bool:
        """Return whether a machine, perhaps this one, came too late for the latest round. Thread-safe."""
        return bool(self._handler and self._handler.has_spares())

    def missing(self) -> str:
        """Describe what this launcher is waiting for. Thread-safe."""
        members = self.members()
        if not self.endpoint.is_open or not members:
            return "machine 0" if resolves(self._machines.host) else "machine 0, whose name has no IPv4 address here"
        if self._unreachable:
            return self._unreachable
        if self.has_spares():
            return "a place in the job, which runs without it"
        if self._machines.node_rank is None:
            return f"{max(1, self._machines.least - len(members))} more machine(s)"
        absent = set(range(1, self._machines.most)) - {member.node_rank for member in members}
        return f"machine {', '.join(map(str, sorted(absent)))}"

    def exchange(self, outgoing: list[ResultMessage]) -> tuple[list[ResultMessage], bool]:
        """Publish `outgoing`. Return all messages of this attempt, and whether a new machine is waiting."""
        assert self._job and self._handler
        key = f"{self._job.round_key}/results"
        for message in outgoing:
            self.endpoint.append_json(key, message)
        waiting = False
        with suppress(BadSignature):  # the state no longer matters to the attempt that runs
            waiting = self.endpoint.is_host and self._handler.num_nodes_waiting() > 0
        return self.endpoint.get_json_list(key), waiting

    def end(self, code: int) -> None:
        """On machine 0: tell the launchers that wait for a place that the job is over."""
        assert self._job
        self._job.code = code
        self.endpoint.set_json(_JOB_KEY, asdict(self._job))
        if self.has_spares():
            self.endpoint.pause(1)


def _duplicates(members: list[Member]) -> list[int]:
    """Return the indices of the members whose `--node-rank` an earlier member has taken."""
    ranks = [member.node_rank for member in members]
    return [node for node, rank in enumerate(ranks) if rank is not None and rank in ranks[:node]]
