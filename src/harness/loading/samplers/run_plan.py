"""A plan that reads whole runs, one after another, and deals their samples out over a window.

The runs, in the order given, form one stream, of which each rank has an equal stretch. A sample
is delivered near its place in that stream, never further than `_reach` from it. So any step can
be worked out from its neighbourhood alone: planning costs little for each run and nothing for
each sample until it is due, and resuming costs the same at any position.
"""

from collections.abc import Iterator

import numpy as np

from harness.loading.plan import PADDING, Chunk, Ids, Locality, Sharding, Step
from harness.loading.shuffle import uniform

_GOLDEN = 0.6180339887498949
_SAMPLES_AT_ONCE = 4096


def long_run(locality: Locality) -> int:
    """The length of the run that holds a typical sample."""
    lengths = np.diff(locality.bounds)
    return -(-int(lengths @ lengths) // int(locality.bounds[-1]))


def stretch_of(sharding: Sharding, size: int) -> range:
    return range(
        *(size * rank // sharding.world_size for rank in (sharding.rank, sharding.rank + 1))
    )


class RunPlan:
    def __init__(
        self, chunks: Locality, sharding: Sharding, order: Ids, window: int, epoch: int
    ) -> None:
        self._sharding, self._window, self._epoch = sharding, window, epoch
        size = int(chunks.bounds[-1])
        self._steps, begin = sharding.steps(size), stretch_of(sharding, size).start
        self._count = min(len(stretch_of(sharding, size)), self._steps * sharding.batch_size)

        lengths = np.diff(chunks.bounds)[order]
        bounds = np.concatenate([[0], np.cumsum(lengths)]) - begin
        first = int(np.searchsorted(bounds, 0, side="right")) - 1
        last = int(np.searchsorted(bounds, self._count))
        # From here on a "place" counts from the start of this rank's stretch.
        self._bounds = bounds[first : last + 1].clip(0, self._count)
        self._id_offsets = chunks.bounds[order[first:last]] - bounds[first:last]
        self._reach = window + 2 * int(lengths.max())

    def walk(self, start: int) -> Iterator[Step]:
        size = self._sharding.batch_size
        consumed = self._places(start * size - 3 * self._reach, start * size)
        upcoming = self._places(start * size, start * size + 3 * self._reach)
        unread = int(self._run_at(upcoming.min())) if len(upcoming) else 0
        last_consumed = consumed.max(initial=-1)

        stride = -(-max(_SAMPLES_AT_ONCE, self._reach) // size)
        for first in range(start, self._steps, stride):
            places = self._places(first * size, (first + stride) * size)
            chunks = self._run_at(places)
            ids = np.full(min(stride, self._steps - first) * size, PADDING)
            ids[: len(places)] = places + self._id_offsets[chunks]
            for at in range(0, len(ids), size):
                needed = int(chunks[at : at + size].max(initial=-1)) + 1
                reads = []
                for chunk in range(unread, needed):
                    members = np.arange(self._bounds[chunk], self._bounds[chunk + 1])
                    if members[0] <= last_consumed:
                        members = np.setdiff1d(members, consumed)
                    if len(members):
                        reads.append(Chunk(members + self._id_offsets[chunk]))
                unread = max(unread, needed)
                yield Step(ids[at : at + size], reads)

    def _run_at(self, places: Ids) -> Ids:
        return np.searchsorted(self._bounds, places, side="right") - 1

    def _places(self, begin: int, end: int) -> Ids:
        """The places of the samples that are delivered from `begin` up to `end`."""
        begin, end = max(begin, 0), min(end, self._count)
        if begin >= end:
            return np.empty(0, np.int64)
        low = max(0, begin - self._reach)
        places = np.arange(low, min(end + self._reach, self._count))
        chunks = self._run_at(places)
        starts, ends = self._bounds[chunks], self._bounds[chunks + 1]
        # Steps of the golden ratio scatter a run's samples evenly over the window, out of order.
        phases = uniform(
            starts + self._id_offsets[chunks], "deal", self._sharding.seed, self._epoch
        )
        scatter = (phases + (places - starts) * _GOLDEN) % 1 - 0.5
        due = (starts + ends) / 2 + scatter * self._window
        # Folding at both ends keeps the first and the last batches as mixed as the others.
        due = self._count - np.abs(self._count - np.abs(due))
        return places[np.argsort(due, kind="stable")[begin - low : end - low]]
