"""The adapter of the built-in loader."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from harness.adapters.base import LoaderAdapter, LoaderPlan, LoaderTraits, RankPlan
from harness.adapters.batch_contents import ids_at
from harness.loading.assembly import sharding_of
from harness.loading.batchers.sampled import NativeBatcher
from harness.loading.config import LoaderConfig
from harness.loading.loader import Loader
from harness.loading.plan import PADDING, Ids, Sharding
from harness.loading.record import BatchRecord, EpochCounts
from harness.loading.resizing import resized_plan
from harness.loading.samplers.choose import build_sampler, plan_pieces
from harness.loading.samplers.listed import Sequential
from harness.loading.state import Position
from harness.system.notes import Notes

_TIMED_BATCH_SIZE = 32


class BuiltinAdapter(LoaderAdapter):
    """The built-in loader, on a built-in workload or on a user's map-style dataset."""

    def __init__(self, loader: Loader, config: LoaderConfig, id_key: str | None = None) -> None:
        self.loader = self.stateful = loader
        self.notes = loader.notes
        self.queue_depth = loader.queue_depth
        self.steps = loader.batcher.steps
        self._id_key = id_key
        catalog = loader.workload.catalog
        is_native = isinstance(loader.batcher, NativeBatcher)
        in_order = config.sampler.name == "sequential" or catalog.ordered
        is_custom, sampler = (
            config.sampler.name == "custom",
            getattr(loader.batcher, "sampler", None),
        )
        # A pack holds any number of samples, so any number may be dropped with the last batch.
        last_batch = catalog.size if catalog.packing else config.batch_size
        self.traits = LoaderTraits(
            size=None if catalog.stream else catalog.size,
            is_builtin=True,
            knows_order=not is_native,
            is_opaque=is_native,
            shows_workers=True,
            is_sharded=True,
            workers=loader.workers,
            shuffles=None if is_custom else getattr(config.sampler, "shuffle", not in_order),
            inexact_by="replacement" if getattr(sampler, "draws_with_replacement", False) else "",
            droppable=last_batch if config.drop_last else 0,
            batch_size=config.batch_size,
            drop_last=config.drop_last,
            packs=catalog.packing is not None,
            pieces=catalog.size if catalog.stream else None,
            reads_with_dali=loader.batcher.backend.reads_with_dali,
            uses_nvdec=loader.batcher.backend.uses_nvdec,
        )
        self.plan = _BuiltinPlan(loader, config, self.traits.knows_order)

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        self.loader.set_epoch(number)
        for record in self.loader.records():
            if self._id_key:
                record.user_ids = ids_at(record.batch, self._id_key)[: record.samples]
            yield record
            del record  # or its batch would live on while the next one is made

    def close(self) -> None:
        self.loader.close()


class _BuiltinPlan(LoaderPlan):
    def __init__(self, loader: Loader, config: LoaderConfig, knows_order: bool) -> None:
        self._loader, self._config, self._knows_order = loader, config, knows_order
        self._catalog = loader.workload.catalog

    def start_at(self, epoch: int, fraction: float) -> Position:
        if not self._knows_order:
            return Position()
        step = 0 if self._catalog.stream else int(fraction * len(self._loader))
        self._loader.seek(Position(epoch, step))
        return Position(epoch, step)

    def ids(self, epoch: int, start: int) -> Iterator[Ids] | None:
        return self._loader.batcher.planned(epoch, start)

    def of_rank(self, rank: int, world_size: int, epoch: int) -> RankPlan:
        sampler, catalog = self._config.sampler, self._catalog
        sharding = sharding_of(self._config, rank, world_size)
        if catalog.stream:
            return RankPlan([plan_pieces(sampler, catalog.stream, sharding).pieces(epoch)])
        steps = build_sampler(sampler, catalog, sharding).plan(epoch).walk(0)
        return RankPlan((step.ids for step in steps), catalog.costs)

    def resized_ids(self, epoch: int, step: int, world_size: int, batch_size: int) -> Ids | None:
        if not self._knows_order or self._catalog.stream:
            return None
        batcher: Any = self._loader.batcher
        entries = [[batcher.sharding.world_size, batcher.sharding.batch_size, step]]
        shape = replace(batcher.sharding, world_size=world_size, batch_size=batch_size)
        plans = (
            resized_plan(
                batcher.sampler_for, self._catalog, replace(shape, rank=rank), epoch, entries
            )
            for rank in range(world_size)
        )
        steps = [step.ids.ravel() for plan in plans for step in plan.walk(0)]
        ids: Ids = np.concatenate([np.empty(0, np.int64), *steps])
        return ids[ids != PADDING]  # type: ignore[no-any-return]

    def read_alone(self, record: BatchRecord, epoch: int, step: int) -> BatchRecord | None:
        if record.ids is None:
            return None
        return self._loader.batcher.read_alone(record.ids, epoch, step)

    def skipped(self) -> dict[str, str]:
        return self._loader.skipped

    def reading_warnings(self) -> dict[str, str]:
        return self._loader.batcher.warnings

    def failed_ids(self) -> set[int]:
        return self._loader.batcher.failed

    def epoch_counts(self, epoch: int) -> EpochCounts:
        return self._loader.batcher.epoch_counts(epoch)

    def summarise(self, delivered: Ids) -> Notes:
        return self._loader.workload.summarise(delivered)

    def untimed_stage_ms(self) -> dict[str, float]:
        if self._catalog.stream:
            return {}
        self._loader.seek(Position())
        sampler = Sequential(self._config.sampler, self._catalog, Sharding(_TIMED_BATCH_SIZE))
        chunks = (chunk for step in sampler.plan(0).walk(0) for chunk in step.chunks)
        with suppress(RuntimeError):  # DALI can't pass over a bad file, as the timed loader did
            return self._loader.batcher.backend.stage_ms(chunks)
        return {}
