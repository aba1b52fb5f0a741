"""Resuming an epoch with another world size or batch size.

A sampler reports which samples its plans have not yet delivered, on all ranks together. A remainder
distributes exactly those over the new ranks. It can report what is left in turn, so an epoch can be
resized again. The order of a remainder is part of the checkpoint format.

A resized state lists, in its bookmark, where each earlier shape of the job had got to. From that
list every rank works out the same remainder.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.loading.plan import (
    PADDING,
    Catalog,
    Ids,
    Locality,
    Owed,
    Plan,
    Sampler,
    Shape,
    Sharding,
    Step,
    spans_mask,
)
from harness.loading.samplers.listed import ListedPlan, padded
from harness.loading.samplers.packing import Packed
from harness.loading.samplers.window_plan import WindowPlan, owed_by_windows
from harness.loading.shuffle import shuffled
from harness.loading.state import DAMAGED, RESIZED, Position, SavedState
from harness.system.errors import InputError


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


def earlier_shapes(bookmark: Any) -> list[Any]:
    """Return the entries that resizing has left in a bookmark, the oldest first."""
    entries = bookmark.get(RESIZED, []) if isinstance(bookmark, dict) else []
    if not isinstance(entries, list):
        raise InputError(DAMAGED)
    return entries


def resized_position(saved: SavedState) -> Position:
    """Return where a loader with a plan starts, given the state of a job of another shape."""
    epoch, step, bookmark = saved.position
    entries = earlier_shapes(bookmark)
    if step:
        entries = [*entries, [saved.settings["world_size"], saved.settings["batch_size"], step]]
    return Position(epoch, 0, {RESIZED: entries} if entries else None)


def resized_stream_position(states: Sequence[SavedState]) -> Position:
    """Return where a stream's rank starts, given the states of all ranks of another job."""
    by_rank = {state.settings.get("rank"): state.position for state in states}
    world_size = states[0].settings["world_size"]
    if by_rank.keys() != set(range(world_size)):
        raise InputError(
            f"To resize a stream, pass a list of the states of all its {world_size} ranks. This "
            f"has those of {len(by_rank)}."
        )
    positions = [by_rank[rank] for rank in range(world_size)]
    epoch, entries = positions[0].epoch, earlier_shapes(positions[0].bookmark)
    if any((p.epoch, earlier_shapes(p.bookmark)) != (epoch, entries) for p in positions):
        raise InputError("These states are from different epochs or jobs. Save them at one step.")
    if any(position.step for position in positions):
        places = [p.bookmark if p.step else {"window": 0, "offset": 0} for p in positions]
        entries = [*entries, [[place.get("window"), place.get("offset")] for place in places]]
    return Position(epoch, 0, {RESIZED: entries} if entries else None)


def resized_plan(
    sampler_for: Callable[[Sharding], Sampler],
    catalog: Catalog,
    sharding: Sharding,
    epoch: int,
    entries: Sequence[Any],
) -> Plan:
    """Return this rank's plan for what the epoch still owes after these earlier shapes."""
    shapes = []
    for entry in entries:
        is_sound = isinstance(entry, list | tuple) and len(entry) == 3
        if not is_sound or not all(isinstance(number, int) and number > 0 for number in entry):
            raise InputError(DAMAGED)
        world_size, batch_size, step = entry
        shapes.append(
            (replace(sharding, rank=0, world_size=world_size, batch_size=batch_size), step)
        )

    (first, step), *later = shapes
    sampler = sampler_for(first)
    owed = sampler.owed(epoch, step)
    for shape, step in later:
        owed = remainder(owed, shape, epoch, catalog.chunk_size).owed(step)
    plan: Plan = remainder(owed, sharding, epoch, catalog.chunk_size)
    return sampler.unpacked(plan, epoch) if isinstance(sampler, Packed) else plan
