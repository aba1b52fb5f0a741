"""`uneven_steps`: ranks take different numbers of steps, so training would hang."""

from collections import Counter

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    logs = evidence.logs
    ranks_by_steps = Counter(log.steps for log in logs)
    # A rank that has gone past another's end need not have ended itself: it may hang by now.
    if not any(log.ended and log.steps < max(ranks_by_steps) for log in logs):
        return []
    usual_steps = ranks_by_steps.most_common(1)[0][0]
    shortest = min(logs, key=lambda log: log.steps)
    longest = max(logs, key=lambda log: log.steps)
    finding = make_finding(
        "uneven_steps",
        f"Ranks take {shortest.steps:,} to {longest.steps:,} steps, so training would hang",
        "Pad or cut every rank to one number of batches, or train under torch's Join.",
        fails=True,
        count=longest.steps - shortest.steps,
        examples=[f"{log.steps:,} on rank {log.rank}" for log in (shortest, longest)],
        ranks=[log.rank for log in logs if log.steps != usual_steps],
    )
    return [finding]
