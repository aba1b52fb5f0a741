"""Steps of samples of like cost, so that no rank waits for another."""

import numpy as np

from harness.loading.plan import PADDING, Catalog, Ids, Plan, Sampler, Sharding
from harness.loading.samplers.buckets import Bucketed
from harness.loading.samplers.chunked import Chunked
from harness.loading.samplers.config import Bucket, ChunkedConfig, FlopBalanceConfig
from harness.loading.samplers.listed import ListedPlan, listed_footprint, padded
from harness.loading.shuffle import shuffled, uniform

_INTERLEAVE = 24
# Samples are shuffled within stretches of the cost order, so that batches differ between epochs.
_STRETCHES = 500


def flop_balance(config: FlopBalanceConfig, catalog: Catalog, sharding: Sharding) -> Sampler:
    if config.buckets:
        return Bucketed([Bucket(*entry) for entry in config.buckets], catalog, sharding)
    if catalog.costs is None:  # all alike: any order is balanced, so take the fastest
        return Chunked(ChunkedConfig(config._target_, config.name, _INTERLEAVE), catalog, sharding)
    return ByCost(catalog, sharding)


class ByCost:
    def __init__(self, catalog: Catalog, sharding: Sharding) -> None:
        assert catalog.costs is not None
        self._costs, self._run_length, self._sharding = catalog.costs, catalog.chunk_size, sharding
        self.footprint, self.steps = (
            listed_footprint(catalog, sharding),
            sharding.steps(catalog.size),
        )

    def plan(self, epoch: int) -> Plan:
        sharding, seed = self._sharding, (self._sharding.seed, epoch)
        order = self._costliest_first(epoch)
        steps = shuffled(self.steps, "steps", *seed)

        def batch_at(step: int) -> tuple[Ids, None]:
            first = steps[step] * sharding.slots
            return self._deal(order[first : first + sharding.slots], step), None

        return ListedPlan(self.steps, self._run_length, batch_at)

    def _costliest_first(self, epoch: int) -> Ids:
        """Roughly. So the short last step has the cheapest, where padding matters least."""
        seed, count, slots = (self._sharding.seed, epoch), len(self._costs), self._sharding.slots
        order = shuffled(count, "ties", *seed, by=self._costs)[::-1]
        if (extra := count - self.steps * slots) > 0:  # drop_last drops at random, not the cheapest
            order = np.delete(order, shuffled(count, "dropped", *seed)[:extra])
        width = max(2 * slots, count // _STRETCHES)
        offset = int(uniform(np.zeros(1, np.int64), "offset", *seed)[0] * width)
        for first in range(-offset, len(order), width):
            stretch = order[max(first, 0) : first + width]
            stretch[:] = stretch[shuffled(len(stretch), "stretch", first, *seed)]
        return order

    def _deal(self, ids: Ids, step: int) -> Ids:
        """In rounds: the costliest sample of each goes to the rank that has least so far."""
        sharding = self._sharding
        ids = padded(ids[np.argsort(-self._costs[ids], kind="stable")], sharding.slots)
        costs = np.where(ids == PADDING, 0, self._costs[ids]).reshape(sharding.batch_size, -1)
        # The ranks take turns at going first, or one would always have the costliest sample.
        seat = (sharding.rank + step) % sharding.world_size
        loads, mine = np.zeros(sharding.world_size, np.int64), []
        for number, round_costs in enumerate(costs):
            takers = np.argsort(loads, kind="stable")
            loads[takers] += round_costs
            mine.append(number * sharding.world_size + int((takers == seat).argmax()))
        return ids[mine]
