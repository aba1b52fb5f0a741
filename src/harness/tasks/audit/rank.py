"""One rank's work in `task=audit`: gather the evidence and, on rank 0, have it judged.

`gather_from_ranks` runs the loader on real ranks. `simulate_ranks` plays each rank in turn.
"""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from harness.adapters.base import LoaderAdapter, LoaderTraits, UserDataset
from harness.adapters.batch_contents import content_hash
from harness.adapters.opening import open_adapter
from harness.adapters.script import taken_loader
from harness.config.settings import AuditConfig
from harness.evidence.epoch_log import EpochLog, Epochs, all_whole, both_epochs_whole
from harness.evidence.fields import field_details, field_figures, thumbnails_of
from harness.evidence.samples import (
    BackendDifferences,
    RankDataset,
    ResumeOutcome,
    SampleEvidence,
    SkippedCheck,
    Swaps,
)
from harness.loading.config import LoaderConfig
from harness.loading.global_generators import seeded_globally
from harness.results.result import Audit
from harness.results.statistics import idle_share
from harness.system.errors import InputError, UnsupportedError
from harness.system.notes import Notes
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.tasks.audit.backends import compare_backends, compare_with_reading_alone
from harness.tasks.audit.other_loader import compare_loaders
from harness.tasks.audit.recording import (
    SeveralLoadersError,
    TimeBudget,
    needs_reference,
    open_as_rank,
    record_epoch,
    record_plan,
    record_steps,
    require_one_loader,
    with_single_rank_pass,
)
from harness.tasks.audit.resume import ResumeTester, resume_resized
from harness.tasks.audit.splits import own_splits, paired, without_a_pair
from harness.tasks.audit.swaps import find_swaps
from harness.tasks.audit.task import AuditReport
from harness.tasks.audit.wrong_samples import find_wrong_samples
from harness.trials.protocol import RankContext
from harness.trials.rank_group import RankGroup, join_ranks
from harness.verdicts.dataset_state import drifting_rows
from harness.verdicts.gate import apply_gate
from harness.verdicts.judge import judge

_TOLD_APART_BY = {"id": "their ids", "index": "sampler indices and content", "content": "content"}
_SEEDED_SAMPLES = 16

# The most that each phase may take, of the time that is left when it starts.
_PLAN_PORTION = 0.5
_EPOCHS_PORTION = 0.7
_RESUME_PORTION = 0.7


def audit_rank(
    context: RankContext, config: LoaderConfig, options: AuditConfig, other: LoaderConfig | None
) -> AuditReport | None:
    """Take part in an audit. Rank 0 returns the report, and the others None."""
    placement, heartbeat = context.placement, context.heartbeat
    is_simulated = options.simulate_ranks and not config.runs_script
    peers = None if is_simulated else join_ranks(context, config)
    began = time.time()

    def report(stage: str | None) -> None:
        heartbeat.enter(stage or heartbeat.stage, (time.time() - began) / options.budget_s)

    budget = TimeBudget(began + options.budget_s, report)
    heartbeat.due = budget.deadline
    report("opening the loader")
    try:
        if peers is not None:
            gathered = gather_from_ranks(config, options, other, placement, peers, budget)
        else:
            assert options.simulate_ranks
            gathered = simulate_ranks(config, options.simulate_ranks, placement.cores, budget)
    except SeveralLoadersError as several:
        return AuditReport(Audit(), Notes(), parts=several.args)
    heartbeat.due = math.inf  # no code of the user's runs from here on
    report("judging")
    return None if gathered is None else _report(*gathered, options)


def _report(evidence: SampleEvidence, notes: Notes, options: AuditConfig) -> AuditReport:
    """Judge the evidence, and add notes on how far the verdict can be trusted."""
    judgement = judge(evidence)
    apply_gate(judgement.audit, options)
    epochs_seen = sum(map(all_whole, evidence.epochs))
    notes.details["told_apart_by"] = _TOLD_APART_BY.get(judgement.key_kind)
    notes.details["epochs_seen"] = epochs_seen
    if fields := field_figures(evidence.epochs):
        notes.details["fields"] = field_details(fields)
    if evidence.swaps.may_be_more and judgement.key_kind == "index":
        notes.details["may_be_more_swaps"] = True
    if judgement.unchecked:
        notes.details["unchecked"] = judgement.unchecked
    if not evidence.is_complete and not evidence.traits.is_endless:
        notes.warnings.append("audit.budget_s ran out before all was checked.")
    notes.warnings += judgement.caveats
    return AuditReport(
        judgement.audit,
        notes,
        contact_sheet=evidence.backends.contact_sheet if evidence.backends else None,
        thumbnails={"the loader": thumbnails_of(evidence.epochs)},
        droppable=evidence.traits.droppable,
        epochs_seen=epochs_seen,
    )


