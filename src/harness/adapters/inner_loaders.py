"""The DataLoaders that run inside a user's loader, which may itself be the only one."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from harness.adapters.observing import (
    LoaderObserver,
    TakeBatch,
    observe_new_loaders,
    stop_observing,
)
from harness.adapters.probe import Probe, Probing
from harness.adapters.provenance import Provenance
from harness.loading.record import BatchRecord
from harness.system import usage
from harness.system.torch_internals import stop_workers

_MOST_UNREAD = 100_000  # arrivals; a target may run whole epochs while it is being built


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
        return Probe(loader.collate_fn, self._probing)

    def new_epoch(self, loader: Any) -> TakeBatch:
        self.started[loader] = None
        return partial(self._take, loader, object())

    def _take(self, loader: Any, epoch: object, next_batch: Callable[[], Any]) -> Any:
        if loader.num_workers:
            with usage.stage("main_transfer"):
                record = next_batch()
        else:  # the probe times it
            record = next_batch()
        if not isinstance(record, BatchRecord):  # its iterator could not take a probe
            return record
        batch, record.batch = record.batch, None
        arrival = Arrival(record, loader, epoch)
        if self.provenance is not None:
            # A stream's samples are known by their content, which the outer batch shows as well.
            self.provenance.add(
                batch, arrival, record.collated, by_content=record.indices is not None
            )
        self._arrivals.append(arrival)
        return batch
