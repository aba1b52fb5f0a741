"""Steps of samples of like cost, so that no rank waits for another."""

import numpy as np

from harness.contracts.plan import PADDING, Catalog, Ids, Plan, Sampler, Share
from harness.contracts.shuffle import shuffled, uniform
from harness.samplers.buckets import Bucketed
from harness.samplers.chunked import Chunked
from harness.samplers.config import Bucket, ChunkedConfig, FlopBalanceConfig
from harness.samplers.listed import ListedPlan, listed_footprint, padded

_INTERLEAVE = 24
# Samples are shuffled within stretches of the cost order, so that batches differ between epochs.
_STRETCHES = 500


def flop_balance(config: FlopBalanceConfig, catalog: Catalog, share: Share) -> Sampler:
    if config.buckets:
        return Bucketed([Bucket(*entry) for entry in config.buckets], catalog, share)
    if catalog.costs is None:  # all alike: any order is balanced, so take the fastest
        return Chunked(ChunkedConfig(config._target_, config.name, _INTERLEAVE), catalog, share)
    return ByCost(catalog, share)


class ByCost:
    def __init__(self, catalog: Catalog, share: Share) -> None:
        assert catalog.costs is not None
        self._costs, self._run_length, self._share = catalog.costs, catalog.run_length, share
        self.footprint, self.steps = listed_footprint(catalog, share), share.steps(catalog.size)

    def plan(self, epoch: int) -> Plan:
        share, seed = self._share, (self._share.seed, epoch)
        order = self._costliest_first(epoch)
        steps = shuffled(self.steps, "steps", *seed)

        def batch_at(step: int) -> tuple[Ids, None]:
            first = steps[step] * share.slots
            return self._deal(order[first : first + share.slots], step), None

        return ListedPlan(self.steps, self._run_length, batch_at)

    def _costliest_first(self, epoch: int) -> Ids:
        """Roughly. So the short last step has the cheapest, where padding matters least."""
        seed, count, slots = (self._share.seed, epoch), len(self._costs), self._share.slots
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
        share = self._share
        ids = padded(ids[np.argsort(-self._costs[ids], kind="stable")], share.slots)
        costs = np.where(ids == PADDING, 0, self._costs[ids]).reshape(share.batch_size, -1)
        # The ranks take turns at going first, or one would always have the costliest sample.
        seat = (share.rank + step) % share.world_size
        loads, mine = np.zeros(share.world_size, np.int64), []
        for number, round_costs in enumerate(costs):
            takers = np.argsort(loads, kind="stable")
            loads[takers] += round_costs
            mine.append(number * share.world_size + int((takers == seat).argmax()))
        return ids[mine]
