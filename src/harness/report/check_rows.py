"""The summary's rows on what an audit or a scan found."""

import math
import shlex

from harness.report.formatting import abridged, counted, figure, unit_of
from harness.results.details import WORKER_KINDS, TrainedTokens
from harness.results.result import FINDING_KINDS, Result
from harness.results.settings import flatten
from harness.system.errors import bad_place

_OF_CONTENT = ("not_finite", "value_range", "bad_labels", "wrong_sample")


def audit_verdict(result: Result) -> list[str]:
    """Give the verdict with the counts behind it, and then each finding."""
    audit = result.audit
    settings = flatten(result.config)
    task = settings.get("task")
    findings = [
        f"{each.kind} ({'accepted' if each.accepted else each.severity}): {each.message}"
        for each in audit.findings
    ]
    if audit.delivered is None:
        return [] if task == "scan" else [audit.verdict, *findings]

    goes_round = audit.verdict == "partial" and audit.delivered > (audit.expected or math.inf)
    # "480 of 480" would hide that repeats took the places of what is missing.
    is_total_misleading = goes_round or (audit.missing and audit.delivered == audit.expected)
    of_expected = "" if audit.expected is None or is_total_misleading else f" of {audit.expected:,}"
    counts = f"{audit.delivered:,}{of_expected} {unit_of(result)}"
    counts += f", {audit.skipped:,} skipped" if audit.skipped else ""
    at_least = "at least " if result.details.may_be_more_swaps else ""
    for fault, count in {"missing": audit.missing, "repeated": audit.duplicated}.items():
        counts += f", {at_least}{count:,} {fault}" if count else ""

    verdict = verdict_with_warnings(result)
    if audit.verdict == "pass":
        line = f"{verdict}: {counts}{'' if audit.missing or audit.duplicated else ', each once'}"
    elif audit.verdict == "partial":
        line = f"{verdict}: {'' if findings else 'no fault in '}the first {counts}"
        if result.details.is_endless:
            line += "; the loader has no end"
        elif goes_round:
            line += "; the loader goes on past its epoch's end"
        elif task == "audit":
            line += "; raise audit.budget_s to see the whole epoch"
    else:  # "FAIL: 480 of 480 samples" alone would read as if all were faulty
        line = f"{verdict}: {'' if audit.missing or audit.duplicated else 'saw '}{counts}"
    if audit.not_checked and task != "audit":  # whose own rows say so
        line += f". Not checked: {_checks(audit.not_checked)}"
    return [line, *findings]


def verdict_with_warnings(result: Result) -> str:
    """Give the audit's verdict, so that a plain "pass" hides no warning."""
    verdict = "FAIL" if result.audit.verdict == "fail" else result.audit.verdict
    warnings = open_warnings(result)
    return f"{verdict} with {counted(warnings, 'warning')}" if warnings else verdict


def open_warnings(result: Result) -> int:
    """Count the findings that fail nothing, and that `audit.accept` does not name."""
    return sum(each.severity == "warning" and not each.accepted for each in result.audit.findings)


def _checks(kinds: list[str]) -> str:
    """Name some checks as a user would. Those of what the batches hold go by one name."""
    names = [FINDING_KINDS.get(kind, kind.replace("_", " ")) for kind in kinds]
    if set(_OF_CONTENT) <= set(kinds):
        names = [name for kind, name in zip(kinds, names, strict=True) if kind not in _OF_CONTENT]
        names.append("what the batches hold")
    return "; ".join(names)


def audit_scope(result: Result) -> list[str]:
    """Say what the audit looked at, and what it could not see."""
    details = result.details
    if details.epochs_seen is None:
        return []
    ranks = details.simulation.ranks if details.simulation else result.world_size
    parts = [f"{counted(details.epochs_seen, 'whole epoch')} on {counted(ranks, 'rank')}"]
    if details.data_loaders:
        parts.append(f"{details.data_loaders} loaders")
    if details.told_apart_by:
        parts.append(f"samples told apart by {details.told_apart_by}")
    if details.plan_checked:
        parts.append("the whole plan")
    unchecked = details.unchecked or []
    if any(kind in unchecked for kind in WORKER_KINDS):
        parts.append("not the workers, which can't be seen")
    if others := [name for name in unchecked if name not in WORKER_KINDS]:
        parts.append(f"not checked: {_checks(others)}")
    return ["; ".join(parts)]


def resuming(result: Result) -> list[str]:
    """Say in how many ways the loader was resumed, or why it was not."""
    seconds = result.details.resume_s
    if seconds is None:
        return []
    if not seconds:
        return [f"not tested: {'time ran out' if result.details.has_state else 'it has no state'}"]
    mismatched = any(finding.kind == "resume_mismatch" for finding in result.audit.findings)
    ways = f"{'tried' if mismatched else 'no fault'} in {counted(len(seconds), 'way')}"
    return [f"{ways}; up to {figure(max(seconds.values()))} s to the first batch"]


def simulated_ranks(result: Result) -> list[str]:
    simulation = result.details.simulation
    if simulation is None:
        return []
    parts = [counted(simulation.ranks, "rank")]
    if simulation.steps:
        steps = " to ".join(f"{count:,}" for count in sorted(set(simulation.steps)))
        parts.append(f"{steps} steps each")
    if simulation.idle_share is not None:
        parts.append(f"uneven work would idle them {simulation.idle_share:.1%} of the time")
    return [", ".join(parts)]


def comparison(result: Result) -> list[str]:
    """Say how the loader compares with the backend or the loader that `audit.against` names."""
    if other := result.details.against_loader:
        differ = any(finding.kind == "samples_differ" for finding in result.audit.findings)
        answer = "other samples" if differ else "no difference" if other.samples else "unknown"
        pairs = counted(other.samples, "pair")
        return [f"{other.target}: {answer}, from {pairs} matched by {other.matched_by}"]
    against = result.details.against
    if against is None:
        return []
    line = f"{against.backend}, over {counted(against.steps, 'step')}"
    if against.greatest_pixel_gap is not None:
        line += f"; pictures differ by up to {against.greatest_pixel_gap:.1%}"
    return [line, against.contact_sheet] if against.contact_sheet else [line]


def scanned_files(result: Result) -> list[str]:
    """Count the usable files, list the bad ones, and say how to leave those out."""
    details, scan = result.details, result.details.scan
    if scan is None or details.files is None:
        return []
    depth = "read whole" if scan.decoded else "headers only"
    lines = [f"{counted(details.files, 'usable file')}, {depth}; {scan.bad:,} bad files or rows"]
    bad_files = details.bad_files or {}
    lines += abridged([bad_place(*entry) for entry in bad_files.items()], "bad_files")
    if scan.bad:
        lines.append(f"To go on without them: {shlex.quote('data.exclude=' + scan.exclude)}")
    return lines


def trained_tokens(result: Result) -> list[str]:
    """Say how much of each file of conversations is trained on, and show it on one row."""
    lines = []
    for path, file in (result.details.trained_tokens or {}).items():
        if isinstance(file, TrainedTokens):  # and not redacted
            count = f" {file.trained:,} of {file.tokens:,} tokens," if file.tokens else ""
            lines.append(f"{path}:{count} in brackets here: {file.example}")
    return abridged(lines, "trained_tokens")


def scan_remarks(result: Result) -> list[str]:
    scan = result.details.scan
    if scan is None:
        return []
    return [
        f"{remark.count:,} {remark.what}"
        + (f", such as {remark.examples[0]}" if remark.examples else "")
        for remark in scan.remarks.values()
    ]
