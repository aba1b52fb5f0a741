"""The audit, as each rank runs it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from harness.adapters.base import LoaderAdapter, LoaderTraits
from harness.adapters.opening import open_adapter
from harness.config.settings import AuditConfig
from harness.loading.backends.config import BackendConfig
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError, UnsupportedError
from harness.system.notes import Notes
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.against import compare_backends
from harness.tasks.audit.judging import Verdict, add_findings, are_whole, judge_epochs, judged
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.plans import plan_ledger
from harness.tasks.audit.recording import Clock, record_epoch
from harness.tasks.audit.reference import needs_reference
from harness.tasks.audit.resume_check import Outcome, ResumeCheck, resume_findings
from harness.tasks.audit.swaps import Swaps, find_swaps
from harness.tasks.audit.universe import ExpectedSamples, identity_of

SHEET_FILE = "contact_sheet.png"
_PLAN_SHARE, _EPOCH_SHARE = 0.5, 0.7  # of the time left, at most


class Company(Protocol):
    """The other ranks."""

    group: Any

    def meet(self, vote: bool) -> bool: ...
    def gather(self, value: Any) -> list[Any]: ...
    def leave(self) -> None: ...


def run_audit(
    config: LoaderConfig,
    options: AuditConfig,
    other: BackendConfig | None,
    placement: Placement,
    company: Company,
    clock: Clock,
) -> Verdict | None:
    """Rank 0 has the verdict."""
    rank, world_size = placement.rank, placement.world_size
    with closing(
        open_adapter(config, placement, Progress(), company.group, inspect_samples=True)
    ) as adapter:
        if other and not adapter.traits.is_builtin:
            raise UnsupportedError(
                "audit.against needs a built-in workload, or a dataset with indices."
            )
        plans = []
        if adapter.traits.has_plan:
            own = clock.share(_PLAN_SHARE)
            plans = [plan_ledger(adapter, rank, world_size, epoch, own) for epoch in (0, 1)]
        check = ResumeCheck(adapter) if adapter.stateful is not None else None
        more_to_do = check or other or needs_reference(adapter.traits, world_size)
        ledgers = _two_epochs(
            adapter, rank, company, clock.share(_EPOCH_SHARE if more_to_do else 1), check
        )
        epochs, planned = ([company.gather(own) for own in kept] for kept in (ledgers, plans))
        skipped = company.gather(adapter.skipped())
        swaps = find_swaps(epochs[0], adapter) if rank == 0 else None
    resumed = company.gather(
        check.run(config, placement, clock.share(0.7)) if check else ([], True)
    )
    company.leave()
    if swaps is None:
        return None

    verdict, universe = judged(config, epochs, adapter.traits, placement.cores, clock)
    verdict.notes |= adapter.notes | Notes(
        {"skipped_files": {k: v for own in skipped for k, v in own.items()}}
    )
    audit, details = verdict.audit, verdict.notes.details
    if planned:
        size = adapter.traits.pieces or adapter.traits.size
        plan = judge_epochs(
            planned,
            LoaderTraits(size, is_builtin=True, shuffles=False, droppable=adapter.traits.droppable),
            ExpectedSamples(size),
        )
        add_findings(audit, plan.findings, "In the plan: ")
        details["plan_checked"] = are_whole(planned)
    if identity_of(epochs[0]) != "index":  # they proved to be each rank's own
        swaps = Swaps()
    add_findings(audit, swaps.findings)
    if swaps.findings:
        audit.missing, audit.duplicated = (
            (n or 0) + (swaps.findings[0].count or 0) for n in (audit.missing, audit.duplicated)
        )
    verdict.doubts += filter(None, [swaps.doubt])
    verdict.notes.warnings += filter(None, [swaps.caveat])
    details["has_state"] = check is not None
    _add_resume(verdict, resumed, universe.stable)
    if other:
        _add_comparison(verdict, config, other, placement, clock)
    if world_size == 1:
        verdict.notes.warnings.append(
            "One rank ran, so sharding was not tested. Add ranks=2 or audit.simulate_ranks=8."
        )
    return verdict.concluded(options.strict)


def _two_epochs(
    adapter: LoaderAdapter, rank: int, company: Company, clock: Clock, check: ResumeCheck | None
) -> list[EpochLog]:
    ledgers = []
    after_step: Callable[[int], None] = check.after_step if check else lambda steps: None
    with _quiet_heap():
        for epoch in (0, 1):
            ledgers.append(record_epoch(adapter, rank, epoch, clock, company.meet, after_step))
            all_whole = not company.meet(not ledgers[-1].whole)
            if check:
                check.after_epoch(ledgers[-1], all_whole)
            if not all_whole:
                break
            if not company.meet(ledgers[-1].steps > 0):
                raise InputError(
                    f"The loader gave no batch in epoch {epoch}."
                    + " If it can be read only once, name the function that makes it." * epoch
                )
    return ledgers


@contextmanager
def _quiet_heap() -> Iterator[None]:
    """A worker's garbage collector would copy all that we imported, and look like the fault."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _add_resume(verdict: Verdict, by_rank: list[tuple[list[Outcome], bool]], stable: bool) -> None:
    outcomes = [outcome for own, _ in by_rank for outcome in own]
    verdict.whole &= all(finished for _, finished in by_rank)
    verdict.audit.findings += resume_findings(outcomes, stable)
    slowest = sorted(outcomes, key=lambda outcome: outcome.seconds)
    verdict.notes.details["resume_s"] = {own.scenario: own.seconds for own in slowest}


def _add_comparison(
    verdict: Verdict, config: LoaderConfig, other: BackendConfig, placement: Placement, clock: Clock
) -> None:
    first, second = (
        open_adapter(own, placement, Progress()) for own in (config, replace(config, backend=other))
    )
    with closing(first), closing(second):
        comparison = compare_backends(first, second, (config.backend.name, other.name), clock)
    verdict.audit.findings += comparison.findings
    verdict.whole &= comparison.whole
    verdict.notes.details["against"] = comparison.details
    if comparison.sheet:
        verdict.files[SHEET_FILE] = comparison.sheet
