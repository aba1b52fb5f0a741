"""Packing samples into sequences, under any sampler.

The pattern of lengths is worked out once, and the sampler orders its packs as if they were samples.
Each epoch deals samples of equal length afresh into that pattern, so all epochs have the same
number of steps.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.loading.plan import PADDING, Catalog, Ids, Integers, Plan, Sampler, Sharding, Step
from harness.loading.samplers.listed import runs_of
from harness.loading.shuffle import shuffled


def pack(lengths: Integers, capacity: int) -> tuple[Integers, int]:
    """The pack of each of these lengths, which descend; and the number of packs.

    Start with the fewest packs that could hold them, and deal in rounds: the longest sample left
    goes to the emptiest pack, the next to the next. Each pack so gets long and short samples, and
    all fill evenly. What fits nowhere is packed again, into new packs.
    """
    packs, opened = np.empty(len(lengths), np.int32), 0
    waiting = np.arange(len(lengths), dtype=np.int32)
    while len(waiting):
        count = max(1, -(-int(lengths[waiting].sum(dtype=np.int64)) // capacity))
        free, open_packs = np.full(count, capacity, np.int32), np.arange(count, dtype=np.int32)
        shortest, held, taken, left_over = lengths[waiting[-1]], waiting[:0], 0, []
        while (len(held) or taken < len(waiting)) and len(open_packs):
            open_packs = open_packs[np.argsort(-free[open_packs], kind="stable")]
            more = max(0, len(open_packs) - len(held))
            held, taken = np.concatenate([held, waiting[taken : taken + more]]), taken + more
            hopeless = lengths[held] > free[open_packs[0]]
            left_over.append(held[hopeless])
            held = held[~hopeless]
            offered, takers = held[: len(open_packs)], open_packs[: len(held)]
            fits = lengths[offered] <= free[takers]
            packs[offered[fits]] = opened + takers[fits]
            free[takers[fits]] -= lengths[offered[fits]]
            held = np.concatenate([offered[~fits], held[len(offered) :]])
            if not len(offered):  # skip at once all others that are too long
                end = bisect_left(waiting, -free[open_packs[0]], taken, key=lambda i: -lengths[i])
                left_over.append(waiting[taken:end])
                taken = end
            open_packs = open_packs[free[open_packs] >= shortest]
        waiting, opened = np.concatenate([*left_over, held, waiting[taken:]]), opened + count
    return packs, opened


class Packed:
    def __init__(
        self, sampler_for: Callable[[Catalog], Sampler], catalog: Catalog, sharding: Sharding
    ) -> None:
        assert catalog.costs is not None and catalog.packing is not None
        (capacity, groups), self._sharding, self._run_length = (
            catalog.packing,
            sharding,
            catalog.chunk_size,
        )
        # Sorting by this key gives group after group, each from its longest sample down.
        self._keys: Integers = capacity - catalog.costs
        if groups is not None:
            self._keys = groups.astype(np.int64) * (capacity + 1) + self._keys
        lengths = (capacity - np.sort(self._keys) % (capacity + 1)).astype(np.int32)

        sizes = [catalog.size] if groups is None else np.bincount(groups).tolist()
        packs, count, first = np.empty(catalog.size, np.int32), 0, 0
        for size in sizes:
            own, opened = pack(lengths[first : first + size], capacity)
            packs[first : first + size] = own + count
            count, first = count + opened, first + size

        self._members = shuffled(catalog.size, "members", sharding.seed, by=packs).astype(np.int32)
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(packs))])
        tokens = np.add.reduceat(lengths[self._members], self._bounds[:-1], dtype=np.int32)
        self._sampler = sampler_for(Catalog(count, 1, catalog.fingerprint, costs=tokens))
        self.steps = self._sampler.steps
        batch = min(catalog.size, sharding.batch_size * -(-catalog.size // count))
        self.footprint = self._sampler.footprint._replace(
            chunk=catalog.chunk_size, batch=batch, sample_bytes=catalog.sample_bytes
        )

    def plan(self, epoch: int) -> Plan:
        ranked = shuffled(len(self._keys), "packed", self._sharding.seed, epoch, by=self._keys)
        packs = self._sampler.plan(epoch)
        return _PackedPlan(packs, ranked, self._members, self._bounds, self._run_length)


@dataclass(frozen=True)
class _PackedPlan:
    packs: Plan
    ranked: Ids  # this epoch's sample at each place of the sorted lengths
    members: Integers  # those places, pack after pack
    bounds: Ids
    chunk_size: int

    def walk(self, start: int) -> Iterator[Step]:
        for step in self.packs.walk(start):
            firsts = self.bounds[step.ids]
            sizes = np.where(step.ids == PADDING, 0, self.bounds[step.ids + 1] - firsts)
            columns = np.arange(max(1, sizes.max()))
            real = columns < sizes[:, None]
            ids = np.full(real.shape, PADDING)
            ids[real] = self.ranked[self.members[(firsts[:, None] + columns)[real]]]
            yield Step(ids, runs_of(ids, self.chunk_size))
