"""`sampler=flop_balance`: each step has samples of like cost, so no rank waits for another."""

import numpy as np

from harness.loading.plan import PADDING, Catalog, Ids, Owed, Plan, Sampler, Sharding, spans_mask
from harness.loading.samplers.buckets import Bucketed
from harness.loading.samplers.chunked import Chunked
from harness.loading.samplers.config import Bucket, ChunkedConfig, FlopBalanceConfig
from harness.loading.samplers.listed import ListedPlan, listed_footprint, padded
from harness.loading.shuffle import shuffled, uniform

_INTERLEAVE = 24  # for `Chunked`, where there are no costs to balance
# The order by cost is cut into about so many bands. Samples are shuffled within each band, so that
# batches differ between epochs.
_BANDS = 500


def flop_balance(config: FlopBalanceConfig, catalog: Catalog, sharding: Sharding) -> Sampler:
    """Return the sampler that balances this catalog: by bucket, by cost, or with no need to."""
    if config.buckets:
        return Bucketed([Bucket(*entry) for entry in config.buckets], catalog, sharding)
    if catalog.costs is None:  # all samples are alike: any order is balanced, so take the fastest
        return Chunked(ChunkedConfig(config._target_, config.name, _INTERLEAVE), catalog, sharding)
    return ByCost(catalog, sharding)


class ByCost:
    """A sampler that sorts the samples by cost, cuts them into steps, and shuffles the steps."""

    def __init__(self, catalog: Catalog, sharding: Sharding) -> None:
        assert catalog.costs is not None
        self._costs = catalog.costs
        self._chunk_size = catalog.chunk_size
        self._sharding = sharding
        self.steps = sharding.steps(catalog.size)
        self.footprint = listed_footprint(catalog, sharding)

    def plan(self, epoch: int) -> Plan:
        slots = self._sharding.slots
        order = self._costliest_first(epoch)
        step_order = shuffled(self.steps, "steps", self._sharding.seed, epoch)

        def batch_at(step: int) -> tuple[Ids, None]:
            first = step_order[step] * slots
            return self._deal(order[first : first + slots], step), None

        return ListedPlan(self.steps, self._chunk_size, batch_at)

    def owed(self, epoch: int, step: int) -> Owed:
        slots, order = self._sharding.slots, self._costliest_first(epoch)
        starts = shuffled(self.steps, "steps", self._sharding.seed, epoch)[step:] * slots
        is_owed = spans_mask(len(order), starts, np.minimum(starts + slots, len(order)))
        return Owed.listing(order[is_owed], is_sorted=True)

    def _costliest_first(self, epoch: int) -> Ids:
        """Return the epoch's ids, roughly from the costliest to the cheapest.

        The one short step therefore has the cheapest samples, where padding matters least.
        """
        seed = self._sharding.seed, epoch
        samples, slots = len(self._costs), self._sharding.slots
        order = shuffled(samples, "ties", *seed, by=self._costs)[::-1]
        dropped = samples - self.steps * slots
        if dropped > 0:  # drop_last drops samples at random, not the cheapest
            order = np.delete(order, shuffled(samples, "dropped", *seed)[:dropped])
        width = max(2 * slots, samples // _BANDS)
        offset = int(uniform(np.zeros(1, np.int64), "offset", *seed)[0] * width)
        for first in range(-offset, len(order), width):
            band = order[max(first, 0) : first + width]
            band[:] = band[shuffled(len(band), "stretch", first, *seed)]
        return order

    def _deal(self, ids: Ids, step: int) -> Ids:
        """Deal one step's ids out to the ranks, and return this rank's.

        Each round gives every rank one sample: the costliest to the rank that has least so far.
        """
        sharding = self._sharding
        ids = padded(ids[np.argsort(-self._costs[ids], kind="stable")], sharding.slots)
        costs = np.where(ids == PADDING, 0, self._costs[ids]).reshape(sharding.batch_size, -1)
        # The ranks take turns at going first, or one would always have the costliest sample.
        seat = (sharding.rank + step) % sharding.world_size
        loads = np.zeros(sharding.world_size, np.int64)
        taken = []
        for round_number, round_costs in enumerate(costs):
            lightest_first = np.argsort(loads, kind="stable")
            loads[lightest_first] += round_costs
            turn = int((lightest_first == seat).argmax())
            taken.append(round_number * sharding.world_size + turn)
        return ids[taken]
