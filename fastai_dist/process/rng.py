"""The random generators of Python, NumPy, torch and the device, taken as one state."""

import hashlib
import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..backends.base import Backend
from ..backends.cpu import CpuBackend
from ..common.generators import Generator, generator_state, seed_generator, set_generator_state

State = dict[str, Any]  # plain values only: they can be compared, and stored without pickled code
_HOST = CpuBackend()


def get_state(backend: Backend = _HOST) -> State:
    """Return the state of all the generators. Without a `backend`, only the host's, which initialises no device."""
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tobytes(), *numpy[2:]),
        "torch": torch.get_rng_state().numpy().tobytes(),
        backend.device.type + " device": backend.rng_state(),
    }


def set_state(state: State, backend: Backend = _HOST) -> None:
    """Restore what `get_state` gave. The device's generator is left alone if the state is of another device."""
    random.setstate(state["python"])
    kind, key, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((kind, np.frombuffer(key, dtype=np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if (device := state.get(backend.device.type + " device")) is not None:
        backend.set_rng_state(device)


def follow(own: State, leader_before: State, leader_after: State) -> State:
    """Advance `own` with another process: where it equals `leader_before`, take `leader_after`.

    So generators that agreed with the leader's still do, and those that the user seeded apart stay apart.
    """
    return {name: leader_after[name] if state == leader_before.get(name) else state for name, state in own.items()}


def digest(backend: Backend) -> int:
    """Return a checksum of the state of all the generators."""
    state = get_state(backend)
    numbers = hash((state.pop("python")[1], state["numpy"][2]))
    device = state[backend.device.type + " device"]
    return zlib.crc32(state["torch"] + state["numpy"][1] + repr((numbers, device)).encode())


def seed_of(*parts: int | str) -> int:
    """Return a seed that depends on all of `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed_host(*parts: int | str) -> int:
    """Seed the host's generators from `parts`, and return the seed."""
    seed = seed_of(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    return seed


def seed_each(generators: Sequence[Generator], seed: int) -> None:
    """Give each of the user's generators a seed of its own, derived from `seed`."""
    for index, generator in enumerate(generators):
        seed_generator(generator, seed_of(seed, index))


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed as torch does whenever a loader is iterated. After it, later shuffles are one process's."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


@contextmanager
def forked(backend: Backend) -> Iterator[None]:
    """Restore all the generators after this block, as `torch.random.fork_rng` does for torch's."""
    before = get_state(backend)
    try:
        yield
    finally:
        set_state(before, backend)


@contextmanager
def rank_draws(backend: Backend, rank: int) -> Iterator[None]:
    """Have torch draw numbers of this rank's own in this block. They are seeded by one draw from the shared state."""
    seed = seed_of(draw_seed(), rank)
    host = torch.get_rng_state()
    device = backend.rng_state()
    torch.default_generator.manual_seed(seed)
    backend.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(host)
        if device is not None:
            backend.set_rng_state(device)


class EpochRng:
    """The random numbers of one epoch of a loader. There are three streams.

    1. The process's own generators are equal on all ranks, and advance as one process's would. The model and the
       callbacks draw from them.
    2. The loader orders its data from a copy of those (`shared`), since it runs ahead of the steps.
    3. What is random for each item (`private`) is seeded from the rank and the position. So it differs between
       ranks, and a resumed run repeats it.

    A loader that draws nothing from the second stream may begin each epoch from the same state. Then `salt` is added
    to the seed of the third, so that the epochs differ.
    """

    def __init__(self, backend: Backend, rank: int, shared: State, salt: str = "") -> None:
        self._backend = backend
        self._rank = rank
        self._own = get_state(backend)
        self._first = shared
        self._loader = shared
        self._before_steps = self._own
        self._salt = salt
        self.seed = hashlib.blake2b(repr(shared["python"]).encode() + shared["torch"] + shared["numpy"][1]).hexdigest()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Draw from the loader's stream, which is the same on all ranks."""
        with forked(self._backend):
            set_state(self._loader, self._backend)
            try:
                yield
            finally:
                self._loader = get_state(self._backend)

    def begin_steps(self) -> None:
        """Advance the process's generators past what the loader has drawn to order the epoch."""
        self._before_steps = follow(self._own, self._first, self._loader)
        set_state(self._before_steps, self._backend)

    @contextmanager
    def private(
        self, purpose: str, position: int, generators: Sequence[Generator] = (), shares_python: bool = False
    ) -> Iterator[None]:
        """Draw numbers for this rank and this place in the epoch, also from these `generators` of the user's.

        With `shares_python`, those of Python's `random` are the same on all ranks.
        """
        if self._salt and self._loader == self._first:
            self.seed += self._salt
        self._salt = ""
        before = [generator_state(generator) for generator in generators]
        with forked(self._backend):
            seed = seed_host(self.seed, self._rank, purpose, position)
            self._backend.seed(seed)
            if shares_python:
                random.seed(seed_of(self.seed, purpose, position))
            seed_each(generators, seed)
            try:
                yield
            finally:
                for generator, state in zip(generators, before):
                    set_generator_state(generator, state)

    def digest(self, generators: Sequence[Generator] = ()) -> int:
        """Return a checksum of the process's generators and of `generators`, to tell whether any has drawn."""
        return hash((digest(self._backend), *map(generator_state, generators)))

    def close(self) -> None:
        """End the epoch. A generator that the steps have not drawn from takes the loader's final state."""
        after_loader = follow(self._own, self._first, self._loader)
        set_state(follow(get_state(self._backend), self._before_steps, after_loader), self._backend)


class UntouchedRng(EpochRng):
    """For a single process: leaves the generators alone, so that even augmentation is that of plain fastai."""

    @contextmanager
    def shared(self) -> Iterator[None]:
        yield

    def begin_steps(self) -> None:
        pass

    @contextmanager
    def private(
        self, purpose: str, position: int, generators: Sequence[Generator] = (), shares_python: bool = False
    ) -> Iterator[None]:
        yield

    def close(self) -> None:
        pass
