"""`memory_growth`: forked workers copy much of their parent's memory."""

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding

_MAX_COPIED_BYTES = 30 * 10**6  # Python alone copies about a third of that


def check(evidence: Evidence) -> list[Finding]:
    grown = {
        (log.rank, worker): copied
        for log in evidence.logs
        for worker, copied in log.copied_bytes.items()
        if copied > _MAX_COPIED_BYTES
    }
    if not grown:
        return []
    finding = make_finding(
        "memory_growth",
        f"Workers each copied up to {max(grown.values()) / 1e6:,.0f} MB of their parent",
        "Reading Python objects writes their reference counts. Keep the dataset's records in "
        "NumPy or Arrow arrays.",
        fails=False,
        count=len(grown),
        ranks=[rank for rank, _ in grown],
        workers=[worker for _, worker in grown],
    )
    return [finding]
