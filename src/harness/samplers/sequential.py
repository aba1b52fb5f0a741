"""In order, for evaluation. Each rank has one stretch of the ids."""

import numpy as np

from harness.contracts.plan import Catalog, Footprint, Plan, Share
from harness.samplers.config import SamplerConfig
from harness.samplers.run_plan import RunPlan, long_run


class Sequential:
    def __init__(self, config: SamplerConfig, catalog: Catalog, share: Share) -> None:
        self._catalog, self._share = catalog, share
        run = long_run(catalog)
        self.footprint = Footprint(run, window=run)

    def plan(self, epoch: int) -> Plan:
        order = np.arange(len(self._catalog.run_sources))
        return RunPlan(self._catalog, self._share, order, window=0, epoch=epoch)
