"""Writing an `EpochLog`, from a loader that runs or from its plan alone."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.loading.plan import PADDING, Ids, Integers
from harness.loading.record import BatchRecord, EpochCounts
from harness.system.fake_process_group import fake_process_group
from harness.system.placement import Placement, script_placement
from harness.system.progress import Progress
from harness.tasks.audit.epoch_log import EpochLog, KeyKind

ENDLESS_SAMPLES = 20_000  # that are read on each rank from a loader that is known to have no end


@dataclass(frozen=True)
class TimeBudget:
    """The time that an audit, or a part of one, may take."""

    deadline: float  # as `time.time()` gives it
    # Tells the supervisor that the rank lives and, if it is given one, which stage it has entered.
    report: Callable[[str | None], None] = lambda stage: None

    def is_spent(self) -> bool:
        """Return whether the deadline has passed, and show the supervisor that the rank lives."""
        self.report(None)
        return time.time() > self.deadline

    def portion(self, fraction: float) -> "TimeBudget":
        """Return a budget of this fraction of the time that is left."""
        return TimeBudget(time.time() + fraction * (self.deadline - time.time()), self.report)


class SeveralLoadersError(Exception):
    """The target joins several loaders, which are audited one by one. It holds their names."""


def require_one_loader(adapter: LoaderAdapter) -> None:
    if adapter.traits.parts:
        raise SeveralLoadersError(*adapter.traits.parts)


class EpochRecorder:
    """Logs an adapter's batches from step `start` on, and compares them with its plan, if any."""

    def __init__(
        self, adapter: LoaderAdapter, rank: int, epoch: int, inspect_samples: bool, start: int = 0
    ) -> None:
        self.log = EpochLog(rank)
        self._plan = adapter.plan
        self._epoch = epoch
        self._inspect_samples = inspect_samples
        self._planned_ids = adapter.plan.ids(epoch, start) if adapter.plan else None

    def add(self, record: BatchRecord) -> None:
        self.log.add(record, self._inspect_samples)
        if self._plan and self._planned_ids is not None and record.ids is not None:
            self.log.compare_with_plan(record.ids, self._planned_ids, self._plan.failed_ids())

    def finish(self, ended: bool) -> EpochLog:
        """Add the counts that the loader kept itself, and return the log."""
        counts = self._plan.epoch_counts(self._epoch) if self._plan else EpochCounts()
        self.log.ended = ended
        self.log.stream_samples = counts.owed if ended else None
        self.log.skipped += counts.skipped
        self.log.padded -= counts.skipped
        return self.log


def record_epoch(
    adapter: LoaderAdapter,
    rank: int,
    epoch: int,
    budget: TimeBudget,
    on_any_rank: Callable[[bool], bool] = bool,
    after_step: Callable[[int], None] | None = None,
) -> EpochLog:
    """Run an epoch until it has ended on every rank, or time runs out on one.

    `on_any_rank` waits for all ranks, and returns whether any of them passed true. A rank that has
    finished goes on calling it, so that uneven steps can't hang the audit. `after_step` is given
    the number of steps taken so far.
    """
    recorder = EpochRecorder(adapter, rank, epoch, inspect_samples=True)
    records = adapter.epoch(epoch)
    ended = False
    while True:
        record = None if ended else next(records, None)
        ended = record is None
        if record is not None:
            recorder.add(record)
            del record  # or its batch would live on while the next one is made
            if after_step:
                after_step(recorder.log.steps)
        has_enough = adapter.traits.is_endless and len(recorder.log.keys) >= ENDLESS_SAMPLES
        if not on_any_rank(not ended) or on_any_rank(budget.is_spent() or has_enough):
            records.close()
            return recorder.finish(ended)


def record_plan(
    adapter: LoaderAdapter, rank: int, world_size: int, epoch: int, budget: TimeBudget
) -> EpochLog:
    """Log the built-in loader's plan for any rank of any job, without reading a sample."""
    if adapter.plan is None or budget.is_spent():
        return EpochLog(rank, "id")
    plan = adapter.plan.of_rank(rank, world_size, epoch)
    return record_steps(plan.steps, rank, "id", budget, plan.costs)


def record_steps(
    steps: Iterable[Ids],
    rank: int,
    key_kind: KeyKind,
    budget: TimeBudget,
    costs: Integers | None = None,
) -> EpochLog:
    """Log the ids or indices that a sampler gives. Without `costs`, each sample costs 1."""
    log = EpochLog(rank, key_kind)
    for slots in steps:
        if budget.is_spent():
            return log
        ids = slots[slots != PADDING]
        log.add_step(ids, len(ids) if costs is None else int(np.sum(costs[ids])))
        log.padded += slots.size - len(ids)
    log.ended = True
    return log


class SecondStartError(Exception):
    """A check needs a script's loader as another rank would build it, and so can't be made."""


def as_rank(
    config: LoaderConfig, rank: int, world_size: int, cores: int
) -> AbstractContextManager[Placement]:
    """Return a context in which a user's code takes this process for that rank of such a job."""
    if not config.runs_script:
        return fake_process_group(rank, world_size, cores)
    placement = script_placement()
    if (rank, world_size) != (placement.rank, placement.world_size):
        raise SecondStartError
    return nullcontext(placement)


@contextmanager
def open_as_rank(
    config: LoaderConfig, rank: int, world_size: int, cores: int
) -> Iterator[LoaderAdapter]:
    """Open the loader in this process, as if it were that rank of a job of that size."""
    with as_rank(config, rank, world_size, cores) as placement:
        adapter = open_adapter(config, placement, Progress(), inspect_samples=True)
        with closing(adapter):
            yield adapter
