"""The checks of how ranks and workers behave: their steps, random numbers and memory."""

from collections import Counter, defaultdict
from typing import NamedTuple

from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import make_finding

_FIX_WORKERS = "Seed it in each worker from get_worker_info().seed, or for each sample and epoch."
_FIX_RANKS = "Add the rank to the seed that the DataLoader or torch.manual_seed is given."
_MAX_COPIED_BYTES = 30 * 10**6  # Python alone copies about a third of that


def check_uneven_steps(evidence: Assessment) -> list[Finding]:
    """`uneven_steps`: ranks take different numbers of steps, so training would hang."""
    logs = evidence.logs
    ranks_by_steps = Counter(log.delivered.steps for log in logs)
    # A rank that has gone past another's end need not have ended itself: it may hang by now.
    if not any(log.ended and log.delivered.steps < max(ranks_by_steps) for log in logs):
        return []
    usual_steps = ranks_by_steps.most_common(1)[0][0]
    shortest = min(logs, key=lambda log: log.delivered.steps)
    longest = max(logs, key=lambda log: log.delivered.steps)
    fewest, most = shortest.delivered.steps, longest.delivered.steps
    finding = make_finding(
        "uneven_steps",
        f"Ranks take {fewest:,} to {most:,} steps, so training would hang",
        "Pad or cut every rank to one number of batches, or train under torch's Join.",
        fails=evidence.is_training,  # nothing hangs where no gradients are exchanged
        count=most - fewest,
        examples=[f"{log.delivered.steps:,} on rank {log.rank}" for log in (shortest, longest)],
        ranks=[log.rank for log in logs if log.delivered.steps != usual_steps],
    )
    return [finding]


def check_idle_workers(evidence: Assessment) -> list[Finding]:
    """`idle_workers`: some of a stream's workers deliver nothing."""
    if not evidence.traits.is_stream:
        return []
    workers = evidence.traits.workers
    idle_by_rank = {}
    for log in evidence.logs:
        # A finished epoch needs a sample for each worker. In an unfinished one, workers take
        # turns, so each has had a turn once they have made as many batches.
        batches = log.batches_made.total()
        if batches and (log.delivered.samples if log.ended else batches) >= workers:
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


class _Worker(NamedTuple):
    epoch: int
    rank: int
    number: int


def check_same_random_across_workers(evidence: Assessment) -> list[Finding]:
    """`same_random_across_workers`: two workers draw the same random numbers.

    They may be workers of one rank, of two ranks, or of two epochs.
    """
    if not evidence.is_training:
        return []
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
    who = " and every ".join(scope for scope, is_alike in scopes.items() if is_alike)
    finding = make_finding(
        "same_random_across_workers",
        f"Every {who} draws the same random numbers from a generator",
        _FIX_WORKERS if in_one_rank or across_epochs else _FIX_RANKS,
        fails=False,
        count=max(len({w[1:] for w in workers}) for workers in groups),
        examples=sorted({generator for generator, _, _ in shared}),
        ranks=[worker.rank for workers in groups for worker in workers],
        workers=[worker.number for workers in groups for worker in workers],
    )
    return [finding]


def check_memory_growth(evidence: Assessment) -> list[Finding]:
    """`memory_growth`: forked workers copy much of their parent's memory."""
    grown = {
        (log.rank, worker): copied
        for logs in evidence.epochs
        for log in logs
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
