"""Gathering the evidence of a full audit, with every rank running its loader."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from harness.adapters.base import LoaderAdapter, LoaderTraits
from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError, UnsupportedError
from harness.system.notes import Notes
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.epoch_log import EpochLog, Epochs, both_epochs_ended, key_kind_of
from harness.tasks.audit.evidence import BackendDifferences, Evidence, ResumeOutcome, Swaps
from harness.tasks.audit.expected import ExpectedSamples
from harness.tasks.audit.gather.backends import compare_backends, compare_with_reading_alone
from harness.tasks.audit.gather.other_loader import compare_loaders
from harness.tasks.audit.gather.recording import (
    TimeBudget,
    record_epoch,
    record_plan,
    require_one_loader,
)
from harness.tasks.audit.gather.reference import evidence_from_epochs, needs_reference
from harness.tasks.audit.gather.resized import resume_resized
from harness.tasks.audit.gather.resume import ResumeTester
from harness.tasks.audit.gather.swaps import find_swaps
from harness.trials.rank_group import RankGroup

# The most that each phase may take, of the time that is left when it starts.
_PLAN_PORTION = 0.5
_EPOCHS_PORTION = 0.7
_RESUME_PORTION = 0.7


def gather_from_ranks(
    config: LoaderConfig,
    other: LoaderConfig | None,
    placement: Placement,
    peers: RankGroup,
    budget: TimeBudget,
) -> tuple[Evidence, Notes] | None:
    """Walk the plan, run two epochs, resume the loader and compare it with the `other` one.

    Every rank calls this. Rank 0 returns the evidence and notes for the result, and the rest None.
    """
    rank, world_size = placement.rank, placement.world_size
    adapter = open_adapter(config, placement, Progress(), peers.group, inspect_samples=True)
    with closing(adapter):
        require_one_loader(adapter)
        traits = adapter.traits
        has_other_backend = other is not None and other.data is config.data
        if has_other_backend and adapter.plan is None:
            raise UnsupportedError(
                "A ready loader runs on no backend of the harness. To compare it with another "
                "loader, pass audit.against=file.py:name."
            )
        plan_logs = []
        if traits.knows_order:
            budget.report("walking the plan")
            for_plan = budget.portion(_PLAN_PORTION)
            plan_logs = [
                record_plan(adapter, rank, world_size, epoch, for_plan) for epoch in (0, 1)
            ]
        tester = ResumeTester(adapter) if adapter.stateful is not None else None
        more_to_do = tester or other or traits.is_opaque or needs_reference(traits, world_size)
        for_epochs = budget.portion(_EPOCHS_PORTION) if more_to_do else budget
        logs = _record_two_epochs(adapter, rank, peers, for_epochs, tester)

        epochs = [peers.gather(log) for log in logs]
        plan_epochs = [peers.gather(log) for log in plan_logs]
        skipped_by_rank = peers.gather(adapter.plan.skipped() if adapter.plan else {})
        budget.report("reading some samples again")
        swaps = find_swaps(epochs[0], adapter, budget.portion(0.5)) if rank == 0 else Swaps()
        misread = compare_with_reading_alone(adapter) if rank == 0 else []
        # A plan holds indices, which can't be compared with the ids at `data.id_key`.
        has_user_ids = bool(getattr(config.data, "id_key", None))
        resized = resume_resized(adapter, epochs[0]) if rank == 0 and not has_user_ids else []
    resumes, tried_all_resumes = _resume_on_all_ranks(tester, config, placement, peers, budget)
    peers.leave()
    if rank != 0:
        return None

    evidence = evidence_from_epochs(config, epochs, adapter.traits, placement.cores, budget)
    if key_kind_of(evidence.logs) != "index":  # each rank turned out to have a separate dataset
        swaps = Swaps()
    backends = other_loader = None
    budget.report("comparing with audit.against")
    if other and has_other_backend:
        backends = _compare_with_backend(config, other, placement, budget)
    elif other:
        other_loader = compare_loaders(config, other, placement.cores, budget)
    compared_all = all(each.ended for each in (backends, other_loader) if each)
    evidence = replace(
        evidence,
        is_complete=evidence.is_complete and tried_all_resumes and compared_all,
        plan=_plan_evidence(plan_epochs, adapter.traits) if plan_epochs else None,
        swaps=swaps,
        resumes=[*resumes, *resized],
        misread=misread,
        backends=backends,
        other_loader=other_loader,
    )
    skipped = {path: why for files in skipped_by_rank for path, why in files.items()}
    notes = Notes({"skipped_files": skipped, "has_state": bool(tester and not tester.refusal)})
    if tester and tester.refusal:
        notes.warnings.append(f"Resuming was not tested, since state_dict {tester.refusal}")
    elif tester and config.runs_script:
        notes.warnings.append(
            "Not checked: resuming in a new process, which would start the script a second time."
        )
    return evidence, adapter.notes | notes | _describe(evidence)


def _record_two_epochs(
    adapter: LoaderAdapter,
    rank: int,
    peers: RankGroup,
    budget: TimeBudget,
    tester: ResumeTester | None,
) -> list[EpochLog]:
    """Return this rank's logs. There is only one if time ran out during the first epoch."""
    logs = []
    after_step = tester.after_step if tester else None
    with _frozen_heap():
        for epoch in (0, 1):
            budget.report(f"reading epoch {epoch}")
            log = record_epoch(adapter, rank, epoch, budget, peers.meet, after_step)
            logs.append(log)
            ended_everywhere = not peers.meet(not log.ended)
            if tester:
                tester.after_epoch(log, ended_everywhere)
            if not ended_everywhere:
                break
            if not peers.meet(log.steps > 0):
                message = f"The loader gave no batch in epoch {epoch}."
                if epoch == 1:
                    message += " If it can be read only once, name the function that makes it."
                raise InputError(message)
    return logs


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Hide all objects so far from the garbage collector.

    In a forked worker it would otherwise copy all that the harness imported, and the audit would
    report that as `memory_growth`.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _resume_on_all_ranks(
    tester: ResumeTester | None,
    config: LoaderConfig,
    placement: Placement,
    peers: RankGroup,
    budget: TimeBudget,
) -> tuple[list[ResumeOutcome], bool]:
    """Return, on rank 0, every rank's outcomes and whether all had time for every scenario."""
    by_rank = peers.gather(
        tester.run(config, placement, budget.portion(_RESUME_PORTION)) if tester else ([], True)
    )
    all_outcomes = [outcome for outcomes, _ in by_rank for outcome in outcomes]
    return all_outcomes, all(tried_all for _, tried_all in by_rank)


