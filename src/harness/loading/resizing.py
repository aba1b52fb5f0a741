"""Going on with an epoch on another world size or batch size.

A resized state lists, in its bookmark, where each earlier shape of the job had got to. From that
list every rank works out the same remainder.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from harness.loading.plan import Catalog, Plan, Sampler, Sharding
from harness.loading.samplers.packing import Packed
from harness.loading.samplers.remainder import remainder
from harness.loading.state import DAMAGED, RESIZED, Position, SavedState
from harness.system.errors import InputError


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
