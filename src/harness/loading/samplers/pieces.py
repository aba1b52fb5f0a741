"""The plan for a stream: the order in which a rank reads pieces, and shuffles their samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.plan import Ids, Sharding, Stream
from harness.loading.shuffle import order_of, shuffled, uniform

OPEN_SOURCES = 8  # how many forward-only files a rank reads side by side


class Window(NamedTuple):
    """Pieces whose samples are shuffled together. It keeps its shuffle if another rank gets it."""

    pieces: Ids
    rank: int  # that had it first
    number: int  # among that rank's windows
    offset: int = 0  # samples of it that a job of another shape has delivered


class PiecePlan(NamedTuple):
    """One rank's way through a stream, in any epoch.

    Unlike a `Plan` it can't list each step's ids, which are known only once the pieces are read.
    """

    stream: Stream
    sharding: Sharding
    window: int  # the number of pieces whose samples are shuffled together
    shuffle: bool

    @property
    def quota(self) -> int | None:
        """The most samples that this rank may deliver in an epoch, or None without a limit."""
        limit = self.stream.max_samples
        return None if limit is None else len(self.sharding.rank_range(limit))

    @property
    def steps(self) -> int | None:
        """The number of steps in an epoch, which is known only under `data.max_samples`."""
        limit = self.stream.max_samples
        return None if limit is None else self.sharding.steps(limit)

    def pieces(self, epoch: int) -> Ids:
        """Return this rank's pieces, in the order in which to read them."""
        if not self.shuffle:
            part = self.sharding.rank_range(int(self.stream.bounds[-1]))
            return np.arange(part.start, part.stop)
        seekable, seekable_times = self._seekable_pieces(epoch)
        forward, forward_times = self._forward_only_pieces(epoch)
        order = order_of(np.concatenate([seekable_times, forward_times]))
        return np.concatenate([seekable, forward])[order]

    def windows(self, epoch: int, earlier: Sequence[Any] = ()) -> list[Window]:
        """Return this rank's windows. See resizing.py for `earlier`.

        Each of its entries has, for each rank of an earlier job, a window's place and an offset.
        """
        rank, world_size = self.sharding.rank, self.sharding.world_size
        if not earlier:
            pieces, size = self.pieces(epoch), self.window
            starts = range(0, len(pieces), size)
            return [Window(pieces[at : at + size], rank, at // size) for at in starts]
        shapes = (
            replace(self.sharding, rank=r, world_size=len(earlier[0]))
            for r in range(len(earlier[0]))
        )
        by_rank = [self._replace(sharding=shape).windows(epoch) for shape in shapes]
        for places, ranks in zip(earlier, [*map(len, earlier[1:]), world_size], strict=True):
            owed: list[tuple[int, Window]] = []
            for windows, (at, offset) in zip(by_rank, places, strict=True):
                begun = [w._replace(offset=max(offset, w.offset)) for w in windows[at : at + 1]]
                owed += enumerate([*begun, *windows[at + 1 :]])
            in_turn = [window for _, window in sorted(owed, key=lambda pair: pair[0])]
            by_rank = [in_turn[r::ranks] for r in range(ranks)]
        return by_rank[rank]

    def sample_order(self, samples: int, epoch: int, window: Window) -> Ids:
        """Return the order in which to deliver the samples of a window."""
        if not self.shuffle:
            return np.arange(samples)
        return shuffled(samples, "window", self.sharding.seed, epoch, window.rank, window.number)

    def _seekable_pieces(self, epoch: int) -> tuple[Ids, NDArray[np.float64]]:
        """Return this rank's pieces of files that can be read in any order, and when each is due.

        A time is a fraction of the epoch.
        """
        sharding = self.sharding
        pieces = _pieces_of(self.stream.bounds, np.flatnonzero(~self.stream.forward_only))
        pieces = pieces[shuffled(len(pieces), "pieces", sharding.seed, epoch)]
        pieces = pieces[sharding.rank :: sharding.world_size]
        return pieces, np.arange(len(pieces)) / max(1, len(pieces))

    def _forward_only_pieces(self, epoch: int) -> tuple[Ids, NDArray[np.float64]]:
        """Return this rank's pieces of forward-only files, and when in the epoch each is due.

        The files are shuffled, but each one's pieces stay in order. The files are dealt into lanes,
        which all last the whole epoch and each have one file open at a time.
        """
        bounds, files = self.stream.bounds, np.flatnonzero(self.stream.forward_only)
        files = files[order_of(uniform(files, "sources", self.sharding.seed, epoch))]
        pieces = _pieces_of(bounds, files)
        part = self.sharding.rank_range(len(pieces))
        pieces = pieces[part.start : part.stop]
        starts_a_file = np.diff(np.searchsorted(bounds, pieces, side="right"), prepend=-1) != 0
        lanes = np.cumsum(starts_a_file) % OPEN_SOURCES
        times = np.empty(len(pieces))
        for lane in range(OPEN_SOURCES):
            members = np.flatnonzero(lanes == lane)
            times[members] = (np.arange(len(members)) + 0.5) / max(1, len(members))
        return pieces, times


def _pieces_of(bounds: Ids, files: Ids) -> Ids:
    """Return all the pieces of these files, file after file."""
    counts = bounds[files + 1] - bounds[files]
    offsets = bounds[files] - (np.cumsum(counts) - counts)
    pieces: Ids = np.repeat(offsets, counts) + np.arange(counts.sum())
    return pieces
