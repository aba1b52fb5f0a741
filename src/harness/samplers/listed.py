"""A plan whose batches are each read on their own: for data with no locality, or ignoring it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.contracts.plan import PADDING, Catalog, Footprint, Ids, Run, Shape, Share, Step


def runs_of(ids: Ids, length: int, shape: Shape | None = None) -> list[Run]:
    real = ids[ids != PADDING]
    return [Run(real[first : first + length], shape) for first in range(0, len(real), length)]


def padded(ids: Ids, size: int) -> Ids:
    return np.concatenate([ids, np.full(size - len(ids), PADDING)])


def listed_footprint(catalog: Catalog, share: Share) -> Footprint:
    run = min(catalog.run_length, share.batch_size)
    return Footprint(run, 0, share.batch_size, catalog.sample_bytes)


@dataclass(frozen=True)
class ListedPlan:
    steps: int
    run_length: int
    batch_at: Callable[[int], tuple[Ids, Shape | None]]

    def walk(self, start: int) -> Iterator[Step]:
        for step in range(start, self.steps):
            ids, shape = self.batch_at(step)
            yield Step(ids, runs_of(ids, self.run_length, shape), shape)


def in_order(mine: Ids | range, catalog: Catalog, share: Share) -> ListedPlan:
    """This rank takes these ids, batch after batch."""
    size = share.batch_size

    def batch_at(step: int) -> tuple[Ids, None]:
        return padded(np.array(mine[step * size : (step + 1) * size], np.int64), size), None

    return ListedPlan(share.steps(catalog.size), catalog.run_length, batch_at)


def every_wth(order: Ids, catalog: Catalog, share: Share) -> ListedPlan:
    return in_order(order[share.rank :: share.world_size].copy(), catalog, share)
