"""Cutting a backend's blocks into batches, sample by sample."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import tee
from typing import Any

import numpy as np
import torch

from harness.contracts.backend import Backend, NativeReader
from harness.contracts.plan import PADDING, Ids, Sampler, Shape, Step
from harness.contracts.workload import Block, SampleWorkload, Tally, Tensors
from harness.loader.delivery import Delivery, Feed, Intake
from harness.system import usage


@dataclass
class PlannedFeed(Feed):
    workload: SampleWorkload
    sampler: Sampler
    backend: Backend

    @property
    def steps(self) -> int:
        return self.sampler.steps

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        steps, ahead = tee(self._walk(epoch, start))
        runs = (run._replace(epoch=epoch) for step in ahead for run in step.runs)
        intake, window = Intake(self), dict[int, Any]()
        with closing(self.backend.blocks(runs)) as blocks:
            for step in steps:
                for _ in step.runs:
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
class NativeFeed(Feed):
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
) -> tuple[Tensors, Ids, Tally]:
    width = ids.size // len(ids)
    slots = [samples[first : first + width] for first in range(0, ids.size, width)]
    with usage.stage("main_collate"):
        batch, tally = workload.collate(slots, shape, device)
    return with_ids(batch, ids), ids, tally


def with_ids(batch: Tensors, ids: Ids) -> Tensors:
    # Ids stay on the host: reading them must not make the caller wait for the GPU.
    return batch | {"sample_id": torch.from_numpy(ids.copy())}
