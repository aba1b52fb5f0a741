"""The states of the random generators that a dataset can reach."""

import math
import random
import sys
import time
from array import array
from collections import deque
from collections.abc import Sequence
from functools import cache
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Subset

from harness.loading.global_generators import seed_global_generators

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 2000, 30, 6
_FEWEST_OBJECTS = 200  # that are searched on any budget
_MOST_TWISTS, _TWISTS_AT_ONCE = 5000, 32  # a twist gives 624 numbers
_ATOMS = frozenset((int, float, bool, str, bytes, type(None), FunctionType, ModuleType, type))


class GeneratorState(NamedTuple):
    """A random generator's state, split into which sequence it is on and how far along."""

    sequence: bytes  # set by seeding; drawing changes it only in a Mersenne Twister
    position: object
    is_twister: bool = False


class SeededSamples:
    """A map-style dataset whose random draws depend on the index alone, and not on the worker."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed

    def __getitem__(self, index: Any) -> Any:
        seed_global_generators(self._seed, index)
        return self._dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        read_together = getattr(self._dataset, "__getitems__", None)
        # A Subset only passes the indices on, so it need not be given them together.
        if read_together is None or isinstance(self._dataset, Subset):
            return [self[index] for index in indices]
        seed_global_generators(self._seed, indices[0])
        return read_together(indices)


def generator_states(dataset: Any, budget_ns: float = math.inf) -> dict[str, GeneratorState]:
    """Return the global generators' states and the dataset's, by their names in user code.

    The search goes outwards from the dataset, and ends after `budget_ns` of CPU time.
    """
    states = {
        "random": _twister(random.getstate()[1]),
        "numpy.random": _of_numpy(np.random.get_state(legacy=False)),
        "torch's generator": _of_torch(torch.default_generator),
    }
    module = getattr(sys.modules.get(type(dataset).__module__), "__dict__", {})
    pending = deque([("dataset", dataset, 0), *((n, item, _DEEPEST) for n, item in module.items())])
    deadline = time.thread_time_ns() + budget_ns
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        name, value, depth = pending.popleft()
        if type(value) in _ATOMS or id(value) in seen or isinstance(value, ModuleType | type):
            continue
        if len(seen) > _FEWEST_OBJECTS and time.thread_time_ns() > deadline:
            break
        seen.add(id(value))
        if (state := _state_of(value)) is not None:
            states[name] = state
        elif depth < _DEEPEST:
            pending += ((name + step, item, depth + 1) for step, item in _parts(value))
    return states


def stream_id(state: GeneratorState, origin: GeneratorState | None, is_quick: bool = False) -> int:
    """Return a number that is equal for generators on one sequence, however far from `origin`.

    It is negative if the generator was seeded again since `origin`, as for each sample, or is too
    far from it to tell. With `is_quick`, that is 20,000 draws in place of three million.
    """
    twists = _TWISTS_AT_ONCE if is_quick else _MOST_TWISTS
    is_same_sequence = origin is not None and (
        origin.sequence == state.sequence
        or (origin.is_twister and _twists_into(origin.sequence, state.sequence, twists))
    )
    sequence, position, _ = origin if origin and is_same_sequence else state
    where = position if isinstance(position, bytes) else repr(position).encode()
    digest = xxhash.xxh3_64_intdigest(sequence + where)
    return digest if is_same_sequence else -digest


def _twists_into(first: bytes, later: bytes, most_twists: int) -> bool:
    """Say whether drawing from a Mersenne Twister takes its key from `first` to `later`."""
    words = len(first) // 4
    wanted = _twister_at(later, 0).random_raw(2)  # the first numbers that the later key gives
    twister = _twister_at(first, words)
    for _ in range(0, most_twists, _TWISTS_AT_ONCE):
        drawn = twister.random_raw((_TWISTS_AT_ONCE, words))
        if wanted.tolist() in drawn[:, :2].tolist():
            return True
    return False


def _twister_at(key: bytes, position: int) -> Any:
    twister = _spare_twister()
    numbers = np.frombuffer(key, np.uint32).tolist()
    twister.state = {"bit_generator": "MT19937", "state": {"key": numbers, "pos": position}}
    return twister


@cache
def _spare_twister() -> Any:
    return np.random.MT19937(0)  # seeding one takes longer than the rest of a check


def _state_of(value: Any) -> GeneratorState | None:
    if isinstance(value, MethodType | BuiltinMethodType):  # as in `noise = generator.normal`
        value = value.__self__
    if isinstance(value, np.random.Generator):
        return _of_numpy(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _of_numpy(value.get_state(legacy=False))
    if isinstance(value, torch.Generator):
        return _of_torch(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _twister(value.getstate()[1])
    return None


def _twister(numbers: Sequence[int]) -> GeneratorState:
    return GeneratorState(array("I", numbers[:-1]).tobytes(), numbers[-1], is_twister=True)


def _of_numpy(state: Any) -> GeneratorState:
    inner = state["state"]
    if state["bit_generator"] == "MT19937":
        return GeneratorState(inner["key"].tobytes(), int(inner["pos"]), is_twister=True)
    return GeneratorState(repr(inner.get("inc", inner.get("key", inner))).encode(), repr(state))


def _of_torch(generator: torch.Generator) -> GeneratorState:
    return GeneratorState(b"%d" % generator.initial_seed(), generator.get_state().numpy().tobytes())


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS)]
    if isinstance(value, list | tuple):
        return [(f"[{number}]", item) for number, item in enumerate(value[:_MOST_ITEMS])]
    attributes = islice(getattr(value, "__dict__", {}).items(), _MOST_OBJECTS)
    return [(f".{name}", item) for name, item in attributes]
