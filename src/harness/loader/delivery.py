"""What a feed hands to the loader, and what every feed does with a block on arrival."""

from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, Protocol

from harness.contracts.backend import Engine
from harness.contracts.plan import Ids
from harness.contracts.workload import Block, Reader, Tally
from harness.data.config import DataConfig
from harness.system import usage


class Delivery(NamedTuple):
    batch: Any
    ids: Ids
    tally: Tally
    bookmark: Any = None  # what the feed needs, beside the step, to resume after this batch
    marks: Any = None  # what a probe saw of a user's batch


class Feed(Protocol):
    backend: Engine
    failed: set[int]  # planned ids that became padding
    skipped: dict[str, str]  # the files, rows and lines found bad so far, and why

    @property
    def steps(self) -> int | None:
        """In an epoch, where that is known."""

    def deliveries(self, epoch: int, start: int, bookmark: Any) -> Generator[Delivery, None, None]:
        """The batches of an epoch from step `start` on."""

    def planned(self, epoch: int, start: int) -> Iterator[Ids] | None:
        """The ids that each step from `start` on should deliver, or None where there is no plan."""
        return None


class Intake:
    """Applies `data.on_error` to blocks, and passes what they used on to the next delivery."""

    def __init__(self, reader: Reader, data: DataConfig, skipped: dict[str, str]) -> None:
        self._reader, self._data, self._skipped = reader, data, skipped
        self._usage: Counter[str] = Counter()

    def admit(self, block: Block) -> Block:
        if block.error:
            raise block.error
        bad = {self._reader.source(id_): why for id_, why in block.failures.items()}
        self._skipped |= self._data.tolerate(bad | dict(block.flaws))
        self._usage.update(block.usage)
        return block

    def deliver(self, batch: Any, ids: Ids, tally: Tally, *rest: Any) -> Delivery:
        self._usage.update(usage.drain())
        used, self._usage = dict(self._usage), Counter()
        return Delivery(batch, ids, tally | used, *rest)
