"""One of our loaders, on a built-in workload or on a dataset of the user's."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from harness.contracts.plan import PADDING, Ids, Share
from harness.data.custom.workload import UserDataset
from harness.loader.config import LoaderConfig
from harness.loader.feeds import NativeFeed
from harness.loader.loader import Loader
from harness.loader.state import Position
from harness.samplers.sequential import Sequential
from harness.subjects.batches import names_at
from harness.subjects.subject import Arrival, Subject, Traits

_TIMED_BATCH = 32


class Ours(Subject):
    def __init__(self, loader: Loader, config: LoaderConfig) -> None:
        self.loader = self.stateful = loader
        self.notes, self.queue_depth, self.steps = (
            loader.notes,
            loader.queue_depth,
            loader.feed.steps,
        )
        workload, catalog = loader.workload, loader.workload.catalog
        self.dataset = workload.dataset if isinstance(workload, UserDataset) else None
        self._id_key = getattr(config.data, "id_key", None)
        self._sampler = config.sampler
        in_order = config.sampler.name == "sequential" or catalog.ordered
        self.traits = Traits(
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
        return isinstance(self.loader.feed, NativeFeed)

    def epoch(self, number: int) -> Generator[Arrival, None, None]:
        self.loader.set_epoch(number)
        for batch in self.loader:
            last = self.loader.last
            assert last is not None
            samples = int(np.count_nonzero(last.ids != PADDING))
            names = names_at(batch, self._id_key)[:samples] if self._id_key else None
            yield Arrival(batch, samples, last.tally, last.ids.ravel(), names, last.marks)
            del batch  # kept ones use up file descriptors

    def planned(self, epoch: int, start: int = 0) -> Iterator[Ids] | None:
        return self.loader.feed.planned(epoch, start)

    def hidden_stage_ms(self) -> dict[str, float]:
        """Stops the epoch. See `Engine.stage_ms`."""
        catalog = self.loader.workload.catalog
        if catalog.stream:
            return {}
        self.loader.seek(Position())
        steps = Sequential(self._sampler, catalog, Share(_TIMED_BATCH)).plan(0).walk(0)
        with suppress(RuntimeError):  # DALI can't pass over a bad file, as the timed loader did
            return self.loader.feed.backend.stage_ms(run for step in steps for run in step.runs)
        return {}

    def sample(self, key: int) -> Any:
        assert isinstance(self.loader.workload, UserDataset)
        return self.loader.workload.dataset[self.loader.workload.index_of(key)]

    def close(self) -> None:
        self.loader.close()
