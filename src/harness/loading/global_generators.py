"""Seeding and restoring Python's, NumPy's and torch's global generators, for a user's code."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash


def global_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def seed_global_generators(*reasons: object) -> None:
    """Seed all three from the text of these values."""
    seed = xxhash.xxh32_intdigest(" ".join(map(str, reasons)).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded_globally(*reasons: object) -> Iterator[None]:
    """Seed the generators for a block, and then give them their states back."""
    states = global_states()
    seed_global_generators(*reasons)
    try:
        yield
    finally:
        restore_global_states(states)
