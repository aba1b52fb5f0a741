"""`same_random_across_workers`: two workers draw the same random numbers.

They may be workers of one rank, of two ranks, or of two epochs.
"""

from collections import defaultdict
from typing import NamedTuple

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding

_FIX_WORKERS = "Seed it in each worker from get_worker_info().seed, or for each sample and epoch."
_FIX_RANKS = "Add the rank to the seed that the DataLoader or torch.manual_seed is given."


class _Worker(NamedTuple):
    epoch: int
    rank: int
    number: int


def check(evidence: Evidence) -> list[Finding]:
    workers_by_stream = defaultdict(list)
    for epoch, logs in enumerate(evidence.epochs):
        for log in logs:
            for number, streams in log.random_streams.items():
                for generator, stream in streams.items():
                    # One that is seeded for each sample is meant to give that sample the same
                    # numbers, wherever and whenever it is read.
                    scope = (epoch, log.rank) if stream < 0 else None
                    workers_by_stream[generator, stream, scope].append(
                        _Worker(epoch, log.rank, number)
                    )
    shared = {stream: workers for stream, workers in workers_by_stream.items() if len(workers) > 1}
    if not shared:
        return []
    groups = shared.values()
    in_one_rank = any(len({w[:2] for w in workers}) < len(workers) for workers in groups)
    across_ranks = any(len({w.rank for w in workers}) > 1 for workers in groups)
    across_epochs = any(len({w.epoch for w in workers}) > 1 for workers in groups)
    scopes = {"worker": in_one_rank, "rank": across_ranks, "epoch": across_epochs}
    who = " and ".join(f"every {scope}" for scope, is_alike in scopes.items() if is_alike)
    finding = make_finding(
        "same_random_across_workers",
        f"{who.capitalize()} draws the same random numbers from a generator",
        _FIX_WORKERS if in_one_rank or across_epochs else _FIX_RANKS,
        fails=False,
        count=max(len({w[1:] for w in workers}) for workers in groups),
        examples=sorted({generator for generator, _, _ in shared}),
        ranks=[worker.rank for workers in groups for worker in workers],
        workers=[worker.number for workers in groups for worker in workers],
    )
    return [finding]
