"""The order in which a rank reads a stream's pieces."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.plan import Ids, Sharding, Stream
from harness.loading.samplers.run_plan import stretch_of
from harness.loading.shuffle import order_of, shuffled, uniform

OPEN_SOURCES = 8  # forward-only sources that a rank reads side by side


class PiecePlan(NamedTuple):
    stream: Stream
    sharding: Sharding
    window: int  # pieces whose samples are shuffled together
    shuffle: bool

    @property
    def quota(self) -> int | None:
        """The samples that this rank may deliver in an epoch."""
        most = self.stream.max_samples
        return None if most is None else len(stretch_of(self.sharding, most))

    @property
    def steps(self) -> int | None:
        most = self.stream.max_samples
        return None if most is None else self.sharding.steps(most)

    def pieces(self, epoch: int) -> Ids:
        bounds, forward_only = self.stream.bounds, self.stream.forward_only
        if not self.shuffle:
            stretch = stretch_of(self.sharding, int(bounds[-1]))
            return np.arange(stretch.start, stretch.stop)
        seed = self.sharding.seed, epoch
        free = _pieces_of(bounds, np.flatnonzero(~forward_only))
        free = free[shuffled(len(free), "pieces", *seed)][
            self.sharding.rank :: self.sharding.world_size
        ]
        bound, times = self._forward_pieces(seed)
        pieces = np.concatenate([free, bound])
        return pieces[order_of(np.concatenate([np.arange(len(free)) / max(1, len(free)), times]))]

    def sample_order(self, samples: int, epoch: int, window: int) -> Ids:
        if not self.shuffle:
            return np.arange(samples)
        return shuffled(samples, "window", self.sharding.seed, epoch, self.sharding.rank, window)

    def _forward_pieces(self, seed: tuple[int, int]) -> tuple[Ids, NDArray[np.float64]]:
        """This rank's stretch of the shuffled sources, and when in the epoch each piece is due."""
        bounds, sources = self.stream.bounds, np.flatnonzero(self.stream.forward_only)
        pieces = _pieces_of(bounds, sources[order_of(uniform(sources, "sources", *seed))])
        stretch = stretch_of(self.sharding, len(pieces))
        pieces = pieces[stretch.start : stretch.stop]
        owners = np.searchsorted(bounds, pieces, side="right")
        lanes = np.cumsum(np.diff(owners, prepend=-1) != 0) % OPEN_SOURCES
        times = np.empty(len(pieces))
        for lane in range(OPEN_SOURCES):
            members = np.flatnonzero(lanes == lane)
            times[members] = (np.arange(len(members)) + 0.5) / max(1, len(members))
        return pieces, times


def _pieces_of(bounds: Ids, sources: Ids) -> Ids:
    counts = bounds[sources + 1] - bounds[sources]
    starts = bounds[sources] - (np.cumsum(counts) - counts)
    pieces: Ids = np.repeat(starts, counts) + np.arange(counts.sum())
    return pieces
