"""The one judge of samples: it runs every check on the evidence, and gives the verdict.

Bench, audit and watch all call `judge`. Each check decides from the evidence whether it applies
and how severe its finding is, so a check that is added to `CHECKS` runs in every task.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.evidence.epoch_log import KeyKind, key_kind_of
from harness.evidence.samples import SampleEvidence, SkippedCheck
from harness.results.details import WORKER_KINDS
from harness.results.result import Audit, Finding
from harness.verdicts.assessment import Assessment, assess
from harness.verdicts.comparisons import check_backend_mismatch, check_samples_differ
from harness.verdicts.coverage import (
    check_duplicated,
    check_missing,
    check_off_plan,
    check_swapped_samples,
)
from harness.verdicts.dataset_state import check_memory_leak, check_stale_epoch, check_wrong_sample
from harness.verdicts.replays import check_replayed_batches
from harness.verdicts.resuming import check_resume_mismatch
from harness.verdicts.shuffling import check_poor_shuffle, check_same_order_every_epoch
from harness.verdicts.splits import check_splits
from harness.verdicts.values import (
    check_bad_labels,
    check_not_finite,
    check_value_range,
    check_wasted_padding,
    differing_ranges,
    skipped_value_checks,
    unseen_labels,
)
from harness.verdicts.workers import (
    check_idle_workers,
    check_memory_growth,
    check_same_random_across_workers,
    check_uneven_steps,
)

Check = Callable[[Assessment], list[Finding]]
# Is given the evidence of a training loader, and then that of its validation loader.
PairCheck = Callable[[SampleEvidence, SampleEvidence], Sequence[Finding | SkippedCheck]]

_WORST_FIRST = ("fail", "partial", "unchecked", "pass")
_COUNTS = ("expected", "delivered", "missing", "duplicated", "padded", "skipped")


class Judgement(NamedTuple):
    """The audit of one loader, and how far it can be trusted."""

    audit: Audit
    key_kind: KeyKind  # what told samples apart
    unchecked: list[str]  # the checks that were not made, by their kind of finding or their name
    caveats: list[str]  # sentences on why not, and on how else a fault could have gone unseen


def _check_second_epoch(evidence: Assessment) -> list[Finding]:
    if len(evidence.epochs) < 2:
        return []
    second = replace(evidence, epochs=evidence.epochs[1:], earlier=evidence.logs, misread=())
    return _prefixed("In epoch 1: ", _run_checks(second, _EPOCH_CHECKS))


def _check_plan(evidence: Assessment) -> list[Finding]:
    """Check both epochs of the plan, which may reach further than the loader did."""
    if evidence.plan is None:
        return []
    findings = _run_checks(assess(evidence.plan), [*_EPOCH_CHECKS, _check_second_epoch])
    return _prefixed("In the plan: ", findings)


# These look at one epoch, and so also run on the second epoch and on the plan.
_EPOCH_CHECKS = (check_off_plan, check_uneven_steps, check_missing, check_duplicated)

# Findings of equal severity are reported in this order.
CHECKS: Sequence[Check] = (
    check_wrong_sample,
    check_stale_epoch,
    check_replayed_batches,
    *_EPOCH_CHECKS,
    _check_second_epoch,
    check_same_order_every_epoch,
    check_poor_shuffle,
    check_idle_workers,
    check_same_random_across_workers,
    check_memory_leak,
    check_memory_growth,
    _check_plan,
    check_swapped_samples,
    check_resume_mismatch,
    check_backend_mismatch,
    check_samples_differ,
    check_not_finite,
    check_value_range,
    check_bad_labels,
    check_wasted_padding,
)

# What these return belongs to the validation loader's audit.
PAIR_CHECKS: Sequence[PairCheck] = (differing_ranges, unseen_labels)


def judge(seen: SampleEvidence) -> Judgement:
    """Return the findings, the first epoch's counts and the verdict."""
    paired = [each for check in PAIR_CHECKS if seen.training for each in check(seen.training, seen)]
    paired += check_splits(seen)
    not_made = [each for each in paired if isinstance(each, SkippedCheck)]
    evidence = assess(replace(seen, skipped_checks=[*seen.skipped_checks, *not_made]))
    findings = _run_checks(evidence, CHECKS)
    findings += [each for each in paired if isinstance(each, Finding)]
    findings.sort(key=lambda finding: finding.severity != "failure")

    coverage = evidence.coverage
    audit = Audit(
        expected=coverage.expected,
        delivered=sum(log.delivered.samples for log in evidence.logs),
        missing=coverage.missing,
        duplicated=coverage.duplicated,
        padded=sum(log.padded for log in evidence.logs),
        skipped=sum(log.skipped for log in evidence.logs),
        findings=findings,
    )
    if swapped := len(evidence.swaps.indices):  # each loses one sample and repeats another
        audit.missing = (audit.missing or 0) + swapped
        audit.duplicated = (audit.duplicated or 0) + swapped

    skipped, doubts = _skipped_checks(evidence), _doubts(evidence)
    if not evidence.is_complete and not evidence.repeats_are_uncertain:
        audit.verdict = "partial"
    elif doubts or evidence.repeats_are_uncertain or any(each.is_needed for each in skipped):
        audit.verdict = "unchecked"
    else:
        audit.verdict = "pass"
    audit.verdict_without_findings = audit.verdict
    if any(finding.severity == "failure" for finding in findings):
        audit.verdict = "fail"
    unchecked = _unchecked(evidence, skipped, audit)
    found = {finding.kind for finding in findings}
    beyond = [kind for kind in _beyond_the_task(evidence) if kind not in found]
    audit.not_checked = list(dict.fromkeys([*unchecked, *beyond]))

    caveats = [each.why for each in skipped]
    if evidence.swaps.warning:
        caveats.append(evidence.swaps.warning)
    # A doubt may be due only to a lack of time, and matters little beside a failure.
    if audit.verdict != "fail" and (evidence.is_complete or evidence.traits.is_endless):
        caveats += doubts
    return Judgement(audit, key_kind_of(evidence.logs), unchecked, caveats)


