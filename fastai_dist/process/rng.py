"""The random generators of Python, NumPy, torch and the device, taken as one state."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..backends.base import Backend

State = dict[str, Any]  # plain values only: they can be compared, and stored without pickled code


def get_state(backend: Backend) -> State:
    """The state of all the generators."""
    numpy: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tobytes(), *numpy[2:]),
        "torch": torch.get_rng_state().numpy().tobytes(),
        backend.device.type + " device": backend.rng_state(),
    }


def set_state(state: State, backend: Backend) -> None:
    """Restore what `get_state` gave. The device's generator is left alone if the state is of another device."""
    random.setstate(state["python"])
    kind, key, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((kind, np.frombuffer(key, dtype=np.uint32), position, has_gauss, gauss))
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if (device := state.get(backend.device.type + " device")) is not None:
        backend.set_rng_state(device)


def follow(own: State, leader_before: State, leader_after: State) -> State:
    """Generators that agreed with the leader's move on with them; those that the user set apart stay apart."""
    return {name: leader_after[name] if state == leader_before.get(name) else state for name, state in own.items()}


def seed_host(*parts: int | str) -> int:
    """Seed the host's generators from `parts`, and return the seed."""
    seed = int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    return seed


class PassRng:
    """The randomness of one pass over a loader.

    What orders the data draws from a shared state, which moves on as one process's would. What is random per item
    is seeded anew for each step, from that state and the rank. So it differs between ranks, and a resumed run
    needs only the shared state to repeat it. A loader with a generator of its own, or with none, leaves the shared
    state the same in each epoch. Then `salt` tells the epochs apart.
    """

    def __init__(self, backend: Backend, rank: int, shared: State, salt: str = "") -> None:
        self._backend = backend
        self._rank = rank
        self._own = get_state(backend)
        self._first = shared
        self._shared = shared
        self._salt = salt
        self.seed = hashlib.blake2b(repr(shared["python"]).encode() + shared["torch"] + shared["numpy"][1]).hexdigest()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Draw from the state that all ranks share."""
        set_state(self._shared, self._backend)
        try:
            yield
        finally:
            self._shared = get_state(self._backend)

    def private(self, purpose: str, position: int, device: bool = False) -> None:
        """Seed the host's generators, and with `device` the device's, for this rank and this place in the epoch."""
        if self._salt and self._shared == self._first:
            self.seed += self._salt
        self._salt = ""
        seed = seed_host(self.seed, self._rank, purpose, position)
        if device:
            self._backend.seed(seed)

    def close(self) -> None:
        """Leave the generators where one process's would be after the pass."""
        set_state(follow(self._own, self._first, self._shared), self._backend)


class UntouchedRng(PassRng):
    """In a world of one the generators are left alone, so that even dropout is that of plain fastai."""

    @contextmanager
    def shared(self) -> Iterator[None]:
        yield

    def private(self, purpose: str, position: int, device: bool = False) -> None:
        pass

    def close(self) -> None:
        pass
