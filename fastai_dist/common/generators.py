"""One interface to the random generators that users make: Python's, NumPy's two kinds, and torch's."""

import pickle
import random
from typing import TypeAlias

import numpy as np
import torch

Generator: TypeAlias = random.Random | np.random.RandomState | np.random.Generator | torch.Generator


def generator_state(generator: Generator) -> bytes:
    """Return the generator's state, in a form that can be compared."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())


def set_generator_state(generator: Generator, state: bytes) -> None:
    """Restore what `generator_state` gave."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.setstate(pickle.loads(state))


def seed_generator(generator: Generator, seed: int) -> None:
    """Seed the generator in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)
