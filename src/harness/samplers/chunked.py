"""Shuffles runs, and interleaves many of them so that a batch still mixes many files."""

import numpy as np

from harness.contracts.plan import Catalog, Ids, Plan, Share
from harness.contracts.shuffle import order_of, shuffled, uniform
from harness.samplers.config import ChunkedConfig
from harness.samplers.listed import every_wth, listed_footprint
from harness.samplers.run_plan import RunPlan, long_run


class Chunked:
    """A plain shuffle where the data has no locality."""

    def __init__(self, config: ChunkedConfig, catalog: Catalog, share: Share) -> None:
        self._catalog, self._share, self._interleave = catalog, share, config.interleave
        self.footprint, self.steps = listed_footprint(catalog, share), share.steps(catalog.size)
        if catalog.locality:
            run = long_run(catalog.locality)
            window = min(run * config.interleave, -(-catalog.size // share.world_size))
            self.footprint = self.footprint._replace(run=run, window=window)

    def plan(self, epoch: int) -> Plan:
        catalog, share = self._catalog, self._share
        if catalog.locality is None:
            return every_wth(shuffled(catalog.size, "samples", share.seed, epoch), catalog, share)
        order = self._run_order(catalog.locality.sources, epoch)
        window = self.footprint.run * self._interleave
        return RunPlan(catalog.locality, share, order, window, epoch)

    def _run_order(self, sources: Ids, epoch: int) -> Ids:
        """Each file's runs, shuffled, at even intervals through the epoch.

        A plain shuffle would now and then fill a window from a handful of files.
        """
        seed = self._share.seed, epoch
        runs, counts = np.arange(len(sources)), np.bincount(sources)
        by_file = order_of((sources + 0.999 * uniform(runs, "runs", *seed)) / len(counts))
        turns = runs - (np.cumsum(counts) - counts)[sources]
        # With few files, each keeps its place in the rotation. With many, places vary freely.
        freedom = max(0.0, 1 - self._interleave / len(counts))
        places = (1 - freedom) * uniform(np.arange(len(counts)), "files", *seed)[sources]
        places += freedom * uniform(runs, "places", *seed)
        return by_file[order_of((turns + places) / counts[sources])]
