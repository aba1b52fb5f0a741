"""Filling ledgers: from a loader that runs, or from its plan alone."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.loading.plan import PADDING, Ids, Integers
from harness.loading.record import BatchRecord
from harness.tasks.audit.ledger import EpochLog


@dataclass(frozen=True)
class Clock:
    """The audit's time. Asking it also shows that the process is alive."""

    deadline: float
    beat: Callable[[], None] = lambda: None

    def is_up(self) -> bool:
        self.beat()
        return time.time() > self.deadline

    def share(self, part: float) -> "Clock":
        """That part of the time that is left."""
        return Clock(time.time() + part * (self.deadline - time.time()), self.beat)


class Recorder:
    def __init__(
        self, adapter: LoaderAdapter, rank: int, epoch: int, inspect_samples: bool, start: int = 0
    ) -> None:
        self.ledger, self._epoch, self._inspects = EpochLog(rank), epoch, inspect_samples
        self._adapter, self._plan = adapter, adapter.planned_ids(epoch, start)

    def add(self, record: BatchRecord) -> None:
        self.ledger.add(record, self._inspects)
        if self._plan is not None and record.ids is not None:
            self.ledger.hold_to_plan(record.ids, self._plan, self._adapter.failed_ids())

    def finish(self, whole: bool) -> EpochLog:
        ledger, counts = self.ledger, self._adapter.epoch_counts(self._epoch)
        ledger.whole = whole
        ledger.owed = counts.owed if whole else None
        ledger.skipped += counts.skipped
        ledger.padded -= counts.skipped
        return ledger


def record_epoch(
    adapter: LoaderAdapter,
    rank: int,
    epoch: int,
    clock: Clock,
    any_rank: Callable[[bool], bool] = bool,
    after_step: Callable[[int], None] = lambda steps: None,
) -> EpochLog:
    """Ranks keep in step, and one that has finished goes on meeting the others."""
    recorder, records, ended = (
        Recorder(adapter, rank, epoch, inspect_samples=True),
        adapter.epoch(epoch),
        False,
    )
    while True:
        record = None if ended else next(records, None)
        ended = record is None
        if record is not None:
            recorder.add(record)
            del record
            after_step(recorder.ledger.steps)
        if not any_rank(not ended) or any_rank(clock.is_up()):
            records.close()
            return recorder.finish(ended)


def record_plan(steps: Iterable[Ids], rank: int, costs: Integers | None, clock: Clock) -> EpochLog:
    ledger = EpochLog(rank, "id")
    for slots in steps:
        if clock.is_up():
            return ledger
        ids = slots[slots != PADDING]
        ledger.add_step(ids, len(ids) if costs is None else int(np.sum(costs[ids])))
        ledger.padded += slots.size - len(ids)
    ledger.whole = True
    return ledger
