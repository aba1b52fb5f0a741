"""The two simple samplers, `sequential` and `distributed`, and the plan that lists its batches.

A `ListedPlan` reads each batch by itself and keeps nothing for later ones. Any sampler uses it
when the data has no locality, or when it ignores the locality.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from harness.loading.plan import (
    PADDING,
    Catalog,
    Chunk,
    Footprint,
    Ids,
    Owed,
    Plan,
    Shape,
    Sharding,
    Step,
)
from harness.loading.samplers.config import SamplerConfig
from harness.loading.samplers.window_plan import WindowPlan, owed_by_windows, typical_chunk_size


class Sequential:
    """A sampler that keeps the ids in order, and gives each rank one consecutive part of them."""

    def __init__(self, config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog = catalog
        self._sharding = sharding
        self.steps = sharding.steps(catalog.size)
        self.footprint = listed_footprint(catalog, sharding)
        if catalog.locality:
            chunk_size = typical_chunk_size(catalog.locality)
            self.footprint = self.footprint._replace(chunk=chunk_size, window=chunk_size)

    def plan(self, epoch: int) -> Plan:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is None:
            return _plan_of(sharding.rank_range(catalog.size), catalog, sharding)
        order = np.arange(len(catalog.locality.sources))
        return WindowPlan(catalog.locality, sharding, order, window=0, epoch=epoch)

    def owed(self, epoch: int, step: int) -> Owed:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is not None:
            order = np.arange(len(catalog.locality.sources))
            return owed_by_windows(catalog.locality, sharding, order, 0, epoch, step)
        ranks = (replace(sharding, rank=rank) for rank in range(sharding.world_size))
        rest = slice(step * sharding.batch_size, self.steps * sharding.batch_size)
        parts = (rank.rank_range(catalog.size)[rest] for rank in ranks)
        return Owed.listing(np.concatenate([np.arange(part.start, part.stop) for part in parts]))


class Distributed:
    """A sampler with the order of torch's DistributedSampler, which pads instead of repeating."""

    def __init__(self, config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog = catalog
        self._sharding = sharding
        self.steps = sharding.steps(catalog.size)
        self.footprint = listed_footprint(catalog, sharding)

    def plan(self, epoch: int) -> Plan:
        return round_robin_plan(self._order(epoch), self._catalog, self._sharding)

    def owed(self, epoch: int, step: int) -> Owed:
        return owed_round_robin(self._order(epoch), self._sharding, step)

    def _order(self, epoch: int) -> Ids:
        generator = torch.Generator().manual_seed(self._sharding.seed + epoch)
        return torch.randperm(self._catalog.size, generator=generator, device="cpu").numpy()


@dataclass(frozen=True)
class ListedPlan:
    """A plan in which each step reads exactly the samples of its batch."""

    steps: int
    chunk_size: int
    batch_at: Callable[[int], tuple[Ids, Shape | None]]  # gives a step's ids, and its bucket

    def walk(self, start: int) -> Iterator[Step]:
        for step in range(start, self.steps):
            ids, shape = self.batch_at(step)
            yield Step(ids, split_into_chunks(ids, self.chunk_size, shape), shape)


def listed_footprint(catalog: Catalog, sharding: Sharding) -> Footprint:
    """Return the footprint of a `ListedPlan`, which has no window and no chunk over a batch."""
    chunk_size = min(catalog.chunk_size, sharding.batch_size)
    return Footprint(chunk_size, 0, sharding.batch_size, catalog.sample_bytes)


def round_robin_plan(order: Ids, catalog: Catalog, sharding: Sharding) -> ListedPlan:
    """Return the plan in which the ranks take turns at the ids in `order`."""
    # The copy lets the other ranks' ids be freed.
    return _plan_of(order[sharding.rank :: sharding.world_size].copy(), catalog, sharding)


def owed_round_robin(order: Ids, sharding: Sharding, step: int) -> Owed:
    return Owed.listing(order[step * sharding.slots : sharding.steps(len(order)) * sharding.slots])


def _plan_of(rank_ids: Ids | range, catalog: Catalog, sharding: Sharding) -> ListedPlan:
    """Return the plan in which this rank takes these ids, batch after batch."""
    size = sharding.batch_size

    def batch_at(step: int) -> tuple[Ids, None]:
        ids = np.array(rank_ids[step * size : (step + 1) * size], np.int64)
        return padded(ids, size), None

    return ListedPlan(sharding.steps(catalog.size), catalog.chunk_size, batch_at)


def split_into_chunks(ids: Ids, chunk_size: int, shape: Shape | None = None) -> list[Chunk]:
    """Split a batch's ids into chunks, leaving out the padding."""
    real = ids[ids != PADDING]
    return [Chunk(real[at : at + chunk_size], shape) for at in range(0, len(real), chunk_size)]


def padded(ids: Ids, size: int) -> Ids:
    """Return the ids, followed by as much PADDING as makes `size` of them."""
    return np.concatenate([ids, np.full(size - len(ids), PADDING)])
