"""`off_plan`: a built-in backend delivered other ids than its sampler planned."""

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    count = sum(log.off_plan for log in evidence.logs)
    if not count:
        return []
    finding = make_finding(
        "off_plan",
        f"{count:,} slots strayed from the plan",
        "Try another backend, and report it.",
        fails=True,
        count=count,
        ranks=[log.rank for log in evidence.logs if log.off_plan],
    )
    return [finding]
