"""Filling ledgers: from a loader that runs, or from its plan alone."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from harness.audit.ledger import Ledger
from harness.contracts.plan import PADDING, Ids, Integers
from harness.loader.feeds import NativeFeed
from harness.loader.stream_feed import StreamFeed
from harness.subjects.ours import Ours
from harness.subjects.subject import Arrival, Subject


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
    def __init__(self, subject: Subject, rank: int, epoch: int, deep: bool, start: int = 0) -> None:
        self.ledger, self._epoch, self._deep = Ledger(rank), epoch, deep
        self._feed = subject.loader.feed if isinstance(subject, Ours) else None
        self._plan = subject.planned(epoch, start) if self._feed else None

    def add(self, arrival: Arrival) -> None:
        self.ledger.add(arrival, self._deep)
        if self._feed and self._plan is not None and arrival.slots is not None:
            self.ledger.hold_to_plan(arrival.slots, self._plan, self._feed.failed)

    def finish(self, whole: bool) -> Ledger:
        ledger, feed = self.ledger, self._feed
        ledger.whole = whole
        if isinstance(feed, StreamFeed):
            ledger.owed = feed.owed(self._epoch) if whole else None
        elif isinstance(feed, NativeFeed):
            ledger.skipped = feed.skipped_in[self._epoch]
            ledger.padded -= ledger.skipped
        return ledger


def record_epoch(
    subject: Subject,
    rank: int,
    epoch: int,
    clock: Clock,
    any_rank: Callable[[bool], bool] = bool,
    after_step: Callable[[int], None] = lambda steps: None,
) -> Ledger:
    """Ranks keep in step, and one that has finished goes on meeting the others."""
    recorder, arrivals, ended = (
        Recorder(subject, rank, epoch, deep=True),
        subject.epoch(epoch),
        False,
    )
    while True:
        arrival = None if ended else next(arrivals, None)
        ended = arrival is None
        if arrival is not None:
            recorder.add(arrival)
            del arrival
            after_step(recorder.ledger.steps)
        if not any_rank(not ended) or any_rank(clock.is_up()):
            arrivals.close()
            return recorder.finish(ended)


def record_plan(steps: Iterable[Ids], rank: int, costs: Integers | None, clock: Clock) -> Ledger:
    ledger = Ledger(rank, "id")
    for slots in steps:
        if clock.is_up():
            return ledger
        ids = slots[slots != PADDING]
        ledger.add_step(ids, len(ids) if costs is None else int(np.sum(costs[ids])))
        ledger.padded += slots.size - len(ids)
    ledger.whole = True
    return ledger
