"""A plan that reads whole chunks, one after another, and spreads their samples over a window.

The chunks, in the order given, form one sequence of samples, of which each rank has an equal part.
A sample's position counts from the start of that part. It is delivered near its position, never
further than `_reach` from it. So any step can be worked out from its neighbourhood alone: planning
costs little for each chunk and nothing for each sample until it is due, and resuming costs the
same at any step.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.loading.plan import PADDING, Chunk, Ids, Locality, Owed, Sharding, Step
from harness.loading.shuffle import uniform

_GOLDEN = 0.6180339887498949
_SAMPLES_AT_ONCE = 4096


def typical_chunk_size(locality: Locality) -> int:
    """Return the length of the chunk that holds a typical sample, so long chunks count more."""
    lengths = np.diff(locality.bounds)
    return -(-int(lengths @ lengths) // int(locality.bounds[-1]))


class _Sequence(NamedTuple):
    """The chunks in the order in which they are read, which all ranks share."""

    bounds: Ids  # of the chunks, as positions in the whole sequence
    longest: int

    @classmethod
    def of(cls, locality: Locality, order: Ids) -> "_Sequence":
        lengths = np.diff(locality.bounds)[order]
        return cls(np.concatenate([[0], np.cumsum(lengths)]), int(lengths.max()))


def owed_by_windows(
    locality: Locality, sharding: Sharding, order: Ids, window: int, epoch: int, step: int
) -> Owed:
    """Return what the `WindowPlan`s of all ranks hold from this step on, chunk by chunk."""
    sequence = _Sequence.of(locality, order)
    ids, lengths = [], []
    for rank in range(sharding.world_size):
        plan = WindowPlan(locality, replace(sharding, rank=rank), order, window, epoch, sequence)
        rank_ids, rank_lengths = plan.owed(step)
        ids.append(rank_ids)
        lengths.append(rank_lengths)
    return Owed(np.concatenate(ids), np.cumsum(np.concatenate([[0], *lengths])), window=window)


class WindowPlan:
    """A plan that reads the chunks of `locality` in `order`, and mixes `window` samples at a time.

    With a window of 0, samples are delivered in the order in which they are read.
    """

    def __init__(
        self,
        locality: Locality,
        sharding: Sharding,
        order: Ids,
        window: int,
        epoch: int,
        sequence: _Sequence | None = None,
    ) -> None:
        self._sharding = sharding
        self._window = window
        self._epoch = epoch
        size = int(locality.bounds[-1])
        part = sharding.rank_range(size)
        self.steps = sharding.steps(size)
        self._samples = min(len(part), self.steps * sharding.batch_size)

        # Keep only the chunks that overlap this rank's part, and number them from 0.
        sequence = sequence or _Sequence.of(locality, order)
        first = int(np.searchsorted(sequence.bounds, part.start, side="right")) - 1
        last = int(np.searchsorted(sequence.bounds, part.start + self._samples))
        bounds = sequence.bounds[first : last + 1] - part.start
        self._bounds = bounds.clip(0, self._samples)
        # A sample's id is its position plus its chunk's offset.
        self._id_offsets = locality.bounds[order[first:last]] - bounds[:-1]
        self._reach = window + 2 * sequence.longest

    def owed(self, step: int) -> tuple[Ids, Ids]:
        """Return the ids from this step on, in the order read, and how many each chunk has."""
        done = min(step * self._sharding.batch_size, self._samples)
        first = max(0, done - self._reach)  # all before it have been delivered
        is_owed = np.ones(self._samples - first, bool)
        recent = self._positions(done - 3 * self._reach, done)
        is_owed[recent[recent >= first] - first] = False
        positions = first + np.flatnonzero(is_owed)
        lengths = np.diff(np.searchsorted(positions, self._bounds))
        return positions + np.repeat(self._id_offsets, lengths), lengths[lengths > 0]

    def walk(self, start: int) -> Iterator[Step]:
        size = self._sharding.batch_size
        # When resuming, the chunks around `start` have been delivered in part. Only the rest of
        # each is read.
        delivered = self._positions(start * size - 3 * self._reach, start * size)
        last_delivered = delivered.max(initial=-1)
        upcoming = self._positions(start * size, start * size + 3 * self._reach)
        first_unread = int(self._chunk_at(upcoming.min())) if len(upcoming) else 0

        steps_at_once = -(-max(_SAMPLES_AT_ONCE, self._reach) // size)
        for first_step in range(start, self.steps, steps_at_once):
            positions = self._positions(first_step * size, (first_step + steps_at_once) * size)
            chunks = self._chunk_at(positions)
            ids = np.full(min(steps_at_once, self.steps - first_step) * size, PADDING)
            ids[: len(positions)] = positions + self._id_offsets[chunks]
            for at in range(0, len(ids), size):
                needed = int(chunks[at : at + size].max(initial=-1)) + 1
                to_read = []
                for chunk in range(first_unread, needed):
                    members = np.arange(self._bounds[chunk], self._bounds[chunk + 1])
                    if members[0] <= last_delivered:
                        members = np.setdiff1d(members, delivered)
                    if len(members):
                        to_read.append(Chunk(members + self._id_offsets[chunk]))
                first_unread = max(first_unread, needed)
                yield Step(ids[at : at + size], to_read)

    def _chunk_at(self, positions: Ids) -> Ids:
        return np.searchsorted(self._bounds, positions, side="right") - 1

    def _positions(self, begin: int, end: int) -> Ids:
        """Return the positions of the samples that are delivered as numbers `begin` up to `end`."""
        begin, end = max(begin, 0), min(end, self._samples)
        if begin >= end:
            return np.empty(0, np.int64)
        low = max(0, begin - self._reach)
        positions = np.arange(low, min(end + self._reach, self._samples))
        chunks = self._chunk_at(positions)
        starts, ends = self._bounds[chunks], self._bounds[chunks + 1]
        # Steps of the golden ratio scatter a chunk's samples evenly over the window, out of order.
        first_ids = starts + self._id_offsets[chunks]
        phases = uniform(first_ids, "deal", self._sharding.seed, self._epoch)
        scatter = (phases + (positions - starts) * _GOLDEN) % 1 - 0.5
        due = (starts + ends) / 2 + scatter * self._window
        # Folding at both ends keeps the first and the last batches as mixed as the others.
        due = self._samples - np.abs(self._samples - np.abs(due))
        return positions[np.argsort(due, kind="stable")[begin - low : end - low]]
