"""The states of the random generators that a dataset can reach."""

import pickle
import random
import sys
from collections import deque
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 2000, 30, 6


def global_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def generator_states(dataset: Any) -> dict[str, int]:
    """A hash of each, by the name that the user's code would reach it by."""
    states = {
        "random": random.getstate(),
        "numpy.random": np.random.get_state(),
        "torch's generator": _state_of(torch.default_generator),
    }
    module = getattr(sys.modules.get(type(dataset).__module__), "__dict__", {})
    pending = deque([("dataset", dataset, 0), *((n, own, _DEEPEST) for n, own in module.items())])
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        name, value, depth = pending.popleft()
        if id(value) in seen or isinstance(value, ModuleType | type):
            continue
        seen.add(id(value))
        if (state := _state_of(value)) is not None:
            states[name] = state
        elif depth < _DEEPEST:
            pending += ((name + step, own, depth + 1) for step, own in _parts(value))
    return {name: xxhash.xxh3_64_intdigest(pickle.dumps(own)) for name, own in states.items()}


def _state_of(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    return None


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", own) for key, own in islice(value.items(), _MOST_ITEMS)]
    if isinstance(value, list | tuple):
        return [(f"[{number}]", own) for number, own in enumerate(value[:_MOST_ITEMS])]
    return [(f".{name}", own) for name, own in getattr(value, "__dict__", {}).items()]
