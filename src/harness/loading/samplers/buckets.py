"""Multi-resolution video: every step has one shape, and so every rank the same work.

The number of samples in each bucket is drawn once. Each epoch then deals those places out afresh
among samples that have the same choices, so that all epochs have the same number of steps.
"""

from collections.abc import Sequence

import numpy as np

from harness.loading.plan import Catalog, Footprint, Ids, Integers, Plan, Shape, Sharding
from harness.loading.samplers.config import Bucket
from harness.loading.samplers.listed import ListedPlan, padded
from harness.loading.shuffle import shuffled, uniform
from harness.system.errors import UnsupportedError

MAX_FRAMES = 49
MAX_PIXELS = 16_934_400  # frames × height × width
NOT_VISUAL: Shape = (0, 0, 0)


def choices(table: Sequence[Bucket], extent: Shape) -> dict[Shape, float]:
    """The shapes that a source of this extent may take, and their weights."""
    frames, height, width = extent
    if not frames:
        return {NOT_VISUAL: 1}

    def distance(bucket: Bucket) -> float:
        return round(abs(bucket.height / bucket.width - height / width), 6)

    nearest = min(table, key=distance)
    group = [
        b for b in table if abs(b.height / b.width / (nearest.height / nearest.width) - 1) < 0.02
    ]
    fitting = [b for b in group if b.height <= height and b.width <= width]
    weights: dict[Shape, float] = {}
    for bucket in fitting or [min(group)]:  # a source smaller than all is enlarged
        h, w = bucket.height // 16 * 16, bucket.width // 16 * 16
        t = (min(frames, MAX_FRAMES, MAX_PIXELS // (h * w)) - 1) // 8 * 8 + 1
        weights[t, h, w] = weights.get((t, h, w), 0) + bucket.weight
    return weights


def pixels(shape: Shape) -> int:
    return shape[0] * shape[1] * shape[2]


class Bucketed:
    def __init__(self, table: Sequence[Bucket], catalog: Catalog, sharding: Sharding) -> None:
        if catalog.extents is None or not catalog.extents.any():
            raise UnsupportedError(
                "sampler.buckets needs images or videos, and this data has none."
            )
        self._sharding = sharding
        self._classes, options = _classify(table, catalog.extents)
        # For each class in turn, the shapes of its places.
        places = [
            (shape, count)
            for number, (own, size) in enumerate(
                zip(options, np.bincount(self._classes), strict=True)
            )
            for shape, count in _draw(own, size, sharding.seed, number).items()
            if count
        ]
        joined = _join_small(places, sharding.slots)
        self._shapes = sorted(set(joined.values()))
        numbers = np.array([self._shapes.index(joined[shape]) for shape, _ in places], np.int16)
        self._places = np.repeat(numbers, [count for _, count in places])

        counts = np.bincount(self._places)
        steps = [sharding.steps(count) for count in counts.tolist()]
        self.steps = sum(steps)
        self._step_shapes = np.repeat(np.arange(len(counts)), steps)
        self._ends = np.cumsum(counts)
        within = np.concatenate([np.arange(own) for own in steps]) * sharding.slots
        self._step_starts = (self._ends - counts)[self._step_shapes] + within
        largest = max(3 * pixels(shape) for shape in self._shapes)
        self.footprint = Footprint(1, 0, sharding.batch_size, largest)

    def plan(self, epoch: int) -> Plan:
        sharding, count, seed = self._sharding, len(self._classes), (self._sharding.seed, epoch)
        shapes = np.empty(count, np.int16)
        shapes[shuffled(count, "places", *seed, by=self._classes)] = self._places
        order = shuffled(count, "order", *seed, by=shapes)
        steps = shuffled(self.steps, "steps", *seed)

        def batch_at(step: int) -> tuple[Ids, Shape]:
            shape, first = self._step_shapes[steps[step]], self._step_starts[steps[step]]
            ids = order[first : min(first + sharding.slots, self._ends[shape])]
            return padded(
                ids[sharding.rank :: sharding.world_size], sharding.batch_size
            ), self._shapes[shape]

        return ListedPlan(self.steps, 1, batch_at)


def _classify(
    table: Sequence[Bucket], extents: Integers
) -> tuple[Integers, list[dict[Shape, float]]]:
    """Each sample's class, and each class's choices."""
    frames = (np.minimum(extents[:, 0], MAX_FRAMES) + 7) // 8  # all that matters of their number
    keys = frames.astype(np.int64) << 48 | extents[:, 1].astype(np.int64) << 24 | extents[:, 2]
    distinct = np.unique(keys)
    classes: dict[tuple[tuple[Shape, float], ...], int] = {}
    numbers = []
    for key in distinct.tolist():
        extent = max(0, 8 * (key >> 48) - 7), key >> 24 & 0xFFFFFF, key & 0xFFFFFF
        numbers.append(classes.setdefault(tuple(choices(table, extent).items()), len(classes)))
    return np.array(numbers, np.int32)[np.searchsorted(distinct, keys)], list(map(dict, classes))


def _draw(weights: dict[Shape, float], size: int, *seed: object) -> dict[Shape, int]:
    """So many places in proportion to the weights, rounded at random."""
    edges = np.cumsum([0, *weights.values()])
    offset = uniform(np.zeros(1, np.int64), "buckets", *seed)[0]
    counts = np.diff(np.floor(edges / edges[-1] * size + offset).clip(max=size).astype(int))
    return dict(zip(weights, counts.tolist(), strict=True))


def _join_small(places: Sequence[tuple[Shape, int]], slots: int) -> dict[Shape, Shape]:
    """Where each shape's samples go: those too few for a step join a cheaper shape, if any."""
    counts: dict[Shape, int] = {}
    for shape, count in places:
        counts[shape] = counts.get(shape, 0) + count
    joined = {shape: shape for shape in counts}
    for shape in sorted(counts, key=lambda shape: (pixels(shape), shape), reverse=True):
        cheaper = [s for s in counts if 0 < pixels(s) < pixels(shape) and s[0] <= shape[0]]
        if counts[shape] < slots and cheaper:
            # The nearest aspect ratio, and of those the largest.
            ratio = shape[1] / shape[2]
            target = min(
                cheaper, key=lambda s: (round(abs(s[1] / s[2] - ratio) / 0.15), -pixels(s), s)
            )
            counts[target] += counts[shape]
            joined = {old: target if new == shape else new for old, new in joined.items()}
    return joined
