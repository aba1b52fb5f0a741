"""Shuffles runs, and interleaves many of them so that a batch still mixes many files."""

import numpy as np

from harness.loading.plan import Catalog, Ids, Plan, Sharding
from harness.loading.samplers.config import ChunkedConfig
from harness.loading.samplers.listed import every_wth, listed_footprint
from harness.loading.samplers.run_plan import RunPlan, long_run
from harness.loading.shuffle import order_of, shuffled, uniform


class Chunked:
    """A plain shuffle where the data has no locality."""

    def __init__(self, config: ChunkedConfig, catalog: Catalog, sharding: Sharding) -> None:
        self._catalog, self._sharding, self._interleave = catalog, sharding, config.interleave
        self.footprint, self.steps = (
            listed_footprint(catalog, sharding),
            sharding.steps(catalog.size),
        )
        if catalog.locality:
            chunk = long_run(catalog.locality)
            window = min(chunk * config.interleave, -(-catalog.size // sharding.world_size))
            self.footprint = self.footprint._replace(chunk=chunk, window=window)

    def plan(self, epoch: int) -> Plan:
        catalog, sharding = self._catalog, self._sharding
        if catalog.locality is None:
            return every_wth(
                shuffled(catalog.size, "samples", sharding.seed, epoch), catalog, sharding
            )
        order = self._run_order(catalog.locality.sources, epoch)
        window = self.footprint.chunk * self._interleave
        return RunPlan(catalog.locality, sharding, order, window, epoch)

    def _run_order(self, sources: Ids, epoch: int) -> Ids:
        """Each file's runs, shuffled, at even intervals through the epoch.

        A plain shuffle would now and then fill a window from a handful of files.
        """
        seed = self._sharding.seed, epoch
        chunks, counts = np.arange(len(sources)), np.bincount(sources)
        by_file = order_of((sources + 0.999 * uniform(chunks, "runs", *seed)) / len(counts))
        turns = chunks - (np.cumsum(counts) - counts)[sources]
        # With few files, each keeps its place in the rotation. With many, places vary freely.
        freedom = max(0.0, 1 - self._interleave / len(counts))
        places = (1 - freedom) * uniform(np.arange(len(counts)), "files", *seed)[sources]
        places += freedom * uniform(chunks, "places", *seed)
        return by_file[order_of((turns + places) / counts[sources])]
