"""Watching a user's dataset from inside its workers.

The probe stands in for the collate function, and the dataset stays the object that the user's
`worker_init_fn` expects.
"""

import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info
from torch.utils.data._utils import fetch

from harness.adapters.fingerprints import fingerprint, tag
from harness.adapters.random_states import State, generator_states, sequence_of
from harness.loading.plan import Ids
from harness.system import usage
from harness.system.trace import trace_reading

_MEMORY_EVERY_S = 1


@dataclass(slots=True)
class Marks:
    """What was seen of one batch."""

    worker: int = 0
    samples: int | None = None  # None if the dataset gives whole batches
    indices: list[int] | None = None  # the sampler's
    contents: Ids | None = None
    tags: Ids | None = None
    drawn_from: dict[str, int] = field(
        default_factory=dict
    )  # generators in use, and their sequences
    copied_bytes: int = 0  # of its parent's memory, so far
    usage: dict[str, int] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times faster than the default, which counts where batches are small."""
        return Marks, _ALL_FIELDS(self)


_ALL_FIELDS = attrgetter(*(own.name for own in fields(Marks)))


class Marked(NamedTuple):
    batch: Any
    marks: Marks


class Probe:
    """`deep` is for the audit: it takes far too long for a timed window."""

    def __init__(self, collate: Callable[[Any], Any], deep: bool, hashes: bool) -> None:
        self._collate, self._deep, self._hashes = collate, deep, deep and hashes
        self._marks, self._batched, self._fetches = Marks(), True, 0
        self._origins: dict[str, State] = {}
        self._memory: tuple[int, int] | None = None
        self._copied_bytes, self._looked = 0, 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch_fetchers()  # this is a spawned worker

    def __call__(self, samples: Any) -> Any:
        listed = self._batched and isinstance(samples, list)
        own, indices = samples if listed else [samples], self._marks.indices
        if listed and any(sample is None for sample in own):  # for the collate function to drop
            if indices is not None and len(indices) == len(own):
                self._marks.indices = [
                    i for i, s in zip(indices, own, strict=True) if s is not None
                ]
            own = [sample for sample in own if sample is not None]
        self._marks.samples = len(own) if listed else None
        if self._hashes and (listed or (indices is not None and len(indices) == 1)):
            self._marks.contents = np.fromiter(map(fingerprint, own), np.int64)
            if indices is not None:
                self._marks.tags = np.fromiter(map(tag, own), np.int64)
        with usage.whole_stage("collate"):
            return self._collate(samples)

    def around(self, dataset: Any, index: Any, batched: bool, read: Callable[[], Any]) -> Marked:
        """`read` makes one batch, through this probe. `index` is None for a stream."""
        worker = get_worker_info()
        marks = self._marks = Marks(worker.id if worker else 0, indices=_integers(index))
        self._batched, self._fetches = batched, self._fetches + 1
        if self._fetches == 1:
            trace_reading("")  # so that it can be asked for its stacks
        if not self._deep or not multiprocessing.parent_process():
            return Marked(read(), marks)
        self._look_at_memory()
        # A stream's first batch may shuffle it, which all workers must do alike.
        watched = 1 + (index is None)
        before = generator_states(dataset) if self._fetches <= watched else {}
        self._origins = before if self._fetches == 1 else self._origins
        batch = read()
        if self._fetches == watched:
            marks.drawn_from = {
                name: sequence_of(state, self._origins.get(name))
                for name, state in generator_states(dataset).items()
                if before.get(name, state) != state
            }
        self._look_at_memory()
        marks.copied_bytes = self._copied_bytes
        return Marked(batch, marks)

    def _look_at_memory(self) -> None:
        """Pages that it shared with its parent and now has to itself, unlike those it allocated."""
        is_power_of_two = not self._fetches & (self._fetches - 1)
        if is_power_of_two or time.monotonic() > self._looked + _MEMORY_EVERY_S:
            self._looked = time.monotonic()
            shared, private = _dirty_bytes()
            self._memory = first = self._memory or (shared, private)
            self._copied_bytes = max(self._copied_bytes, min(first[0] - shared, private - first[1]))


def _dirty_bytes() -> tuple[int, int]:
    with suppress(OSError, KeyError):
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split()[0]: 1024 * int(line.split()[1]) for line in lines}
        return sizes["Shared_Dirty:"], sizes["Private_Dirty:"]
    return 0, 0


def _integers(index: Any) -> list[int] | None:
    """None for a stream, and for a sampler that gives other keys."""
    if type(index) is list and (not index or type(index[0]) is int):
        return index
    with suppress(ValueError, TypeError):
        indices = np.asarray(index)
        if indices.dtype.kind in "iu" and indices.ndim <= 1:
            return list(indices.ravel().tolist())
    return None


@cache
def watch_fetchers() -> None:
    """Have each DataLoader whose collate function is a probe make its batches through it."""

    def watched(kind: Any, indexed: bool) -> None:
        plain = kind.fetch

        def through_probe(fetcher: Any, index: Any) -> Any:
            if not isinstance(probe := fetcher.collate_fn, Probe):
                return plain(fetcher, index)
            own = fetcher.dataset, index if indexed else None, fetcher.auto_collation
            with usage.working("transform"):
                marked = probe.around(*own, lambda: plain(fetcher, index))
            marked.marks.usage = usage.drain()
            return marked

        kind.fetch = through_probe

    watched(fetch._MapDatasetFetcher, True)
    watched(fetch._IterableDatasetFetcher, False)
