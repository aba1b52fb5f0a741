"""A plan whose batches are each read on their own: for data with no locality, or ignoring it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from harness.loading.plan import (
    PADDING,
    Catalog,
    Chunk,
    Footprint,
    Ids,
    Plan,
    Shape,
    Sharding,
    Step,
)
from harness.loading.samplers.config import SamplerConfig
from harness.loading.samplers.run_plan import RunPlan, long_run, stretch_of


def runs_of(ids: Ids, length: int, shape: Shape | None = None) -> list[Chunk]:
    real = ids[ids != PADDING]
    return [Chunk(real[first : first + length], shape) for first in range(0, len(real), length)]


def padded(ids: Ids, size: int) -> Ids:
    return np.concatenate([ids, np.full(size - len(ids), PADDING)])


def listed_footprint(catalog: Catalog, sharding: Sharding) -> Footprint:
    chunk = min(catalog.chunk_size, sharding.batch_size)
    return Footprint(chunk, 0, sharding.batch_size, catalog.sample_bytes)


@dataclass(frozen=True)
class ListedPlan:
    steps: int
    chunk_size: int
    batch_at: Callable[[int], tuple[Ids, Shape | None]]

    def walk(self, start: int) -> Iterator[Step]:
        for step in range(start, self.steps):
            ids, shape = self.batch_at(step)
            yield Step(ids, runs_of(ids, self.chunk_size, shape), shape)


def in_order(mine: Ids | range, catalog: Catalog, sharding: Sharding) -> ListedPlan:
    """This rank takes these ids, batch after batch."""
    size = sharding.batch_size

    def batch_at(step: int) -> tuple[Ids, None]:
        return padded(np.array(mine[step * size : (step + 1) * size], np.int64), size), None

    return ListedPlan(sharding.steps(catalog.size), catalog.chunk_size, batch_at)


def every_wth(order: Ids, catalog: Catalog, sharding: Sharding) -> ListedPlan:
    return in_order(order[sharding.rank :: sharding.world_size].copy(), catalog, sharding)


class Sequential:
    def __init__(self, config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog, self._sharding = catalog, sharding
        self.footprint, self.steps = (
            listed_footprint(catalog, sharding),
            sharding.steps(catalog.size),
        )
        if catalog.locality:
            chunk = long_run(catalog.locality)
            self.footprint = self.footprint._replace(chunk=chunk, window=chunk)

    def plan(self, epoch: int) -> Plan:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is None:
            return in_order(stretch_of(sharding, catalog.size), catalog, sharding)
        order = np.arange(len(catalog.locality.sources))
        return RunPlan(catalog.locality, sharding, order, window=0, epoch=epoch)


class Distributed:
    def __init__(self, config: SamplerConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog, self._sharding = catalog, sharding
        self.footprint, self.steps = (
            listed_footprint(catalog, sharding),
            sharding.steps(catalog.size),
        )

    def plan(self, epoch: int) -> Plan:
        generator = torch.Generator().manual_seed(self._sharding.seed + epoch)
        order = torch.randperm(self._catalog.size, generator=generator, device="cpu").numpy()
        return every_wth(order, self._catalog, self._sharding)