def _beyond_the_task(evidence: Assessment) -> list[str]:
    """Return the checks for which the task gathered no evidence."""
    kinds = [] if evidence.resumes else ["resume_mismatch"]
    if len(evidence.epochs) < 2 and evidence.is_training:
        kinds.append("same_order_every_epoch")
    if not evidence.traits.is_builtin and not any(log.reports for log in evidence.logs):
        kinds += ["not_finite", "value_range", "bad_labels", "wrong_sample"]
    elif evidence.is_watched and not evidence.traits.is_builtin:  # it reads no sample twice
        kinds.append("wrong_sample")
    return kinds


def _skipped_checks(evidence: Assessment) -> list[SkippedCheck]:
    """Return the checks that the task could not make, as far as they would have shown more."""
    skipped, traits = [*evidence.skipped_checks, *skipped_value_checks(evidence)], evidence.traits
    # Lists of indices that the user made for each rank may leave a hole between them.
    has_lists = traits.indices is not None and not traits.is_sharded
    if (why := evidence.single_rank.obstacle) and (traits.size is None or has_lists):
        skipped.append(SkippedCheck("missing", why, is_needed=True))
    return skipped


def _doubts(evidence: Assessment) -> list[str]:
    """Return the reasons why a fault could have gone unseen."""
    parts = evidence.expected, evidence.swaps, evidence.other_loader
    doubts = [part.doubt for part in parts if part and part.doubt]
    if not doubts and evidence.saw_whole_epoch and evidence.coverage.expected is None:
        return ["The size of the data is not known, so a lost sample would not have shown."]
    return doubts


def _unchecked(evidence: Assessment, skipped: Sequence[SkippedCheck], audit: Audit) -> list[str]:
    names = [] if evidence.traits.shows_workers else list(WORKER_KINDS)
    names += [kind for kind in ("missing", "duplicated") if getattr(audit, kind) is None]
    names += [each.name for each in skipped]
    found = {finding.kind for finding in audit.findings}
    return [name for name in dict.fromkeys(names) if name not in found]


def _run_checks(evidence: Assessment, checks: Sequence[Check]) -> list[Finding]:
    """Return the checks' findings. A kind is reported a second time only if it is then worse."""
    findings: list[Finding] = []
    for check in checks:
        for finding in check(evidence):
            reported = {earlier.severity for earlier in findings if earlier.kind == finding.kind}
            if "failure" not in reported and finding.severity not in reported:
                findings.append(finding)
    return findings


def _prefixed(prefix: str, findings: list[Finding]) -> list[Finding]:
    for finding in findings:
        finding.message = prefix + finding.message
    return findings


def joined_audit(audits: Mapping[str, Audit]) -> Audit:
    """Add up the audits of the loaders that one target joins, as a CombinedLoader does.

    The result has the worst verdict, the total counts, and each finding under its `data.pick`.
    """
    joined = Audit(verdict=min((a.verdict for a in audits.values()), key=_WORST_FIRST.index))
    joined.not_checked = list(dict.fromkeys(k for a in audits.values() for k in a.not_checked))
    for name in _COUNTS:
        counts = [getattr(audit, name) for audit in audits.values()]
        setattr(joined, name, None if None in counts else sum(counts))
    joined.findings = [
        finding.model_copy(update={"message": f"In data.pick={pick}: {finding.message}"})
        for pick, audit in audits.items()
        for finding in audit.findings
    ]
    joined.findings.sort(key=lambda finding: finding.severity != "failure")
    return joined
