"""A full permutation, every W-th id to each rank: the order of torch's DistributedSampler."""

import torch

from harness.contracts.plan import Catalog, Plan, Share
from harness.samplers.config import SamplerConfig
from harness.samplers.listed import every_wth, listed_footprint


class Distributed:
    def __init__(self, config: SamplerConfig, catalog: Catalog, share: Share) -> None:
        self._catalog, self._share = catalog, share
        self.footprint, self.steps = listed_footprint(catalog, share), share.steps(catalog.size)

    def plan(self, epoch: int) -> Plan:
        generator = torch.Generator().manual_seed(self._share.seed + epoch)
        order = torch.randperm(self._catalog.size, generator=generator, device="cpu").numpy()
        return every_wth(order, self._catalog, self._share)
