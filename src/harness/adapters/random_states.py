"""The states of the random generators that a dataset can reach."""

import random
import sys
from collections import deque
from collections.abc import Sequence
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

_MOST_OBJECTS, _MOST_ITEMS, _DEEPEST = 2000, 30, 6
_MOST_TWISTS = 5000


class GeneratorState(NamedTuple):
    course: bytes  # what seeding sets, and drawing leaves alone or, in a Mersenne Twister, twists
    place: object
    is_twister: bool = False


def global_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def generator_states(dataset: Any) -> dict[str, GeneratorState]:
    """By the name that the user's code would reach each by."""
    states = {
        "random": _twister(random.getstate()[1]),
        "numpy.random": _of_numpy(np.random.get_state(legacy=False)),
        "torch's generator": _of_torch(torch.default_generator),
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
    return states


def stream_id(state: GeneratorState, origin: GeneratorState | None) -> int:
    """Equal for generators that give the same numbers, however many since `origin`."""
    is_on_course = origin is not None and (
        origin.course == state.course
        or (origin.is_twister and _twists_into(origin.course, state.course))
    )
    return xxhash.xxh3_64_intdigest(repr(origin if is_on_course else state).encode())


def _twists_into(first: bytes, later: bytes) -> bool:
    twister = np.random.MT19937()
    key = np.frombuffer(first, np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": len(key)}}
    for _ in range(_MOST_TWISTS):
        twister.random_raw(len(key), output=False)
        if twister.state["state"]["key"].tobytes() == later:
            return True
    return False


def _state_of(value: Any) -> GeneratorState | None:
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
    return GeneratorState(np.array(numbers[:-1], np.uint32).tobytes(), numbers[-1], is_twister=True)


def _of_numpy(state: Any) -> GeneratorState:
    own = state["state"]
    if state["bit_generator"] == "MT19937":
        return _twister([*own["key"].tolist(), int(own["pos"])])
    return GeneratorState(repr(own.get("inc", own.get("key", own))).encode(), repr(state))


def _of_torch(generator: torch.Generator) -> GeneratorState:
    return GeneratorState(b"%d" % generator.initial_seed(), generator.get_state().numpy().tobytes())


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", own) for key, own in islice(value.items(), _MOST_ITEMS)]
    if isinstance(value, list | tuple):
        return [(f"[{number}]", own) for number, own in enumerate(value[:_MOST_ITEMS])]
    return [(f".{name}", own) for name, own in getattr(value, "__dict__", {}).items()]
