"""`idle_workers`: some of a stream's workers deliver nothing."""

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    if not evidence.traits.is_stream:
        return []
    workers = evidence.traits.workers
    idle_by_rank = {}
    for log in evidence.logs:
        # A finished epoch needs a sample for each worker. In an unfinished one, workers take
        # turns, so each has had a turn once they have made as many batches.
        batches = log.batches_made.total()
        if batches and (len(log.keys) if log.ended else batches) >= workers:
            idle_by_rank[log.rank] = set(range(workers)) - log.batches_made.keys()
    count = sum(map(len, idle_by_rank.values()))
    if not count:
        return []
    finding = make_finding(
        "idle_workers",
        f"{count:,} of {workers * len(evidence.logs):,} workers delivered nothing",
        "Cut the data into at least as many shards as there are workers on all ranks.",
        fails=False,
        count=count,
        ranks=[rank for rank, idle in idle_by_rank.items() if idle],
        workers=[worker for idle in idle_by_rank.values() for worker in idle],
    )
    return [finding]
