"""Running an epoch, or walking its plan, within a time budget and as any rank of a job."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from harness.adapters.base import LoaderAdapter, LoaderTraits
from harness.adapters.opening import open_adapter
from harness.evidence.epoch_log import EpochLog, KeyKind
from harness.evidence.epoch_recorder import EpochRecorder
from harness.evidence.samples import SampleEvidence, SingleRankPass
from harness.loading.config import LoaderConfig
from harness.loading.plan import PADDING, Ids, Integers
from harness.system.errors import InputError
from harness.system.placement import Placement, script_placement
from harness.system.progress import Progress
from harness.system.torch_internals import fake_process_group
from harness.system.user_code import UserCodeError
from harness.verdicts.expected import share_one_dataset, splits_a_dataset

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


def with_single_rank_pass(
    evidence: SampleEvidence, config: LoaderConfig, cores: int, budget: TimeBudget
) -> SampleEvidence:
    """Add what the loader shows as the only rank of a job, where the epochs leave that open.

    This opens the loader again, so the ranks must have left their process group.
    """
    budget.report("reading the loader as the only rank")
    traits = reference = obstacle = None
    try:
        if config.runs_user_code and splits_a_dataset(evidence):
            traits = _single_rank_traits(config, evidence.traits, cores)
        seen = replace(evidence, single_rank=SingleRankPass(traits))
        job_traits = seen.traits if share_one_dataset(seen) else replace(seen.traits, size=None)
        if evidence.saw_whole_epoch and needs_reference(job_traits, len(evidence.logs)):
            reference = _record_reference(config, cores, budget)
    except SecondStartError:
        obstacle = (
            "Not checked: what the whole data holds. That needs the script on one rank, and "
            "it is started only once. Audit it on one rank too."
        )
    except UserCodeError as error:  # it may insist on its number of ranks, as Lightning does
        obstacle = (
            "As the only rank of a job the loader fails, so what an epoch should hold is not "
            f"certain: {str(error).splitlines()[-1]}"
        )
    is_complete = evidence.is_complete and (reference is None or reference.ended)
    single_rank = SingleRankPass(traits, reference, obstacle)
    return replace(evidence, single_rank=single_rank, is_complete=is_complete)


def needs_reference(traits: LoaderTraits, world_size: int) -> bool:
    """Return whether a user's loader splits data of unknown size among ranks or workers."""
    is_split = world_size > 1 or traits.workers > 1
    return is_split and traits.size is None and not traits.is_builtin


def _single_rank_traits(config: LoaderConfig, traits: LoaderTraits, cores: int) -> LoaderTraits:
    with open_as_rank(config, 0, 1, cores) as adapter:
        if adapter.traits.is_opaque:  # a wrapper shows its DataLoader only by running
            next(adapter.epoch(0), None)
        single_rank = adapter.traits
    if traits.is_builtin and traits.size != single_rank.size:
        raise InputError(
            f"The dataset has {traits.size} samples on one of several ranks, and "
            f"{single_rank.size} on a lone one. Our sampler splits it: give every rank the whole, "
            "or give a DataLoader."
        )
    return single_rank


def _record_reference(config: LoaderConfig, cores: int, budget: TimeBudget) -> EpochLog:
    with open_as_rank(config, 0, 1, cores) as adapter:
        if adapter.dataset:
            adapter.dataset.read_everything_in_one_worker()
        return record_epoch(adapter, 0, 0, budget).keyed_by_content()
