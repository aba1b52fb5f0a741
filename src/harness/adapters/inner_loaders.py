"""The DataLoaders that run inside a user's loader, and which of their batches it passes on.

A wrapper may read ahead, skip or repeat batches, or cut them anew, so their order proves nothing.
The evidence is an array that both batches hold: the same object, or in an audit equal content.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from harness.adapters.batch_contents import arrays_in, content_hash
from harness.adapters.batch_size import count_samples
from harness.adapters.dataset_state import WorkersCopy
from harness.adapters.observing import (
    LoaderObserver,
    TakeBatch,
    observe_new_loaders,
    stop_observing,
)
from harness.adapters.probe import Probe, Probing
from harness.adapters.reports import UNSEEN_CHANGES
from harness.loading.record import BatchRecord
from harness.system import usage
from harness.system.torch_internals import stop_workers

_MOST_UNREAD = 100_000  # arrivals; a target may run whole epochs while it is being built
T = TypeVar("T")

_MOST_WAITING = 256  # batches that a wrapper may read ahead
_MOST_PASSED = 4  # batches that are still recognised if it passes them on again


class Arrival(NamedTuple):
    """A batch that a DataLoader has handed to the code around it."""

    record: BatchRecord  # without the batch, which that code may want to free
    loader: Any
    epoch: object  # the same object for all batches of one epoch of that loader


class InnerLoaders(LoaderObserver):
    """Collects what the DataLoaders deliver that a user's code starts within a `with` block."""

    def __init__(self, probing: Probing) -> None:
        self.warnings: list[str] = []  # of what `before_iterating` did to the loaders
        self.before_iterating: list[Callable[[Any], None]] = []  # each is given the DataLoader
        self.provenance: Provenance[Arrival] | None = Provenance(probing.inspects_samples)
        self.started: dict[Any, None] = {}  # the loaders, in order, that began an epoch
        self._probing = probing
        self._arrivals: deque[Arrival] = deque(maxlen=_MOST_UNREAD)  # any thread may add one
        self._iterators: WeakSet[Any] = WeakSet()
        self._copies: WeakKeyDictionary[Any, WorkersCopy | None] = WeakKeyDictionary()  # by loader
        self._replaced: list[LoaderObserver | None] = []

    def __enter__(self) -> None:
        self._replaced.append(observe_new_loaders(self))

    def __exit__(self, *exception: object) -> None:
        observe_new_loaders(self._replaced.pop())

    def take_arrivals(self) -> list[Arrival]:
        """Return the batches that have arrived since the last call."""
        return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def close(self) -> None:
        """Stop all workers. Left to the garbage collector, a DataLoader waits 5 s for each."""
        for iterator in list(self._iterators):
            stop_workers(iterator)
        stop_observing(self)
        self.before_iterating, self.started, self.provenance = [], {}, None
        self._arrivals.clear()

    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        for prepare in self.before_iterating:
            prepare(loader)
        return make_iterator()

    def probe_for(self, loader: Any, iterator: Any) -> Probe:
        self._iterators.add(iterator)
        if self._probing.inspects_samples:
            self._copies[loader] = WorkersCopy.of(loader)
        return Probe(loader.collate_fn, self._probing)

    def new_epoch(self, loader: Any) -> TakeBatch:
        self.started[loader] = None
        copy = self._copies.get(loader)
        changes = copy.begin_epoch(loader) if copy else None
        return partial(self._take, loader, object(), [(UNSEEN_CHANGES, changes)] if changes else [])

    def _take(
        self, loader: Any, epoch: object, unsent: list[Any], next_batch: Callable[[], Any]
    ) -> Any:
        """Return the next batch. The `unsent` reports go with an epoch's first."""
        if loader.num_workers:
            asked = time.perf_counter_ns()
            with usage.stage("main_transfer"):
                record = next_batch()
            if isinstance(record, BatchRecord):
                usage.count("handover_ns", record.handover_ns(asked, time.perf_counter_ns()))
        else:  # the probe times it
            record = next_batch()
        if not isinstance(record, BatchRecord):  # its iterator could not take a probe
            return record
        if unsent:
            record.reports = [*record.reports, unsent.pop()]
        batch, record.batch = record.batch, None
        arrival = Arrival(record, loader, epoch)
        if self.provenance is not None:
            # A stream's samples are known by their content, which the outer batch shows as well.
            self.provenance.add(
                batch, arrival, record.collated, by_content=record.indices is not None
            )
        self._arrivals.append(arrival)
        return batch


