"""What a feed hands to the loader, and what every feed does with a block on arrival."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from harness.loading.backends.interface import BackendBase
from harness.loading.data.config import DataConfig
from harness.loading.plan import Ids
from harness.loading.workload import Block, Counters, Workload
from harness.system import usage


class Delivery(NamedTuple):
    batch: Any
    ids: Ids
    counters: Counters
    bookmark: Any = None  # what the feed needs, beside the step, to resume after this batch
    marks: Any = None  # what a probe saw of a user's batch


@dataclass
class Batcher(ABC):
    workload: Workload
    data: DataConfig
    backend: BackendBase
    device: torch.device
    # Planned ids that became padding; and the files, rows and lines found bad so far, with why.
    failed: set[int] = field(default_factory=set, init=False)
    skipped: dict[str, str] = field(default_factory=dict, init=False)

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """In an epoch, where that is known."""

    @abstractmethod
    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        """The batches of an epoch from step `start` on."""

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        """The ids that each step from `start` on should deliver, or None where there is no plan."""
        return None


class Intake:
    """Applies `data.on_error` to blocks, and passes what they used on to the next delivery."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._usage: Counter[str] = Counter()

    def admit(self, block: Block) -> Block:
        if block.error:
            raise block.error
        bad = {self._batcher.workload.source(id_): why for id_, why in block.failures.items()}
        self._batcher.skipped |= self._batcher.data.tolerate(bad | dict(block.flaws))
        self._usage.update(block.usage)
        return block

    def deliver(self, batch: Any, ids: Ids, counters: Counters, *rest: Any) -> Delivery:
        self._usage.update(usage.drain())
        used, self._usage = dict(self._usage), Counter()
        return Delivery(batch, ids, counters | used, *rest)
