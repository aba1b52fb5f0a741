"""Faults of a loader's workers: idle ones, copied generators and copied memory."""

from collections import defaultdict
from collections.abc import Sequence

from harness.adapters.base import LoaderTraits
from harness.results.record import Finding
from harness.tasks.audit.findings import finding
from harness.tasks.audit.ledger import EpochLog

_COPIED_BYTES = 30 * 10**6  # Python alone copies about a third of that


def judge_workers(ledgers: Sequence[EpochLog], traits: LoaderTraits) -> list[Finding]:
    return [*_idle(ledgers, traits), *_same_random(ledgers), *_copied(ledgers)]


def _idle(ledgers: Sequence[EpochLog], traits: LoaderTraits) -> list[Finding]:
    """Workers take turns, so each has had its own once there are as many steps."""
    idle = {
        own.rank: set(range(traits.workers)) - set(own.workers.load().tolist())
        for own in ledgers
        if traits.is_stream and (len(own.keys) if own.whole else own.steps) >= traits.workers
    }
    if not (count := sum(map(len, idle.values()))):
        return []
    return [
        finding(
            "idle_workers",
            f"{count:,} of {traits.workers * len(ledgers):,} workers delivered nothing",
            "Cut the data into at least as many shards as there are workers on all ranks.",
            fails=False,
            count=count,
            ranks=[rank for rank, own in idle.items() if own],
            workers=set().union(*idle.values()),
        )
    ]


def _same_random(ledgers: Sequence[EpochLog]) -> list[Finding]:
    """A generator that two workers drew from, along the same sequence."""
    users = defaultdict(list)
    for ledger in ledgers:
        for worker, states in ledger.drawn_from.items():
            for name, state in states.items():
                users[ledger.rank, name, state].append(worker)
    if not (shared := {key: own for key, own in users.items() if len(own) > 1}):
        return []
    return [
        finding(
            "same_random_across_workers",
            "Workers draw the same random numbers from a generator",
            "Seed it in each worker from get_worker_info().seed, or for each sample and epoch.",
            fails=False,
            count=max(map(len, shared.values())),
            examples=sorted({name for _, name, _ in shared}),
            ranks=[rank for rank, _, _ in shared],
            workers=[worker for own in shared.values() for worker in own],
        )
    ]


def _copied(ledgers: Sequence[EpochLog]) -> list[Finding]:
    grown = {
        (own.rank, worker): size
        for own in ledgers
        for worker, size in own.copied_bytes.items()
        if size > _COPIED_BYTES
    }
    if not grown:
        return []
    return [
        finding(
            "memory_growth",
            f"Workers each copied up to {max(grown.values()) / 1e6:,.0f} MB of their parent",
            "Reading Python objects writes their reference counts. Keep the dataset's records in "
            "NumPy or Arrow arrays.",
            fails=False,
            count=len(grown),
            ranks=[rank for rank, _ in grown],
            workers=[worker for _, worker in grown],
        )
    ]
