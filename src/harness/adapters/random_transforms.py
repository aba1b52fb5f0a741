"""Seeing whether a dataset gives the same sample each time that an index is read."""

import re
from collections import Counter
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from harness.adapters.batch_contents import quick_hashes
from harness.adapters.inspection import Inspector, MadeBatch
from harness.adapters.random_states import GeneratorState, generator_states, stream_id
from harness.adapters.reports import REPEATS
from harness.loading.batch_tree import leaves, path_name

_FIRST_BATCHES, _SAMPLES_OF_A_BATCH = 4, 8  # that each worker hashes
_MOST_READINGS = 4  # of one sample: a trainer may look at the first batches before its first pass
_LAST_BATCH = 2048  # at which a persistent worker stops waiting for the next pass
_MOST_FIELDS = 8
_SEARCH_NS = 10**6
_MOST_ITEMS, _MOST_OBJECTS, _DEEPEST = 30, 300, 8
_LIBRARIES = ("torchvision.", "albumentations.", "timm.", "kornia.", "monai.")
_RANDOM_NAME = re.compile(r"Rand|Jitter|Augment|AugMix|Noise")
_CONTAINER_NAME = re.compile(r"Compose|Sequential|Apply|Choice|Order|OneOf|SomeOf")


class RepeatInspector(Inspector):
    """Hashes the first samples of each pass, which a validation loader should repeat exactly."""

    kind = REPEATS

    def __init__(self) -> None:
        self._readings: Counter[int] = Counter()  # by index
        self._states: dict[str, GeneratorState] = {}
        self._is_done = False

    def is_due(self, number: int) -> bool:
        return number <= _LAST_BATCH and not self._is_done

    def inspect(self, made: MadeBatch) -> Any:
        indices, samples, readings = made.indices, made.samples, self._readings
        if indices is None or samples is None or len(indices) != len(samples):
            self._is_done = not readings
            return None
        chosen = readings.keys() & indices
        if made.number <= _FIRST_BATCHES:
            # The lowest are the likeliest to be chosen again if the order is shuffled.
            chosen.update(sorted(indices)[:_SAMPLES_OF_A_BATCH])
        hashed = []
        for index in sorted(chosen)[:_SAMPLES_OF_A_BATCH]:
            if readings[index] < _MOST_READINGS and (made.number == 1 or made.spare_ns() > 0):
                readings[index] += 1
                hashed.append([index, field_hashes(samples[indices.index(index)])])
        if not hashed:
            return None
        self._is_done = min(readings.values()) >= _MOST_READINGS
        return {
            "samples": hashed,
            "draws": made.number <= 2 and self._has_drawn(made.dataset),
            "setup": _setup_of(made.dataset) if self._is_pass_start(hashed) else None,
        }

    def _is_pass_start(self, hashed: list[Any]) -> bool:
        return bool(hashed[0][0] == next(iter(self._readings)))

    def _has_drawn(self, dataset: Any) -> bool:
        """Say whether a generator has gone on since the last call, without being seeded again."""
        before, self._states = self._states, generator_states(dataset, _SEARCH_NS)
        return any(
            before.get(name, state) != state and stream_id(state, before[name], is_quick=True) > 0
            for name, state in self._states.items()
        )


def _setup_of(dataset: Any) -> int:
    """Return a hash that changes when a script gives a dataset another setting or transform."""
    facts: list[object] = []
    pending = [dataset]
    while pending and len(facts) < _MOST_OBJECTS:
        for name, value in islice(getattr(pending.pop(0), "__dict__", {}).items(), _MOST_ITEMS):
            is_short = type(value) in (list, tuple) and len(value) <= _MOST_FIELDS
            for part in value if is_short else [value]:
                if isinstance(part, str | int | float):
                    facts.append(part)
                elif callable(part) or name in ("dataset", "datasets"):
                    facts.append(id(part))
                    pending.append(part)
    return xxhash.xxh3_64_intdigest(ascii(facts).encode())


def field_hashes(sample: Any) -> dict[str, list[int]]:
    """Return the size and a hash of each field that augmentation may change.

    Single floats and other objects are left out, since they may hold a time or an address.
    """

    def is_tokens(_: object, value: Any) -> bool:
        return type(value) is list and bool(value) and type(value[0]) in (int, float, str)

    hashes = {}
    for path, value in leaves(sample, is_tokens)[:_MOST_FIELDS]:
        is_content = isinstance(value, torch.Tensor | np.ndarray | Image.Image | list | str)
        is_lazy = isinstance(value, Image.Image) and bool(getattr(value, "tile", None))
        if is_content and not is_lazy and (pair := quick_hashes(value)):
            is_nested = getattr(value, "is_nested", False)
            shape = () if is_nested else getattr(value, "shape", getattr(value, "size", ()))
            hashes[path_name(path)] = [hash(tuple(shape)), pair[0]]
    return hashes


def random_transforms(dataset: Any) -> list[str]:
    """Return the names of the libraries' transforms in a dataset that change a sample by chance."""
    names, pending, seen = [], [(dataset, 0)], set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        value, depth = pending.pop(0)
        if id(value) in seen or isinstance(
            value, str | int | float | FunctionType | ModuleType | type
        ):
            continue
        seen.add(id(value))
        attributes, name = getattr(value, "__dict__", {}), type(value).__name__
        if type(value).__module__.startswith(_LIBRARIES) and callable(value):
            chance = attributes.get("p", attributes.get("prob", attributes.get("probability")))
            chance = chance if isinstance(chance, int | float) else None
            if chance == 0:
                continue
            if not _CONTAINER_NAME.search(name) and _is_random(name, chance):
                names.append(name)
                continue
        if isinstance(value, list | tuple):  # of transforms or datasets, and not of records
            parts = [each for each in value[:_MOST_ITEMS] if hasattr(each, "__dict__")]
        else:
            parts = list(
                islice((value if type(value) is dict else attributes).values(), _MOST_ITEMS)
            )
        if depth < _DEEPEST:
            pending += ((part, depth + 1) for part in parts)
    return list(dict.fromkeys(names))


def _is_random(name: str, chance: float | None) -> bool:
    if chance is not None and chance < 1:
        return True
    is_fixed = chance == 1 and re.search("Flip|Invert|Grayscale", name)
    return bool(_RANDOM_NAME.search(name)) and not is_fixed
