"""Cutting a backend's blocks into batches, sample by sample."""

from collections import Counter
from collections.abc import Generator, Iterator, MutableMapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from harness.loading.backends.interface import Backend, NativeReader
from harness.loading.batchers.base import Batcher, Delivery, Intake
from harness.loading.plan import PADDING, Chunk, Ids, Sampler, Shape, Step
from harness.loading.workload import Block, Counters, SampleWorkload, Tensors
from harness.system import usage


@dataclass
class PlannedBatcher(Batcher):
    workload: SampleWorkload
    sampler: Sampler
    backend: Backend

    @property
    def steps(self) -> int:
        return self.sampler.steps

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        steps, ahead = tee(self._walk(epoch, start))
        chunks = (chunk._replace(epoch=epoch) for step in ahead for chunk in step.chunks)
        intake, window = Intake(self), dict[int, Any]()
        with closing(self.backend.blocks(chunks)) as blocks:
            for step in steps:
                for _ in step.chunks:
                    block = intake.admit(next(blocks))
                    usage.count("samples_read", len(block.ids))
                    self.failed.update(block.failures)
                    window.update(self._unpack(block))
                yield intake.deliver(*self._batch(step, window))

    def _walk(self, epoch: int, start: int) -> Iterator[Step]:
        return self.sampler.plan(epoch).walk(start)

    def _unpack(self, block: Block) -> dict[int, Any]:
        return dict(block.samples()) | dict.fromkeys(block.failures)

    def _batch(self, step: Step, window: dict[int, Any]) -> tuple[Any, ...]:
        samples = [None if id_ == PADDING else window.pop(id_) for id_ in step.ids.ravel().tolist()]
        absent = np.array([sample is None for sample in samples]).reshape(step.ids.shape)
        ids = np.where(absent, PADDING, step.ids)
        return _cut(self.workload, ids, samples, step.shape, self.device)

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        return (step.ids.ravel() for step in self.sampler.plan(epoch).walk(start))


@dataclass
class NativeBatcher(Batcher):
    workload: SampleWorkload
    backend: NativeReader
    skipped_in: Counter[int] = field(default_factory=Counter)  # samples, by epoch

    @property
    def steps(self) -> int:
        return self.backend.steps

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        intake = Intake(self)
        self.skipped_in[epoch] = 0
        for block, after in self.backend.batches(epoch, start, bookmark):
            intake.admit(block)
            usage.count("samples_read", len(block.ids))
            bad = np.isin(block.ids, list(block.failures))
            self.skipped_in[epoch] += int(bad.sum())
            block.ids[bad] = PADDING
            samples = [None if id_ == PADDING else sample for id_, sample in block.samples()]
            yield intake.deliver(*_cut(self.workload, block.ids, samples, None, self.device), after)


def _cut(
    workload: SampleWorkload,
    ids: Ids,
    samples: list[Tensors | None],
    shape: Shape | None,
    device: torch.device,
) -> tuple[Tensors, Ids, Counters]:
    width = ids.size // len(ids)
    slots = [samples[first : first + width] for first in range(0, ids.size, width)]
    with usage.stage("main_collate"):
        batch, counters = workload.collate(slots, shape, device)
    return with_ids(batch, ids), ids, counters


def with_ids(batch: Tensors, ids: Ids) -> Tensors:
    # Ids stay on the host: reading them must not make the caller wait for the GPU.
    return batch | {"sample_id": torch.from_numpy(ids.copy())}


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    with usage.stage("main_transfer"):
        return tree_map_only(torch.Tensor, lambda own: own.to(device, non_blocking=True), batch)


class CollatedBatcher(PlannedBatcher):
    """We can't pad a batch of the user's making, so it holds only its real samples."""

    def _walk(self, epoch: int, start: int) -> Iterator[Step]:
        for step in super()._walk(epoch, start):
            yield step._replace(chunks=[Chunk(step.ids)])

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
