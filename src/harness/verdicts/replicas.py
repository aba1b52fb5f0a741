"""Telling which ranks are meant to read the same samples.

A *replica* is one copy of the model. Under data parallelism each rank is a replica. Under tensor,
pipeline or context parallelism several ranks share one, and read the same samples. Those samples
are counted and audited once, on one rank of each replica.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.evidence.epoch_log import DETAILED_SAMPLES, EpochLog
from harness.evidence.samples import SampleEvidence


def counted_ranks(logs: Sequence[EpochLog], world_size: int | None = None) -> set[int]:
    """Return one rank of each replica, or every rank if the evidence shows no shared replicas.

    `world_size` is needed only if some ranks have no log.
    """
    replicas = _replicas(logs, world_size or len(logs)) or [[log] for log in logs]
    return {max(ranks, key=lambda log: log.ended).rank for ranks in replicas}


def covers_every_replica(logs: Sequence[EpochLog], world_size: int) -> bool:
    """Return whether these ranks read for the whole job, as the first stages of a pipeline do."""
    replicas = _replicas(logs, world_size)
    return bool(replicas and logs[0].replica and len(replicas) == logs[0].replica[1])


def one_rank_per_replica(evidence: SampleEvidence) -> SampleEvidence:
    """Return the evidence without the ranks that only repeat another rank of their replica."""
    counted = counted_ranks(evidence.logs, evidence.world_size)
    if len(counted) == len(evidence.logs):
        return evidence
    datasets = zip(evidence.logs, evidence.datasets, strict=False)
    return replace(
        evidence,
        epochs=[[log for log in logs if log.rank in counted] for logs in evidence.epochs],
        datasets=[dataset for log, dataset in datasets if log.rank in counted],
    )


def _replicas(logs: Sequence[EpochLog], world_size: int) -> list[list[EpochLog]] | None:
    """Group the logs by the replica that each names, or return None if that can't be right."""
    by_number, counts = defaultdict(list), set()
    for log in logs:
        if log.replica is None:
            return None
        by_number[log.replica[0]].append(log)
        counts.add(log.replica[1])
    if len(counts) != 1:
        return None
    # All replicas are equally large, so one with more than its share of the ranks is a mistake.
    ranks_of_each = world_size // (counts.pop() or len(by_number))
    for first, *others in by_number.values():
        if len(others) >= ranks_of_each or not all(_read_alike(first, log) for log in others):
            return None
    return list(by_number.values())


def _read_alike(first: EpochLog, second: EpochLog) -> bool:
    if first.ended and second.ended and first.delivered != second.delivered:
        return False
    if "content" in (first.key_kind, second.key_kind):  # augmentation may differ between ranks
        return True
    length = min(DETAILED_SAMPLES, len(first.keys), len(second.keys))
    return np.array_equal(first.keys.load(length), second.keys.load(length))
