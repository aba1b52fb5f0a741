"""`sampler=chunked`, the default: a shuffle that keeps reading cheap."""

import numpy as np

from harness.loading.plan import Catalog, Ids, Owed, Plan, Sharding
from harness.loading.samplers.config import ChunkedConfig
from harness.loading.samplers.listed import listed_footprint, owed_round_robin, round_robin_plan
from harness.loading.samplers.window_plan import WindowPlan, owed_by_windows, typical_chunk_size
from harness.loading.shuffle import order_of, shuffled, uniform


class Chunked:
    """A sampler that shuffles whole chunks, and interleaves many so that a batch mixes many files.

    Where the data has no locality, it is a plain shuffle of the samples.
    """

    def __init__(self, config: ChunkedConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog = catalog
        self._sharding = sharding
        self._interleave = config.interleave
        self.steps = sharding.steps(catalog.size)
        self.footprint = listed_footprint(catalog, sharding)
        if catalog.locality:
            chunk_size = typical_chunk_size(catalog.locality)
            rank_samples = -(-catalog.size // sharding.world_size)
            window = min(chunk_size * config.interleave, rank_samples)
            self.footprint = self.footprint._replace(chunk=chunk_size, window=window)

    def plan(self, epoch: int) -> Plan:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is None:
            return round_robin_plan(self._sample_order(epoch), catalog, sharding)
        chunk_order = self._chunk_order(catalog.locality.sources, epoch)
        return WindowPlan(catalog.locality, sharding, chunk_order, self._window, epoch)

    def owed(self, epoch: int, step: int) -> Owed:
        locality, sharding = self._catalog.locality, self._sharding
        if locality is None:
            return owed_round_robin(self._sample_order(epoch), sharding, step)
        chunk_order = self._chunk_order(locality.sources, epoch)
        return owed_by_windows(locality, sharding, chunk_order, self._window, epoch, step)

    @property
    def _window(self) -> int:
        return self.footprint.chunk * self._interleave

    def _sample_order(self, epoch: int) -> Ids:
        return shuffled(self._catalog.size, "samples", self._sharding.seed, epoch)

    def _chunk_order(self, sources: Ids, epoch: int) -> Ids:
        """Return the order of the chunks: each file's shuffled, and spread evenly over the epoch.

        A plain shuffle would now and then fill a window from a handful of files.
        """
        seed = self._sharding.seed, epoch
        chunks = np.arange(len(sources))
        file_chunks = np.bincount(sources)
        files = len(file_chunks)
        shuffled_in_file = order_of((sources + 0.999 * uniform(chunks, "runs", *seed)) / files)
        # A file of n chunks cuts the epoch into n turns, and has one chunk somewhere in each.
        turns = chunks - (np.cumsum(file_chunks) - file_chunks)[sources]
        # With few files, each keeps its place in every turn. With many, places vary freely.
        freedom = max(0.0, 1 - self._interleave / files)
        places = (1 - freedom) * uniform(np.arange(files), "files", *seed)[sources]
        places += freedom * uniform(chunks, "places", *seed)
        return shuffled_in_file[order_of((turns + places) / file_chunks[sources])]
