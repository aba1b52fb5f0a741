"""Cutting a backend's blocks into batches."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from harness.contracts.backend import Backend, NativeReader
from harness.contracts.plan import PADDING, Ids, Sampler
from harness.contracts.workload import Block, Tensors, Workload
from harness.data.config import DataConfig


class Delivery(NamedTuple):
    batch: Tensors
    skipped: dict[int, str]  # planned ids that became padding, and why
    bookmark: Any = None  # what a native reader needs in order to resume after this batch


class Feed(Protocol):
    @property
    def steps(self) -> int: ...

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        """The batches of an epoch from step `start` on."""

    def planned(self, epoch: int, start: int, count: int) -> Ids | None:
        """The ids that `count` steps should deliver, or None where there is no plan."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class PlannedFeed:
    workload: Workload
    data: DataConfig
    sampler: Sampler
    backend: Backend
    device: torch.device
    steps: int

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        steps, ahead = tee(self.sampler.plan(epoch).walk(start))
        window: dict[int, Tensors] = {}
        failed: dict[int, str] = {}
        with closing(self.backend.blocks(run for step in ahead for run in step.runs)) as blocks:
            for step in steps:
                for _ in step.runs:
                    block = next(blocks)
                    if block.failure:
                        path = self.workload.describe(int(block.ids[0]))["path"]
                        self.data.tolerate({path: block.failure})
                        failed |= dict.fromkeys(block.ids.tolist(), block.failure)
                    else:
                        window.update(_rows(block))
                planned = step.ids.tolist()
                skipped = {id_: failed.pop(id_) for id_ in planned if id_ in failed}
                ids = [PADDING if id_ in skipped else id_ for id_ in planned]
                rows = [None if id_ == PADDING else window.pop(id_) for id_ in ids]
                yield Delivery(_batch(self.workload, ids, rows, self.device), skipped)

    def planned(self, epoch: int, start: int, count: int) -> Ids | None:
        return np.stack([step.ids for step in islice(self.sampler.plan(epoch).walk(start), count)])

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
            rows = [None if id_ == PADDING else row for id_, row in _rows(block)]
            yield Delivery(_batch(self.workload, block.ids.tolist(), rows, self.device), {}, after)

    def planned(self, epoch: int, start: int, count: int) -> Ids | None:
        return None

    def close(self) -> None:
        self.reader.close()


def _rows(block: Block) -> Iterator[tuple[int, Tensors]]:
    for row, id_ in enumerate(block.ids.tolist()):
        yield id_, {name: array[row] for name, array in block.arrays.items()}


def _batch(
    workload: Workload, ids: list[int], rows: list[Tensors | None], device: torch.device
) -> Tensors:
    # Ids stay on the host: reading them must not make the caller wait for the GPU.
    return workload.collate(rows, device) | {"sample_id": torch.from_numpy(np.array(ids, np.int64))}
