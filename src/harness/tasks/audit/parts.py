"""Adding up the audits of the loaders that one target joins, as Lightning's CombinedLoader does."""

from collections.abc import Mapping

from harness.results.result import Audit

_WORST_FIRST = ("fail", "partial", "unchecked", "pass")
_COUNTS = ("expected", "delivered", "missing", "duplicated", "padded", "skipped")


def joined_audit(audits: Mapping[str, Audit]) -> Audit:
    """Return the worst verdict, the total counts, and each finding under its loader's name."""
    joined = Audit(verdict=min((a.verdict for a in audits.values()), key=_WORST_FIRST.index))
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
