"""`sampler=flop_balance`: each step has samples of similar cost, so no rank waits for another.

With `sampler.buckets`, batches have several resolutions, with one shape on all ranks at each step.
A sample may take one of a few shapes, which depend on its extent. Samples that have the same
choices form a class. How many samples of each class take each shape is drawn once, and which
samples those are is drawn in each epoch. So all epochs have the same number of steps.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from harness.loading.plan import (
    PADDING,
    Catalog,
    Footprint,
    Ids,
    Integers,
    Owed,
    Plan,
    Sampler,
    Shape,
    Sharding,
    spans_mask,
)
from harness.loading.samplers.chunked import Chunked
from harness.loading.samplers.config import Bucket, ChunkedConfig, FlopBalanceConfig
from harness.loading.samplers.listed import ListedPlan, listed_footprint, padded
from harness.loading.shuffle import shuffled, uniform
from harness.system.errors import UnsupportedError

MAX_FRAMES = 49
MAX_PIXELS = 16_934_400  # frames × height × width
NOT_VISUAL: Shape = (0, 0, 0)


class Bucketed:
    """A sampler whose steps each have samples of one shape, so every rank has the same work."""

    def __init__(self, table: Sequence[Bucket], catalog: Catalog, sharding: Sharding) -> None:
        if catalog.extents is None or not catalog.extents.any():
            raise UnsupportedError(
                "sampler.buckets needs images or videos, and this data has none."
            )
        self._sharding = sharding
        self._classes, class_choices = _classify(table, catalog.extents)

        # For each class in turn, how many of its samples take each shape.
        quotas: list[tuple[Shape, int]] = []
        for number, size in enumerate(np.bincount(self._classes)):
            drawn = _draw_quotas(class_choices[number], size, sharding.seed, number)
            quotas += [(shape, count) for shape, count in drawn.items() if count]
        final_shape = _join_small_buckets(quotas, sharding.slots)
        self._shapes = sorted(set(final_shape.values()))
        # From here on, a bucket is an index into `_shapes`.
        buckets = np.array([self._shapes.index(final_shape[s]) for s, _ in quotas], np.int16)
        self._buckets_by_class = np.repeat(buckets, [count for _, count in quotas])

        # Each step is a slice of the samples, once those are sorted by bucket.
        sizes = np.bincount(self._buckets_by_class)
        bucket_steps = [sharding.steps(size) for size in sizes.tolist()]
        self.steps = sum(bucket_steps)
        self._bucket_ends = np.cumsum(sizes)
        self._step_buckets = np.repeat(np.arange(len(sizes)), bucket_steps)
        offsets = np.concatenate([np.arange(steps) for steps in bucket_steps]) * sharding.slots
        self._step_starts = (self._bucket_ends - sizes)[self._step_buckets] + offsets

        largest_bytes = max(3 * _pixels(shape) for shape in self._shapes)
        self.footprint = Footprint(1, 0, sharding.batch_size, largest_bytes)

    def owed(self, epoch: int, step: int) -> Owed:
        order, step_order = self._orders(epoch)
        starts = self._step_starts[step_order[step:]]
        bucket_ends = self._bucket_ends[self._step_buckets[step_order[step:]]]
        ends = np.minimum(starts + self._sharding.slots, bucket_ends)
        everything = Owed(order, np.append(0, self._bucket_ends), self._shapes, is_sorted=True)
        return everything.only(spans_mask(len(order), starts, ends))

    def _orders(self, epoch: int) -> tuple[Ids, Ids]:
        """Return the samples, sorted by bucket, and the order of the steps."""
        samples, seed = len(self._classes), (self._sharding.seed, epoch)
        buckets = np.empty(samples, np.int16)
        buckets[shuffled(samples, "places", *seed, by=self._classes)] = self._buckets_by_class
        return shuffled(samples, "order", *seed, by=buckets), shuffled(self.steps, "steps", *seed)

    def plan(self, epoch: int) -> Plan:
        sharding = self._sharding
        order, step_order = self._orders(epoch)

        def batch_at(step: int) -> tuple[Ids, Shape]:
            bucket = self._step_buckets[step_order[step]]
            first = self._step_starts[step_order[step]]
            ids = order[first : min(first + sharding.slots, self._bucket_ends[bucket])]
            rank_ids = ids[sharding.rank :: sharding.world_size]
            return padded(rank_ids, sharding.batch_size), self._shapes[bucket]

        return ListedPlan(self.steps, 1, batch_at)


def choices(table: Sequence[Bucket], extent: Shape) -> dict[Shape, float]:
    """Return the shapes that an image or video of this extent may take, and their weights.

    They have the table's aspect ratio that is nearest its own, and are no larger than it. Their
    sides are multiples of 16, and they have 8k + 1 frames.
    """
    frames, height, width = extent
    if not frames:
        return {NOT_VISUAL: 1}

    def aspect(bucket: Bucket) -> float:
        return bucket.height / bucket.width

    nearest = min(table, key=lambda bucket: round(abs(aspect(bucket) - height / width), 6))
    same_aspect = [bucket for bucket in table if abs(aspect(bucket) / aspect(nearest) - 1) < 0.02]
    fitting = [b for b in same_aspect if b.height <= height and b.width <= width]
    weights: dict[Shape, float] = {}
    for bucket in fitting or [min(same_aspect)]:  # a source smaller than all of them is enlarged
        h, w = bucket.height // 16 * 16, bucket.width // 16 * 16
        t = (min(frames, MAX_FRAMES, MAX_PIXELS // (h * w)) - 1) // 8 * 8 + 1
        weights[t, h, w] = weights.get((t, h, w), 0) + bucket.weight
    return weights


def _pixels(shape: Shape) -> int:
    return shape[0] * shape[1] * shape[2]


def _classify(
    table: Sequence[Bucket], extents: Integers
) -> tuple[Integers, list[dict[Shape, float]]]:
    """Return each sample's class, and each class's choices."""
    # Each extent becomes one integer, so that `choices` is called once for each distinct one.
    # Shapes have 8k + 1 frames, so only the number of started eights matters.
    eights = (np.minimum(extents[:, 0], MAX_FRAMES) + 7) // 8
    keys = eights.astype(np.int64) << 48 | extents[:, 1].astype(np.int64) << 24 | extents[:, 2]
    distinct_keys = np.unique(keys)
    class_numbers: dict[tuple[tuple[Shape, float], ...], int] = {}
    key_classes = []
    for key in distinct_keys.tolist():
        extent = max(0, 8 * (key >> 48) - 7), key >> 24 & 0xFFFFFF, key & 0xFFFFFF
        weights = tuple(choices(table, extent).items())
        key_classes.append(class_numbers.setdefault(weights, len(class_numbers)))
    classes = np.array(key_classes, np.int32)[np.searchsorted(distinct_keys, keys)]
    return classes, [dict(weights) for weights in class_numbers]


def _draw_quotas(weights: dict[Shape, float], size: int, *seed: object) -> dict[Shape, int]:
    """Divide `size` samples among the shapes in proportion to their weights, rounding at random."""
    edges = np.cumsum([0, *weights.values()])
    offset = uniform(np.zeros(1, np.int64), "buckets", *seed)[0]
    counts = np.diff(np.floor(edges / edges[-1] * size + offset).clip(max=size).astype(int))
    return dict(zip(weights, counts.tolist(), strict=True))


def _join_small_buckets(quotas: Sequence[tuple[Shape, int]], slots: int) -> dict[Shape, Shape]:
    """Return the shape that each shape's samples end up with.

    Samples that are too few to fill a step join a cheaper shape, if there is one.
    """
    counts: Counter[Shape] = Counter()
    for shape, count in quotas:
        counts[shape] += count
    final_shape = {shape: shape for shape in counts}
    for shape in sorted(counts, key=lambda shape: (_pixels(shape), shape), reverse=True):
        cheaper = [s for s in counts if 0 < _pixels(s) < _pixels(shape) and s[0] <= shape[0]]
        if counts[shape] < slots and cheaper:
            # Take the nearest aspect ratio, and of those the largest shape.
            aspect = shape[1] / shape[2]
            target = min(
                cheaper, key=lambda s: (round(abs(s[1] / s[2] - aspect) / 0.15), -_pixels(s), s)
            )
            counts[target] += counts[shape]
            final_shape = {old: target if new == shape else new for old, new in final_shape.items()}
    return final_shape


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