def gather_from_ranks(
    config: LoaderConfig,
    options: AuditConfig,
    other: LoaderConfig | None,
    placement: Placement,
    peers: RankGroup,
    budget: TimeBudget,
) -> tuple[SampleEvidence, Notes] | None:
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

        # This comes before any sample is read in this process, which may open files.
        budget.report("reading some samples in new workers")
        wrong, not_compared = (
            find_wrong_samples(logs, adapter, budget.portion(0.3)) if rank == 0 else (None, [])
        )
        epochs = [peers.gather(log) for log in logs]
        datasets = peers.gather(_describe_dataset(adapter, config, world_size))
        plan_epochs = [peers.gather(log) for log in plan_logs]
        skipped_by_rank = peers.gather(adapter.plan.skipped() if adapter.plan else {})
        budget.report("reading some samples again")
        # Wrong samples would pass for swapped or random ones.
        can_reread = rank == 0 and not wrong and not drifting_rows(epochs)
        swaps = find_swaps(epochs[0], adapter, budget.portion(0.5)) if can_reread else Swaps()
        misread = compare_with_reading_alone(adapter) if rank == 0 else []
        # A plan holds indices, which can't be compared with the ids at `data.id_key`.
        has_user_ids = bool(getattr(config.data, "id_key", None))
        resized = resume_resized(adapter, epochs[0]) if rank == 0 and not has_user_ids else []
    resumes, tried_all_resumes = _resume_on_all_ranks(tester, config, placement, peers, budget)
    splits = peers.gather(own_splits(placement, budget.portion(0.5)))
    peers.leave()
    if rank != 0:
        return None

    traits = adapter.traits  # a wrapper shows them only by running
    if script := taken_loader():
        traits = replace(traits, is_cycled=script.is_cycled)
    evidence = SampleEvidence(epochs, traits, both_epochs_whole(epochs), datasets=datasets)
    evidence = with_single_rank_pass(evidence, config, placement.cores, budget)
    has_state = bool(tester and not tester.refusal)
    skipped_checks = _needing_a_second_start(config, options, has_state, world_size)
    skipped_checks += not_compared
    skipped_checks += _needing_the_scripts_loop()
    if not (pairs := paired(splits, epochs)):
        skipped_checks += without_a_pair(config)
    backends = other_loader = None
    budget.report("comparing with audit.against")
    if other and has_other_backend:
        backends = _compare_with_backend(config, other, placement, budget)
    elif other and not (config.runs_script and world_size > 1):
        other_loader = compare_loaders(config, other, placement.cores, budget)
    compared_all = all(each.ended for each in (backends, other_loader) if each)
    evidence = replace(
        evidence,
        is_complete=evidence.is_complete and tried_all_resumes and compared_all,
        skipped_checks=skipped_checks,
        plan=_plan_evidence(plan_epochs, traits) if plan_epochs else None,
        swaps=swaps,
        splits=pairs,
        wrong_samples=wrong,
        resumes=[*resumes, *resized],
        misread=misread,
        backends=backends,
        other_loader=other_loader,
    )
    skipped = {path: why for files in skipped_by_rank for path, why in files.items()}
    notes = Notes({"skipped_files": skipped, "has_state": has_state})
    if tester and tester.refusal:
        notes.warnings.append(f"Resuming was not tested, since state_dict {tester.refusal}")
    return evidence, adapter.notes | notes | _describe(evidence)


def _needing_a_second_start(
    config: LoaderConfig, options: AuditConfig, has_state: bool, world_size: int
) -> list[SkippedCheck]:
    """Return the checks that can't be made on a script, whose command starts only once."""
    if not config.runs_script:
        return []
    skipped = []
    if has_state:
        why = "Not checked: resuming in a new process, which would start the script a second time."
        skipped.append(SkippedCheck("resume_in_new_process", why))
    if options.simulate_ranks:
        why = (
            "Not checked: audit.simulate_ranks, which would start the script once for each rank. "
            f"To audit real ranks, pass ranks={options.simulate_ranks}."
        )
        skipped.append(SkippedCheck("simulate_ranks", why, is_needed=True))
    if options.against and world_size > 1:
        why = "Not checked: audit.against, which needs the script on one rank."
        skipped.append(SkippedCheck("samples_differ", why, is_needed=True))
    return skipped


def _needing_the_scripts_loop() -> list[SkippedCheck]:
    """Return the checks that depend on what a script would have done after its first batch."""
    script, skipped = taken_loader(), []
    if script and script.takes_one_batch:
        why = "Not checked: whether next(iter(loader)) runs at every step. task=watch sees that."
        skipped.append(SkippedCheck("replayed_batches", why))
    if script and script.sets_epoch_elsewhere:
        why = (
            "Not checked: whether the order changes with the epoch, since the script's set_epoch "
            "is on no part of the loader. task=watch sees that."
        )
        skipped.append(SkippedCheck("same_order_every_epoch", why))
    return skipped


