"""Counting the ids that ranks delivered, against the plan and against the catalog."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.contracts.plan import PADDING, Ids
from harness.results.record import Audit, Finding


class Seen(NamedTuple):
    """One rank's slots, step after step, as far as it got in the first epoch."""

    delivered: Ids
    planned: Ids | None  # None under a native reader
    skipped: Ids  # reported as unreadable
    owed: int = 0  # of a stream: the samples in the pieces that it read


def audit_epoch(ranks: Sequence[Seen], expected: int | None, whole: bool) -> Audit:
    """`expected` is the samples in a whole epoch, by the catalog, so it checks the plan too."""
    slots = np.concatenate([rank.delivered for rank in ranks])
    delivered = np.sort(slots[slots != PADDING])
    repeats = delivered[1:][delivered[1:] == delivered[:-1]]

    # A native reader may give a bad sample to another rank in a later epoch.
    skipped = len({id_ for rank in ranks if rank.planned is None for id_ in rank.skipped.tolist()})
    absent: list[int] = []
    findings = []
    for number, rank in enumerate(ranks):
        if rank.planned is None:
            continue
        excused = np.isin(rank.planned, rank.skipped) & (rank.delivered == PADDING)
        skipped += int(excused.sum())
        wrong = (rank.delivered != rank.planned) & ~excused
        if wrong.any():
            absent += np.setdiff1d(rank.planned[wrong], np.append(delivered, PADDING)).tolist()
            message = f"Rank {number} strayed from its plan in {wrong.sum():,} slots."
            findings.append(Finding(kind="off_plan", message=message))

    distinct = len(delivered) - len(repeats)
    missing = max(len(absent), expected - skipped - distinct if whole and expected else 0)
    if missing:
        message = f"{missing:,} samples were not delivered{_such_as(absent)}."
        findings.append(Finding(kind="missing", message=message))
    if len(repeats):
        examples = _such_as(np.unique(repeats).tolist())
        message = f"{len(repeats):,} deliveries repeated a sample{examples}."
        findings.append(Finding(kind="duplicated", message=message))
    return Audit(
        verdict="fail" if findings else "pass" if whole else "partial",
        expected=expected,
        delivered=len(delivered),
        missing=missing,
        duplicated=len(repeats),
        padded=len(slots) - len(delivered) - skipped,
        skipped=skipped,
        findings=findings,
    )


def _such_as(ids: list[int]) -> str:
    return f", such as ids {', '.join(map(str, ids[:5]))}" if ids else ""
