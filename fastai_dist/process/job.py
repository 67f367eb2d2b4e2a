"""`Job`: this process's membership of a job of several ranks, and the collectives of Python objects between them."""

import os
import pickle
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .. import settings
from ..backends.base import Backend, DeviceRequest
from ..common import pickling
from ..compat.pytorch import c10d_internals
from ..errors import DistributedError, OutOfStepError, PeerError
from ..network.addresses import interface_of, is_loopback
from ..network.signed_store import SignedStore, forged
from ..network.signing import Signer
from ..watchdog import runs
from ..watchdog.monitor import Monitor
from ..watchdog.stacks import ProcessHandle
from ..watchdog.stalls import ended_early
from ..watchdog.status import ON_DEVICE, STORE, DeviceWork, Wait, Waiting
from . import rng
from .groups import DefaultGroup
from .messages import StoreMessage, any_left_with_error, check_in_step
from .rank_info import RankInfo
from .rendezvous import rendezvous
from .shared_memory import SharedMemory
from .timing import timed_wait

NETWORK_ADVICE = (
    "Name the network interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME. On GPUs, NCCL_DEBUG=INFO says more, "
    "and NCCL_P2P_DISABLE=1 avoids a faulty link between cards."
)
# NCCL tries peer-to-peer even with a GPU that a cgroup hides: https://github.com/NVIDIA/nccl/issues/1948
_BINDING_ADVICE = (
    "The ranks of this machine see different cards, and NCCL may be unable to reach those that are hidden from it. "
    "Under SLURM, use --gpus-per-node in place of --gpus-per-task, or give srun --gres-flags=allow-task-sharing."
)
_UNANIMITY_CHECK = "the other ranks to cancel too"
# For collectives that the watchdog times: torch's own limit would count the hours for which a job was suspended.
_NO_TIMEOUT = timedelta(days=20)  # in milliseconds, this still fits an int32