class _Part(NamedTuple):
    """One array of a batch, without keeping it alive."""

    reference: Callable[[], Any]
    content: int | None
    is_column: bool = False  # it has an entry for each sample, along its first or second axis


@dataclass(eq=False)
class _Known(Generic[T]):
    """A batch that may yet be passed on."""

    parts: list[_Part]
    length: int  # in samples
    has_arrays: bool
    label: T

    @property
    def is_gone(self) -> bool:
        return all(part.content is None and part.reference() is None for part in self.parts)

    def shared_with(self, identities: set[int], contents: set[int]) -> list[_Part]:
        return [
            part
            for part in self.parts
            if id(part.reference()) in identities or part.content in contents
        ]


class Provenance(Generic[T]):
    """Remembers inner batches, each under a label, and finds them again in outer ones.

    `may_hash` allows comparing content, which survives a copy to the GPU but takes time.
    """

    def __init__(self, may_hash: bool) -> None:
        self._may_hash = may_hash
        self._waiting: deque[_Known[T]] = deque(maxlen=_MOST_WAITING)  # any thread may add one
        self._passed: deque[_Known[T]] = deque(maxlen=_MOST_PASSED)

    def add(self, batch: Any, label: T, samples: int | None, by_content: bool) -> None:
        """Remember a batch, of so many samples if that is known."""
        hashes = by_content and self._may_hash
        arrays = arrays_in(batch)
        length = count_samples(batch) if samples is None else samples
        parts = [
            _Part(
                weakref.ref(array),
                content_hash(array) if hashes else None,
                not getattr(array, "is_nested", False) and length in array.shape[:2],
            )
            for array in arrays
        ]
        if not arrays:  # a list or a dict can't be referred to weakly
            parts = [_Part(lambda: batch, content_hash(batch) if hashes else None)]
        self._waiting.append(_Known(parts, length, bool(arrays), label))

    def find(self, batch: Any) -> list[T]:
        """Return the labels of the inner batches that this one is made of. There may be none."""
        arrays = arrays_in(batch) or [batch]
        identities = set(map(id, arrays)) - {id(None)}
        contents = set(map(content_hash, arrays)) if self._may_hash else set()
        while self._waiting and self._waiting[0].is_gone:
            self._waiting.popleft()
        waiting = list(self._waiting)

        found = _contained(waiting, identities, contents)
        if not found:
            found = _contained(list(self._passed)[::-1], identities, contents)[:1]
        if not found:
            found = _closest(waiting, batch, identities, contents)
        for known in found:
            if known in self._waiting:
                self._waiting.remove(known)
                self._passed.append(known)
        return [known.label for known in found]


def _contained(
    candidates: list[_Known[T]], identities: set[int], contents: set[int]
) -> list[_Known[T]]:
    """Return the candidates whose arrays are all in the outer batch. None is found twice."""
    found, claimed = [], set[int | None]()
    for known in candidates:
        if known.has_arrays and len(known.shared_with(identities, contents)) == len(known.parts):
            marks = {part.content or id(part.reference()) for part in known.parts}
            if not marks <= claimed:  # as it would be if a loader reused its buffers
                found.append(known)
                claimed |= marks
    return found


def _closest(
    candidates: list[_Known[T]], batch: Any, identities: set[int], contents: set[int]
) -> list[_Known[T]]:
    """Return the oldest batch that shares most, as when a wrapper changed only the pixels."""
    best, most = [], 0
    for known in candidates:
        shared = known.shared_with(identities, contents)
        if len(shared) > most and (
            any(part.is_column for part in shared) or known.length == count_samples(batch)
        ):
            best, most = [known], len(shared)
    return best
