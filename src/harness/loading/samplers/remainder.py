"""The rest of an epoch, dealt anew after the world size or the batch size has changed.

A sampler says which samples its plans still owe, on all ranks together. A remainder deals exactly
those to the new ranks. It can say what it owes in turn, so an epoch can be resized again.

The order of a remainder is part of what a stored state means.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.loading.plan import PADDING, Ids, Locality, Owed, Shape, Sharding, Step, spans_mask
from harness.loading.samplers.listed import ListedPlan, padded
from harness.loading.samplers.window_plan import WindowPlan, owed_by_windows
from harness.loading.shuffle import shuffled


def remainder(
    owed: Owed, sharding: Sharding, epoch: int, chunk_size: int
) -> "ListedRemainder | WindowRemainder":
    """Return one rank's plan for these samples. It drops none, even under `drop_last`."""
    sharding = replace(sharding, drop_last=False)
    if owed.window is not None and len(owed.ids):
        return WindowRemainder(owed, sharding, epoch)
    return ListedRemainder(owed, sharding, epoch, chunk_size)


class ListedRemainder:
    """Cuts each group into steps, at which the ranks take turns."""

    def __init__(self, owed: Owed, sharding: Sharding, epoch: int, chunk_size: int) -> None:
        self._owed, self._sharding, self._chunk_size = owed, sharding, chunk_size
        group_steps = -(-np.diff(owed.bounds) // sharding.slots)
        self.steps = int(group_steps.sum())
        groups = np.repeat(np.arange(len(group_steps)), group_steps)
        places = np.arange(self.steps) - (np.cumsum(group_steps) - group_steps)[groups]
        starts = owed.bounds[groups] + places * sharding.slots
        order = np.arange(self.steps)
        if owed.is_sorted:
            order = shuffled(self.steps, "remainder", sharding.seed, epoch)
        self._groups, self._starts = groups[order], starts[order]
        self._ends = np.minimum(self._starts + sharding.slots, owed.bounds[self._groups + 1])

    def walk(self, start: int) -> Iterator[Step]:
        return ListedPlan(self.steps, self._chunk_size, self._batch_at).walk(start)

    def owed(self, step: int) -> Owed:
        return self._owed.only(
            spans_mask(len(self._owed.ids), self._starts[step:], self._ends[step:])
        )

    def _batch_at(self, step: int) -> tuple[Ids, Shape | None]:
        sharding, shapes = self._sharding, self._owed.shapes
        ids = self._owed.ids[self._starts[step] : self._ends[step]]
        rank_ids = padded(ids[sharding.rank :: sharding.world_size], sharding.batch_size)
        return rank_ids, shapes[self._groups[step]] if shapes else None


class WindowRemainder:
    """Reads each group as one chunk and mixes them in a window, so reading stays cheap.

    Its `WindowPlan` orders positions in the list of owed ids, which `walk` turns back into ids.
    """

    def __init__(self, owed: Owed, sharding: Sharding, epoch: int) -> None:
        self._owed = owed
        self.steps = sharding.steps(len(owed.ids))
        chunks = np.arange(len(owed.bounds) - 1)
        self._planning = Locality(owed.bounds, chunks), sharding, chunks, owed.window or 0, epoch

    def walk(self, start: int) -> Iterator[Step]:
        ids = self._owed.ids
        for step in WindowPlan(*self._planning).walk(start):
            chunks = [chunk._replace(ids=ids[chunk.ids]) for chunk in step.chunks]
            yield Step(np.where(step.ids == PADDING, PADDING, ids[step.ids]), chunks)

    def owed(self, step: int) -> Owed:
        positions = owed_by_windows(*self._planning, step)
        return positions._replace(ids=self._owed.ids[positions.ids])
