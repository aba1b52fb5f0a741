"""Packing several samples into each slot, under any sampler.

A pack is the samples that share one slot. Which lengths go together is worked out once, and the
sampler orders those packs as if they were samples. Each epoch then chooses afresh which sample of
each length goes where. So packs differ between epochs, and the number of steps does not.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.loading.plan import (
    PADDING,
    Catalog,
    Ids,
    Integers,
    Owed,
    Plan,
    Sampler,
    Sharding,
    Step,
)
from harness.loading.samplers.listed import split_into_chunks
from harness.loading.shuffle import shuffled


class Packed:
    """A sampler that packs the samples, and has another sampler order the packs.

    `sampler_for` builds that other sampler from a catalog of the packs.
    """

    def __init__(
        self, sampler_for: Callable[[Catalog], Sampler], catalog: Catalog, sharding: Sharding
    ) -> None:
        assert catalog.costs is not None and catalog.packing is not None
        capacity, groups = catalog.packing
        self._sharding = sharding
        self._chunk_size = catalog.chunk_size
        # Sorting by this key gives group after group, each from its longest sample down.
        self._sort_keys: Integers = capacity - catalog.costs
        if groups is not None:
            self._sort_keys = groups.astype(np.int64) * (capacity + 1) + self._sort_keys
        lengths = (capacity - np.sort(self._sort_keys) % (capacity + 1)).astype(np.int32)

        group_sizes = [catalog.size] if groups is None else np.bincount(groups).tolist()
        packs = np.empty(catalog.size, np.int32)  # the pack of each of `lengths`
        pack_count = first = 0
        for size in group_sizes:
            group_packs, opened = pack(lengths[first : first + size], capacity)
            packs[first : first + size] = group_packs + pack_count
            pack_count += opened
            first += size

        self._members = shuffled(catalog.size, "members", sharding.seed, by=packs).astype(np.int32)
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(packs))])
        pack_costs = np.add.reduceat(lengths[self._members], self._bounds[:-1], dtype=np.int32)
        self._sampler = sampler_for(Catalog(pack_count, 1, catalog.fingerprint, costs=pack_costs))
        self.steps = self._sampler.steps
        batch_samples = min(catalog.size, sharding.batch_size * -(-catalog.size // pack_count))
        self.footprint = self._sampler.footprint._replace(
            chunk=catalog.chunk_size, batch=batch_samples, sample_bytes=catalog.sample_bytes
        )

    def plan(self, epoch: int) -> Plan:
        return self.unpacked(self._sampler.plan(epoch), epoch)

    def owed(self, epoch: int, step: int) -> Owed:
        """Return the packs that are owed, and not their samples. See `unpacked`."""
        return self._sampler.owed(epoch, step)

    def unpacked(self, pack_plan: Plan, epoch: int) -> Plan:
        """Return the plan of samples that a plan of packs stands for."""
        keys = self._sort_keys
        sorted_ids = shuffled(len(keys), "packed", self._sharding.seed, epoch, by=keys)
        return _PackedPlan(pack_plan, sorted_ids, self._members, self._bounds, self._chunk_size)


@dataclass(frozen=True)
class _PackedPlan:
    """A plan that replaces each pack in another plan by that pack's samples."""

    pack_plan: Plan
    sorted_ids: Ids  # by group and length, with ties in this epoch's random order
    members: Integers  # indices into `sorted_ids`, pack after pack
    bounds: Ids  # pack p is members[bounds[p] : bounds[p + 1]]
    chunk_size: int

    @property
    def steps(self) -> int:
        return self.pack_plan.steps

    def walk(self, start: int) -> Iterator[Step]:
        for step in self.pack_plan.walk(start):
            firsts = self.bounds[step.ids]
            sizes = np.where(step.ids == PADDING, 0, self.bounds[step.ids + 1] - firsts)
            columns = np.arange(max(1, sizes.max()))
            real = columns < sizes[:, None]
            ids = np.full(real.shape, PADDING)
            ids[real] = self.sorted_ids[self.members[(firsts[:, None] + columns)[real]]]
            yield Step(ids, split_into_chunks(ids, self.chunk_size))


def pack(lengths: Integers, capacity: int) -> tuple[Integers, int]:
    """Return the pack that each length goes in, and the number of packs. `lengths` must descend.

    Start with the fewest packs that could hold them, and deal in rounds: the longest sample left
    goes to the emptiest pack, the next to the next. Each pack so gets long and short samples, and
    all fill evenly. What fits nowhere is packed again, into new packs.
    """
    packs = np.empty(len(lengths), np.int32)
    opened = 0
    waiting = np.arange(len(lengths), dtype=np.int32)
    while len(waiting):
        count = max(1, -(-int(lengths[waiting].sum(dtype=np.int64)) // capacity))
        room = np.full(count, capacity, np.int32)
        open_packs = np.arange(count, dtype=np.int32)  # those with room for the shortest sample
        shortest = lengths[waiting[-1]]
        drawn = 0  # how many samples have been drawn from `waiting`
        hand = waiting[:0]  # those of them that are still to be dealt
        left_over = []
        while (len(hand) or drawn < len(waiting)) and len(open_packs):
            # Draw until there is a sample for each open pack, and put aside any that fit in none.
            open_packs = open_packs[np.argsort(-room[open_packs], kind="stable")]
            most_room = room[open_packs[0]]
            more = max(0, len(open_packs) - len(hand))
            hand = np.concatenate([hand, waiting[drawn : drawn + more]])
            drawn += more
            too_long = lengths[hand] > most_room
            left_over.append(hand[too_long])
            hand = hand[~too_long]

            # Offer each pack one sample. A sample that does not fit stays for the next round.
            offered, takers = hand[: len(open_packs)], open_packs[: len(hand)]
            fits = lengths[offered] <= room[takers]
            packs[offered[fits]] = opened + takers[fits]
            room[takers[fits]] -= lengths[offered[fits]]
            hand = np.concatenate([offered[~fits], hand[len(offered) :]])

            if not len(offered):  # all were too long, so skip at once the others that are
                end = bisect_left(waiting, -most_room, drawn, key=lambda i: -lengths[i])
                left_over.append(waiting[drawn:end])
                drawn = end
            open_packs = open_packs[room[open_packs] >= shortest]
        waiting = np.concatenate([*left_over, hand, waiting[drawn:]])
        opened += count
    return packs, opened
