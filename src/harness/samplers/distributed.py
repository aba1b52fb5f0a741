"""A full permutation, every W-th id to each rank: the order of torch's DistributedSampler."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from harness.contracts.plan import PADDING, Catalog, Footprint, Ids, Plan, Share, Step
from harness.samplers.config import SamplerConfig


class Distributed:
    def __init__(self, config: SamplerConfig, catalog: Catalog, share: Share) -> None:
        self._size, self._share = catalog.size, share
        self.footprint = Footprint(run=1, window=0)

    def plan(self, epoch: int) -> Plan:
        share = self._share
        generator = torch.Generator().manual_seed(share.seed + epoch)
        order = torch.randperm(self._size, generator=generator, device="cpu").numpy()
        batches = np.full((share.steps(self._size), share.batch_size), PADDING)
        mine = order[share.rank :: share.world_size][: batches.size]
        batches.flat[: len(mine)] = mine
        return _OneByOne(batches)


@dataclass(frozen=True)
class _OneByOne:
    batches: Ids

    def walk(self, start: int) -> Iterator[Step]:
        for ids in self.batches[start:]:
            yield Step(ids, list(ids[ids != PADDING, None]))
