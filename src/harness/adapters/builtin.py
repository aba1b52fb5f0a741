"""One of our loaders, on a built-in workload or on a dataset of the user's."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from harness.adapters.base import BatchRecord, LoaderAdapter, LoaderTraits
from harness.adapters.batch_contents import names_at
from harness.adapters.map_dataset import DatasetWorkload
from harness.loading.batchers.sampled import NativeBatcher
from harness.loading.config import LoaderConfig
from harness.loading.loader import Loader
from harness.loading.plan import PADDING, Ids, Sharding
from harness.loading.samplers.listed import Sequential
from harness.loading.state import Position

_TIMED_BATCH = 32


class BuiltinAdapter(LoaderAdapter):
    def __init__(self, loader: Loader, config: LoaderConfig) -> None:
        self.loader = self.stateful = loader
        self.notes, self.queue_depth, self.steps = (
            loader.notes,
            loader.queue_depth,
            loader.batcher.steps,
        )
        workload, catalog = loader.workload, loader.workload.catalog
        self.dataset = workload.dataset if isinstance(workload, DatasetWorkload) else None
        self._id_key = getattr(config.data, "id_key", None)
        self._sampler = config.sampler
        in_order = config.sampler.name == "sequential" or catalog.ordered
        self.traits = LoaderTraits(
            size=None if catalog.stream else catalog.size,
            ours=True,
            splits=True,
            opaque=self.is_native,
            workers=loader.notes.details["workers"],
            shuffles=getattr(config.sampler, "shuffle", not in_order),
            # A pack holds any number of samples.
            droppable=config.drop_last * (catalog.size if catalog.packing else config.batch_size),
        )

    @property
    def is_native(self) -> bool:
        return isinstance(self.loader.batcher, NativeBatcher)

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        self.loader.set_epoch(number)
        for batch in self.loader:
            last = self.loader.last
            assert last is not None
            samples = int(np.count_nonzero(last.ids != PADDING))
            names = names_at(batch, self._id_key)[:samples] if self._id_key else None
            yield BatchRecord(batch, samples, last.counters, last.ids.ravel(), names, last.marks)
            del batch  # kept ones use up file descriptors

    def planned(self, epoch: int, start: int = 0) -> Iterator[Ids] | None:
        return self.loader.batcher.planned(epoch, start)

    def hidden_stage_ms(self) -> dict[str, float]:
        """Stops the epoch. See `Engine.stage_ms`."""
        catalog = self.loader.workload.catalog
        if catalog.stream:
            return {}
        self.loader.seek(Position())
        steps = Sequential(self._sampler, catalog, Sharding(_TIMED_BATCH)).plan(0).walk(0)
        with suppress(RuntimeError):  # DALI can't pass over a bad file, as the timed loader did
            return self.loader.batcher.backend.stage_ms(
                chunk for step in steps for chunk in step.chunks
            )
        return {}

    def sample(self, key: int) -> Any:
        assert isinstance(self.loader.workload, DatasetWorkload)
        return self.loader.workload.dataset[self.loader.workload.index_of(key)]

    def close(self) -> None:
        self.loader.close()
