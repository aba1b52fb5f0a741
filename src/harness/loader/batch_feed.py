"""Handing on batches that the workers have collated."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from harness.contracts.plan import PADDING, Run, Step
from harness.contracts.workload import Block
from harness.loader.feeds import PlannedFeed
from harness.system import usage


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    with usage.stage("main_transfer"):
        return tree_map_only(torch.Tensor, lambda own: own.to(device, non_blocking=True), batch)


class BatchFeed(PlannedFeed):
    """We can't pad a batch of the user's making, so it holds only its real samples."""

    def _walk(self, epoch: int, start: int) -> Iterator[Step]:
        for step in super()._walk(epoch, start):
            yield step._replace(runs=[Run(step.ids)])

    def _unpack(self, block: Block) -> dict[int, Any]:
        return {0: block}

    def _batch(self, step: Step, window: dict[int, Any]) -> tuple[Any, ...]:
        block = window.pop(0)
        batch, marks = block.arrays["batch"]
        batch = to_device(batch, self.device)
        if isinstance(batch, MutableMapping) and "sample_id" not in batch:
            batch["sample_id"] = torch.tensor(block.ids.tolist() or [PADDING])
        ids = np.where(np.isin(step.ids, block.ids), step.ids, PADDING)
        return batch, ids, {"cost": len(block.ids)}, None, marks