def _describe_dataset(adapter: LoaderAdapter, config: LoaderConfig, world_size: int) -> RankDataset:
    """Return what this rank can tell of its dataset, for comparison with the other ranks'.

    A script can't be opened as a single rank. Instead its ranks read the same few indices under
    the same seeds, so that even augmented samples are equal if the ranks share one dataset.
    """
    traits, dataset = adapter.traits, adapter.dataset
    hashes = {}
    if dataset and traits.size and config.runs_script and world_size > 1 and not traits.is_sharded:
        for index in range(0, traits.size, max(1, traits.size // _SEEDED_SAMPLES)):
            with suppress(Exception):  # it may work only in a worker
                first, second = (_seeded_hash(dataset, index) for _ in range(2))
                if first == second:  # or it draws from a generator that we can't seed
                    hashes[index] = first
    return RankDataset(traits.size, traits.indices, seeded_hashes=hashes)


def _seeded_hash(dataset: UserDataset, index: int) -> int:
    with seeded_globally(index):
        return content_hash(dataset.read_sample(index))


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


def _plan_evidence(plan_epochs: Epochs, traits: LoaderTraits) -> SampleEvidence:
    size = traits.pieces or traits.size  # a stream's plan lists its pieces
    plan_traits = LoaderTraits(
        size,
        is_builtin=True,
        is_sharded=True,
        droppable=traits.droppable,
        inexact_by=traits.inexact_by,
    )
    return SampleEvidence(plan_epochs, plan_traits, both_epochs_whole(plan_epochs))


def _describe(evidence: SampleEvidence) -> Notes:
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
    if len(evidence.logs) == 1:
        notes.warnings.append(
            "One rank ran, so sharding was not tested. Add ranks=2 or audit.simulate_ranks=8."
        )
    return notes


def _slowest_by_scenario(outcomes: Sequence[ResumeOutcome]) -> dict[str, float]:
    slowest_last = sorted(outcomes, key=lambda outcome: outcome.seconds)
    return {outcome.scenario: outcome.seconds for outcome in slowest_last}


def simulate_ranks(
    config: LoaderConfig, world_size: int, cores: int, budget: TimeBudget
) -> tuple[SampleEvidence, Notes]:
    """Return the evidence of two epochs on every rank, and notes for the result."""

    def record_rank(adapter: LoaderAdapter, rank: int) -> list[EpochLog]:
        budget.report(f"playing rank {rank}")
        return [_record_cheaply(adapter, rank, world_size, epoch, budget) for epoch in (0, 1)]

    with open_as_rank(config, 0, world_size, cores) as adapter:
        require_one_loader(adapter)
        logs_by_rank = [record_rank(adapter, 0)]
    for rank in range(1, world_size):
        if budget.is_spent():
            logs_by_rank.append([EpochLog(rank), EpochLog(rank)])
        elif adapter.traits.knows_order:  # rank 0's adapter knows the plan of every rank
            logs_by_rank.append(record_rank(adapter, rank))
        else:
            with open_as_rank(config, rank, world_size, cores) as adapter:
                logs_by_rank.append(record_rank(adapter, rank))

    traits = adapter.traits
    if traits.pieces:  # a stream's plan lists its pieces, which then stand in for its samples
        traits = replace(traits, size=traits.pieces, shuffles=False)
    epochs = list(zip(*logs_by_rank, strict=True))
    skipped = without_a_pair(config)
    evidence = SampleEvidence(epochs, traits, both_epochs_whole(epochs), skipped_checks=skipped)
    evidence = with_single_rank_pass(evidence, config, cores, budget)
    return evidence, adapter.notes | _describe_simulation(evidence)


def _record_cheaply(
    adapter: LoaderAdapter, rank: int, world_size: int, epoch: int, budget: TimeBudget
) -> EpochLog:
    """Log an epoch from the plan or the sampler if possible, and otherwise read it."""
    if adapter.traits.knows_order:
        return record_plan(adapter, rank, world_size, epoch, budget)
    dataset = adapter.dataset
    # Without a DistributedSampler, only content shows whether the ranks share one dataset.
    steps = dataset.sampler_indices(epoch) if dataset and adapter.traits.is_sharded else None
    if steps is None:
        return record_epoch(adapter, rank, epoch, budget)
    return record_steps(steps, rank, "index", budget)


def _describe_simulation(evidence: SampleEvidence) -> Notes:
    """Return the simulation's details, and a warning of what it can't show."""
    logs, traits = evidence.logs, evidence.traits
    steps = [log.steps for log in logs]
    costs = [log.step_costs.load(min(steps)) for log in logs]
    notes = Notes()
    notes.details["simulation"] = {
        "ranks": len(logs),
        "steps": None if traits.pieces else [min(steps), max(steps)],
        "idle_share": idle_share(costs) if min(steps) else None,
    }
    if traits.pieces:
        notes.details["sample_unit"] = "pieces"
    limit = "reads no sample" if traits.knows_order else "collectives in your code exchange nothing"
    notes.warnings.append(
        f"This is a simulation of {len(logs):,} ranks on one machine. It does not test resuming, "
        f"and {limit}."
    )
    return notes