class Job:
    """This rank's handle on a job: collectives of Python objects, the process groups, and the watchdog.

    The collectives here go through the store, and each call has a name, `what`. So ranks that make different calls get
    an error and not a hang. For tensors, and within a step, see `Collectives`.

    The constructor waits for all ranks. Call `start` next. `on_failure` is passed to the `Monitor`.
    """

    def __init__(self, info: RankInfo, backend: Backend, on_failure: Callable[[str], None] | None = None) -> None:
        self.info = info
        self.backend = backend
        self.rank = info.rank
        self.world_size = info.world_size
        self.pid = os.getpid()
        self.timeout = settings.timeout()
        self._script_timeout: timedelta | None = None
        self.is_announced = False  # a fit has logged the ranks and devices that it trains on
        self.sequence_number = 0  # how many collectives this rank has begun through the store
        script_store = c10d_internals.default_store() if dist.is_initialized() else None
        joined = rendezvous(info, self.timeout, script_store)
        self.store = joined.store
        self.signer = Signer()  # until the job has an id
        self.signed_store = SignedStore(self.store, self.signer)
        self._address = joined.address
        self.hosts_store = self.rank == 0 and not info.launcher_hosts_store
        self.monitor = Monitor(self.rank, joined.connections, self.timeout, on_failure)
        self.group = DefaultGroup(self.store, self.rank, self.world_size, backend, self._group_setup, self._use_timeout)
        self.memory: SharedMemory | None = None
        self._host_group: dist.ProcessGroupGloo | None = None
        self._host_groups_made = 0
        self._device_calls: Counter[str] = Counter()
        self.monitor.sampler.count_calls = self._count_calls
        # Ray Train makes the process group before the import. After a good run it destroys that, and kills the ranks.
        self.monitor.is_group_destroyed = lambda: script_store is not None and not dist.is_initialized()

    def start(self) -> None:
        """Find each rank's machine, claim a device, copy rank 0's random state, and make the process group."""
        machine = (socket.gethostname(), self.info.node)
        visible = self.backend.visible()
        own = machine, visible, self.backend.chosen_by_script(), ProcessHandle.own(), uuid.uuid4().hex
        machines, visible_by_rank, choices, handles, nonces = zip(*self.all_gather_object("the start of the job", own))
        self._sign_for_job("".join(nonces))
        self.nodes = [list(dict.fromkeys(machines)).index(m) for m in machines]  # each rank's node rank
        here = [rank for rank in range(self.world_size) if machines[rank] == machine]
        self.local_rank = here.index(self.rank)
        self.node_rank = self.nodes[self.rank]
        self.monitor.local_processes = {r: handles[r] for r in range(self.world_size) if machines[r][0] == machine[0]}
        sharers = [rank for rank in here if visible_by_rank[rank] == visible]
        over_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        chosen = tuple(choices[rank] for rank in sharers)
        self.backend.claim(DeviceRequest(sharers.index(self.rank), len(sharers), self.world_size, over_gloo, chosen))
        rng.set_state(self.broadcast_object("the start of the job", rng.get_state(self.backend)), self.backend)
        if len(here) == self.world_size:
            self.memory = SharedMemory.connect(
                self.rank, self.world_size, partial(self.all_gather_object, "shared memory")
            )
        self._make_group(has_hidden_gpus=len(sharers) < len(here))

    def _make_group(self, has_hidden_gpus: bool) -> None:
        """Make the process group and test it. `has_hidden_gpus`: another rank of this machine sees other GPUs."""
        advice = f"{_BINDING_ADVICE} {NETWORK_ADVICE}" if has_hidden_gpus else NETWORK_ADVICE
        try:
            with Waiting(self.monitor.status, Wait("the process group", advice=advice)):
                self.group.ensure()
                self.backend.check(self.world_size)
        except dist.DistBackendError as error:
            raise DistributedError(f"The process group could not be started: {error}\n{advice}") from None

    def _sign_for_job(self, job_id: str) -> None:
        """Sign all later messages for this job alone. Each rank chose a part of the id, so none can be replayed."""
        self.signer = Signer(job_id)
        self.signed_store = SignedStore(self.store, self.signer)
        c10d_internals.wrap_object_pickles(  # sharded checkpoints use torch's object collectives
            partial(self.signer.sign, context="torch"), partial(self.signer.verified, context="torch")
        )

    def _count_calls(self) -> dict[str, int]:
        """Return how many collectives this rank has begun on each channel. The watchdog's thread calls this."""
        group = self._host_group
        return {
            STORE: self.sequence_number,
            "shared memory": self.memory.rounds if self.memory else 0,
            "host group": c10d_internals.collectives_begun(group) if group else 0,
            **self._device_calls,
            **c10d_internals.collectives_begun_by_group(),
        }

    def _group_timeout(self) -> timedelta:
        """Return the default group's timeout. It applies only outside a run: inside one, the watchdog keeps time."""
        seconds = self._script_timeout.total_seconds() if self._script_timeout else self.timeout + 120
        return _NO_TIMEOUT if self.in_run else timedelta(seconds=min(seconds, _NO_TIMEOUT.total_seconds()))

    def _use_timeout(self, timeout: timedelta) -> None:
        """Apply the script's timeout to its own collectives. A longer one also replaces the watchdog's default."""
        self._script_timeout = timeout
        self.group.set_timeout(self._group_timeout())
        if not os.environ.get(settings.TIMEOUT):
            self.timeout = max(self.timeout, timeout.total_seconds())
            self.monitor.timeout = self.timeout

    @contextmanager
    def _group_setup(self) -> Iterator[timedelta]:
        """Have new groups use the network interface that leads to rank 0. Yields the timeout to give them."""
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(self._address)
        names = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
        if interface and is_loopback(self._address) and "NCCL_SOCKET_IFNAME" not in os.environ:
            names["NCCL_SOCKET_IFNAME"] = interface
        # Otherwise NCCL's thread aborts the process on a CUDA error, before the rank can give that as the reason.
        names["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = os.environ.get("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
        with settings.patched_environ(**names), c10d_internals.silent_gloo():
            yield self._group_timeout()

    def set_activity(self, text: str) -> None:
        """Tell the watchdog what this rank is doing, such as "training, batch 3 of epoch 0"."""
        self.monitor.status.activity = text

    @contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Mark a block as a run: a fit or an evaluation that all ranks take part in. Runs may nest.

        If an exception leaves the block on some ranks only, the watchdog ends the job with it.
        """
        try:
            with runs.running(self.monitor, what, number=self.sequence_number + 1):
                self.group.set_timeout(self._group_timeout())
                yield
        finally:
            self.group.set_timeout(self._group_timeout())

    @property
    def run_number(self) -> int:
        """The id of the innermost open run, which is the `sequence_number` of its first collective; else 0."""
        return max(self.monitor.status.open_runs, default=0)

    @property
    def in_run(self) -> bool:
        """Whether this rank is inside `running`."""
        return bool(self.monitor.status.open_runs)

    def waiting(
        self, what: str, no_timeout: bool = False, computing: bool = False, mismatch: str = ""
    ) -> AbstractContextManager[None]:
        """Return a context in which the watchdog and the profiler see this rank wait for the others.

        Args:
            what: The name of the wait, for reports.
            no_timeout: Whether the wait may take any time.
            computing: Whether the block mixes computation with collectives, as a backward pass does.
            mismatch: For a small blocking collective, which completes as soon as all ranks are in it: the error that
                ends the job if all ranks stay blocked for some seconds, in different collectives.
        """
        return timed_wait(what, Waiting(self.monitor.status, Wait(what, no_timeout, computing, mismatch)))

    def watch_device(self, what: str) -> None:
        """Count this rank as waiting for `what` until the device has done the work queued so far. Does not block.

        Call it after queueing a collective (for `async_op=True`, after `work.wait()`). NCCL returns at once, and the
        host blocks later, in some unrelated operation.
        """
        is_done = self.backend.record_event()
        if is_done is not None:
            self.monitor.status.wait_count += 1
            self._device_calls[ON_DEVICE + what] += 1
            self.monitor.device_work = DeviceWork(what, is_done)

    def poll(self, done: Callable[[], object]) -> None:
        """Wait until `done()` is true. It polls, since a blocking call on the store could not be interrupted."""
        self.monitor.poll(done)

    def all_gather_object(self, what: str, value: Any = None, no_timeout: bool = False) -> list[Any]:
        """Return every rank's picklable `value`, in a list by rank. Every rank must call this.

        If the ranks give different names in `what`, all raise OutOfStepError. With `no_timeout`, the watchdog lets this
        rank wait for any time.
        """
        while True:
            try:
                return self._all_gather_once(what, value, no_timeout)
            except OutOfStepError as error:
                if all(call != _UNANIMITY_CHECK for call, _ in error.calls):
                    raise

    def is_unanimous(self, value: Any) -> bool:
        """Return whether every rank calls this, with the same `value`.

        If a rank is in `all_gather_object` instead, return False. That rank then retries its call.
        """
        try:
            return all(other == value for other in self._all_gather_once(_UNANIMITY_CHECK, value, False))
        except OutOfStepError:
            return False

    def _all_gather_once(self, what: str, value: Any, no_timeout: bool) -> list[Any]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.sequence_number += 1
        keys = [f"{self.sequence_number}/{rank}" for rank in range(self.world_size)]
        status = self.monitor.status

        def arrived() -> bool:
            ended = list(self.monitor.ended)  # read first: a rank sets its key before it ends
            if self.store.check(keys):
                return True
            for rank in ended:
                if not self.store.check([keys[rank]]):
                    raise PeerError(ended_early(rank, self.rank, what))
            return False

        with self.waiting(what, no_timeout):
            self.signed_store.set(keys[self.rank], StoreMessage.of(what, data, status))
            self.poll(arrived)
            messages: list[StoreMessage] = self.signed_store.get(*keys)
            # All ranks have read this rank's previous message, or they would not have sent theirs.
            self.store.delete_key(f"{self.sequence_number - 1}/{self.rank}")
        if any_left_with_error(messages):  # an OutOfStepError could be caught, as that rank's error was
            runs.wait_for_abort(self.monitor, what)
        check_in_step(messages)
        status.failed_run = 0  # the ranks are in step again
        status.error = ""
        with self.waiting(what):
            bodies = [
                message.data or self._broadcast_bytes(data, message, rank) for rank, message in enumerate(messages)
            ]
        return [value if rank == self.rank else pickle.loads(body) for rank, body in enumerate(bodies)]

    def host_group(self) -> Any:  # a ProcessGroupGloo, whose collectives torch's stubs leave out
        """Return our own gloo group, for host tensors. The first call makes it, and every rank must make that call.

        torch does not register it, so it needs no default group, and outlives the script's.
        """
        if self._host_group is None:
            self._host_groups_made += 1
            with self._group_setup():
                store = dist.PrefixStore(f"host group {self._host_groups_made}", self.store)
                self._host_group = dist.ProcessGroupGloo(store, self.rank, self.world_size, _NO_TIMEOUT)
        return self._host_group

    def _broadcast_bytes(self, data: bytes, message: StoreMessage, sender: int) -> bytearray:
        """Broadcast a value that is too large for the store over gloo, and check it against its signed digest."""
        buffer = bytearray(data) if sender == self.rank else bytearray(message.size)
        self.host_group().broadcast(torch.frombuffer(buffer, dtype=torch.uint8), sender).wait()
        if sender != self.rank and not message.matches(buffer):
            raise forged("between the job's ranks")
        return buffer

    def broadcast_object(self, what: str, value: Any) -> Any:
        """Return rank 0's `value` on every rank. Every rank must call this, and each waits for all."""
        return self.all_gather_object(what, value if self.rank == 0 else None)[0]

    def all_gather_user_object(self, what: str, obj: Any) -> list[Any]:
        """Like `all_gather_object`, for the user's objects: they may hold lambdas, or tensors on a GPU."""
        try:
            data: bytes | str = pickling.dumps(obj)
        except Exception as error:
            data = f"{type(error).__name__}: {error}"
        received = self.all_gather_object(what, data)
        for rank, body in enumerate(received):
            if isinstance(body, str):
                raise TypeError(f"{what}: the object of rank {rank} cannot be pickled ({body}). Send plain data.")
        return [obj if r == self.rank else pickling.loads(body, self.backend.device) for r, body in enumerate(received)]

    def ensure_group(self, what: str) -> None:
        """Make the default process group again if the script has destroyed it. Every rank must call this."""
        if not dist.is_initialized():
            with self.waiting(what):
                self.group.ensure()

    def close_groups(self) -> None:
        """Destroy the process groups. They are made again when they are needed."""
        self._host_group = None
        self.group.destroy()

    def close(self) -> None:
        """Free all that the job holds, in a process that lives on. A traceback may keep this object for long."""
        self.monitor.close()
        self.monitor.sampler.count_calls = dict
        if self.memory:
            self.memory.close()
            self.memory = None
        self.close_groups()
        del self.store, self.signed_store, self.group
