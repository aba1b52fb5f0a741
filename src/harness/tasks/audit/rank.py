"""One rank's work in `task=audit`: gather the evidence and, on rank 0, judge it."""

import math
import time

from harness.config.settings import AuditConfig
from harness.loading.config import LoaderConfig
from harness.results.result import Audit
from harness.system.notes import Notes
from harness.tasks.audit.epoch_log import all_ended, key_kind_of
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.gather.real_ranks import gather_from_ranks
from harness.tasks.audit.gather.recording import SeveralLoadersError, TimeBudget
from harness.tasks.audit.gather.simulated_ranks import simulate_ranks
from harness.tasks.audit.judge import judge
from harness.tasks.audit.task import AuditReport
from harness.trials.protocol import RankContext
from harness.trials.rank_group import join_ranks

_TOLD_APART_BY = {"id": "their ids", "index": "sampler indices and content", "content": "content"}
_NEED_TO_SEE_WORKERS = ("idle_workers", "same_random_across_workers", "memory_growth")


def audit_rank(
    context: RankContext, config: LoaderConfig, options: AuditConfig, other: LoaderConfig | None
) -> AuditReport | None:
    """Take part in an audit. Rank 0 returns the report, and the others None."""
    placement, heartbeat = context.placement, context.heartbeat
    peers = None if options.simulate_ranks else join_ranks(context, config)
    began = time.time()

    def report(stage: str | None) -> None:
        heartbeat.enter(stage or heartbeat.stage, (time.time() - began) / options.budget_s)

    budget = TimeBudget(began + options.budget_s, report)
    heartbeat.due = budget.deadline
    report("opening the loader")
    try:
        if peers is not None:
            gathered = gather_from_ranks(config, other, placement, peers, budget)
        else:
            assert options.simulate_ranks
            gathered = simulate_ranks(config, options.simulate_ranks, placement.cores, budget)
    except SeveralLoadersError as several:
        return AuditReport(Audit(), Notes(), parts=several.args)
    heartbeat.due = math.inf  # no code of the user's runs from here on
    report("judging")
    return None if gathered is None else _report(*gathered, options.strict)


def _report(evidence: Evidence, notes: Notes, strict: bool) -> AuditReport:
    """Judge the evidence, and add notes on how far the verdict can be trusted."""
    audit = judge(evidence, strict=strict)
    notes.details["told_apart_by"] = _TOLD_APART_BY.get(key_kind_of(evidence.logs))
    notes.details["epochs_seen"] = sum(all_ended(logs) for logs in evidence.epochs)
    if evidence.swaps.may_be_more:
        notes.details["may_be_more_swaps"] = True
    if not evidence.traits.shows_workers:
        notes.details["unchecked"] = list(_NEED_TO_SEE_WORKERS)
    if not evidence.is_complete and not evidence.traits.is_endless:
        notes.warnings.append("audit.budget_s ran out before all was checked.")
    elif audit.verdict != "fail":
        notes.warnings += evidence.doubts
    contact_sheet = evidence.backends.contact_sheet if evidence.backends else None
    return AuditReport(audit, notes, contact_sheet, droppable=evidence.traits.droppable)