def _compare_with_backend(
    config: LoaderConfig, other: LoaderConfig, placement: Placement, budget: TimeBudget
) -> BackendDifferences:
    with (
        closing(open_adapter(config, placement, Progress())) as first,
        closing(open_adapter(other, placement, Progress())) as second,
    ):
        return compare_backends(first, second, (config.backend.name, other.backend.name), budget)


def _plan_evidence(plan_epochs: Epochs, traits: LoaderTraits) -> Evidence:
    size = traits.pieces or traits.size  # a stream's plan lists its pieces
    plan_traits = LoaderTraits(
        size, is_builtin=True, droppable=traits.droppable, inexact_by=traits.inexact_by
    )
    return Evidence(plan_epochs, plan_traits, ExpectedSamples(size), both_epochs_ended(plan_epochs))


def _describe(evidence: Evidence) -> Notes:
    """Return the details and warnings that tell what was gathered."""
    notes = Notes()
    notes.details["steps"] = [log.steps for log in evidence.logs]
    notes.details["resume_s"] = _slowest_by_scenario(evidence.resumes)
    if evidence.plan:
        notes.details["plan_checked"] = evidence.plan.is_complete
    if evidence.backends:
        notes.details["against"] = {
            "backend": evidence.backends.names[1],
            "steps": evidence.backends.steps,
            "greatest_pixel_gap": evidence.backends.greatest_pixel_gap,
        }
    if differences := evidence.other_loader:
        notes.details["against_loader"] = {
            "target": differences.names[1],
            "samples": differences.compared,
            "matched_by": differences.matched_by,
            "fields": list(differences.fields),
        }
    if evidence.swaps.warning:
        notes.warnings.append(evidence.swaps.warning)
    if len(evidence.logs) == 1:
        notes.warnings.append(
            "One rank ran, so sharding was not tested. Add ranks=2 or audit.simulate_ranks=8."
        )
    return notes


def _slowest_by_scenario(outcomes: Sequence[ResumeOutcome]) -> dict[str, float]:
    slowest_last = sorted(outcomes, key=lambda outcome: outcome.seconds)
    return {outcome.scenario: outcome.seconds for outcome in slowest_last}
