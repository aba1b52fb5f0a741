"""`same_random_across_workers`: two workers of a rank draw the same random numbers."""

from collections import defaultdict

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    workers_by_stream = defaultdict(list)
    for log in evidence.logs:
        for worker, streams in log.random_streams.items():
            for generator, stream in streams.items():
                workers_by_stream[log.rank, generator, stream].append(worker)
    shared = {stream: workers for stream, workers in workers_by_stream.items() if len(workers) > 1}
    if not shared:
        return []
    finding = make_finding(
        "same_random_across_workers",
        "Workers draw the same random numbers from a generator",
        "Seed it in each worker from get_worker_info().seed, or for each sample and epoch.",
        fails=False,
        count=max(map(len, shared.values())),
        examples=sorted({generator for _, generator, _ in shared}),
        ranks=[rank for rank, _, _ in shared],
        workers=[worker for workers in shared.values() for worker in workers],
    )
    return [finding]
