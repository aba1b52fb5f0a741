"""Cutting a backend's blocks into batches."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from harness.contracts.backend import Backend, NativeReader
from harness.contracts.plan import PADDING, Ids, Sampler, Shape
from harness.contracts.workload import Tally, Tensors, Workload, source_of
from harness.data.config import DataConfig


class Delivery(NamedTuple):
    batch: Tensors
    tally: Tally
    skipped: dict[int, str]  # planned ids that became padding, and why
    bookmark: Any = None  # what a native reader needs in order to resume after this batch


class Feed(Protocol):
    @property
    def steps(self) -> int: ...

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        """The batches of an epoch from step `start` on."""

    def planned(self, epoch: int, start: int, count: int) -> list[Ids] | None:
        """The ids that each of `count` steps should deliver, or None where there is no plan."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class PlannedFeed:
    workload: Workload
    data: DataConfig
    sampler: Sampler
    backend: Backend
    device: torch.device

    @property
    def steps(self) -> int:
        return self.sampler.steps

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        steps, ahead = tee(self.sampler.plan(epoch).walk(start))
        window: dict[int, Tensors] = {}
        failed: dict[int, str] = {}
        with closing(self.backend.blocks(run for step in ahead for run in step.runs)) as blocks:
            for step in steps:
                for _ in step.runs:
                    block = next(blocks)
                    bad = {
                        source_of(self.workload, id_): why for id_, why in block.failures.items()
                    }
                    self.data.tolerate(bad)
                    failed |= block.failures
                    window.update(block.samples())
                skipped = {
                    id_: failed.pop(id_) for id_ in step.ids.ravel().tolist() if id_ in failed
                }
                ids = np.where(np.isin(step.ids, list(skipped)), PADDING, step.ids)
                samples = [
                    None if id_ == PADDING else window.pop(id_) for id_ in ids.ravel().tolist()
                ]
                yield Delivery(*_cut(self.workload, ids, samples, step.shape, self.device), skipped)

    def planned(self, epoch: int, start: int, count: int) -> list[Ids] | None:
        return [step.ids for step in islice(self.sampler.plan(epoch).walk(start), count)]

    def close(self) -> None:
        self.backend.close()


@dataclass(frozen=True)
class NativeFeed:
    workload: Workload
    reader: NativeReader
    device: torch.device

    @property
    def steps(self) -> int:
        return self.reader.steps

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        for block, after in self.reader.batches(epoch, start, bookmark):
            samples = [None if id_ == PADDING else sample for id_, sample in block.samples()]
            yield Delivery(*_cut(self.workload, block.ids, samples, None, self.device), {}, after)

    def planned(self, epoch: int, start: int, count: int) -> list[Ids] | None:
        return None

    def close(self) -> None:
        self.reader.close()


def _cut(
    workload: Workload,
    ids: Ids,
    samples: list[Tensors | None],
    shape: Shape | None,
    device: torch.device,
) -> tuple[Tensors, Tally]:
    width = ids.size // len(ids)
    slots = [samples[first : first + width] for first in range(0, ids.size, width)]
    batch, tally = workload.collate(slots, shape, device)
    # Ids stay on the host: reading them must not make the caller wait for the GPU.
    return batch | {"sample_id": torch.from_numpy(ids)}, tally
