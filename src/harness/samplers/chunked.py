"""Shuffles runs, and interleaves many of them so that a batch still mixes many files."""

import numpy as np

from harness.contracts.plan import Catalog, Footprint, Ids, Plan, Share
from harness.contracts.shuffle import order_of, uniform
from harness.samplers.config import ChunkedConfig
from harness.samplers.run_plan import RunPlan, long_run


class Chunked:
    def __init__(self, config: ChunkedConfig, catalog: Catalog, share: Share) -> None:
        self._catalog, self._share, self._interleave = catalog, share, config.interleave
        run = long_run(catalog)
        self._window = run * config.interleave
        self.footprint = Footprint(run, min(self._window, -(-catalog.size // share.world_size)))

    def plan(self, epoch: int) -> Plan:
        return RunPlan(self._catalog, self._share, self._run_order(epoch), self._window, epoch)

    def _run_order(self, epoch: int) -> Ids:
        """Each file's runs, shuffled, at even intervals through the epoch.

        A plain shuffle would now and then fill a window from a handful of files.
        """
        sources, seed = self._catalog.run_sources, (self._share.seed, epoch)
        runs, counts = np.arange(len(sources)), np.bincount(sources)
        by_file = order_of((sources + 0.999 * uniform(runs, "runs", *seed)) / len(counts))
        turns = runs - (np.cumsum(counts) - counts)[sources]
        # With few files, each keeps its place in the rotation. With many, places vary freely.
        freedom = max(0.0, 1 - self._interleave / len(counts))
        places = (1 - freedom) * uniform(np.arange(len(counts)), "files", *seed)[sources]
        places += freedom * uniform(runs, "places", *seed)
        return by_file[order_of((turns + places) / counts[sources])]
