"""In order, for evaluation. Each rank has one stretch of the ids."""

import numpy as np

from harness.contracts.plan import Catalog, Plan, Share
from harness.samplers.config import SamplerConfig
from harness.samplers.listed import in_order, listed_footprint
from harness.samplers.run_plan import RunPlan, long_run, stretch_of


class Sequential:
    def __init__(self, config: SamplerConfig, catalog: Catalog, share: Share) -> None:
        self._catalog, self._share = catalog, share
        self.footprint, self.steps = listed_footprint(catalog, share), share.steps(catalog.size)
        if catalog.locality:
            run = long_run(catalog.locality)
            self.footprint = self.footprint._replace(run=run, window=run)

    def plan(self, epoch: int) -> Plan:
        catalog, share = self._catalog, self._share
        if catalog.locality is None:
            return in_order(stretch_of(share, catalog.size), catalog, share)
        order = np.arange(len(catalog.locality.sources))
        return RunPlan(catalog.locality, share, order, window=0, epoch=epoch)
