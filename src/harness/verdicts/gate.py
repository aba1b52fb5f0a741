"""The last word on an audit: what a team accepts, and whether enough was checked to pass."""

import re

from harness.config.settings import AuditConfig
from harness.results.result import Audit, Result

_MOST_SKIPPED = 0.1  # of the files or samples, in an audit that passes
_ROW = re.compile(r" (line|row) \d+( of those after byte \d+)?$")


def apply_gate(audit: Audit, options: AuditConfig) -> None:
    """Mark the accepted findings, make the others failures if strict, and set the verdict anew."""
    for finding in audit.findings:
        finding.accepted = finding.kind in options.accept
        if options.strict and not finding.accepted:
            finding.severity = "failure"
    audit.findings.sort(key=lambda finding: (finding.accepted, finding.severity != "failure"))
    if any(each.severity == "failure" and not each.accepted for each in audit.findings):
        audit.verdict = "fail"
    elif audit.verdict == "fail":
        audit.verdict = audit.verdict_without_findings


def fails_gate(audit: Audit, options: AuditConfig) -> bool:
    """Say whether the command must exit with an error."""
    needs_checks = options.strict and "unchecked" not in options.accept
    return audit.verdict == "fail" or (needs_checks and audit.verdict == "unchecked")


def withhold_pass_if_much_was_skipped(result: Result) -> None:
    """Turn a pass into "unchecked" if `data.on_error=skip` left out much of the data."""
    audit, places = result.audit, result.details.skipped_files or {}
    rows = sum(bool(_ROW.search(place)) for place in places)
    files, samples = len(places) - rows, max(rows, audit.skipped or 0)
    share = max(
        files / (files + (result.details.files or 1)),
        samples / (samples + (audit.delivered or 1)),
    )
    if audit.verdict == "pass" and share > _MOST_SKIPPED:
        audit.verdict = "unchecked"
        result.warnings.append(f"About {share:.0%} of the data was skipped, and so not checked.")
