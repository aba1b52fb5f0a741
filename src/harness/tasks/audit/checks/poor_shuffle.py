"""`poor_shuffle`: samples that are stored together still come together, as with a small buffer.

It is judged on the first samples of rank 0.
"""

import numpy as np

from harness.loading.plan import Ids
from harness.results.result import Finding
from harness.tasks.audit import order
from harness.tasks.audit.epoch_log import DETAILED_SAMPLES, EpochLog
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding

_MIN_SAMPLES = 200
_MIN_STEPS = 8
_MAX_CORRELATION = 0.5  # between samples that are one batch apart
_NEAR = 0.1  # of an epoch; a full shuffle puts neighbours 0.29 apart, at the median


def check(evidence: Evidence) -> list[Finding]:
    traits, log = evidence.traits, evidence.logs[0]
    has_builtin_sampler = traits.is_builtin and not traits.is_opaque
    if has_builtin_sampler or not order.has_order_to_check(traits):
        return []
    if len(log.keys) < _MIN_SAMPLES or log.steps < _MIN_STEPS:
        return []
    symptom = _find_symptom(evidence)
    if symptom is None:
        return []
    finding = make_finding(
        "poor_shuffle",
        f"The shuffle is too local: {symptom}",
        "Shuffle the data once where it is stored, or use a larger buffer and more shards.",
        fails=False,
        count=len(log.keys),
        ranks=[log.rank],
    )
    return [finding]


def _find_symptom(evidence: Evidence) -> str | None:
    """Return what shows that the shuffle is too local, or None if nothing does."""
    log = evidence.logs[0]
    batch_size = int(log.step_sizes.load().max())
    distance = None
    if len(evidence.epochs) > 1 and evidence.expected.keys_are_stable:
        distance = _neighbour_distance(log, evidence.epochs[1][0], batch_size)
    if distance is None and not (evidence.traits.shuffles or order.looks_shuffled(evidence.logs)):
        return None  # nothing says that it means to shuffle

    correlations = {
        name: _correlation(log, values, batch_size)
        for name, values in _fields_to_correlate(log).items()
    }
    if correlations:
        name, correlation = max(correlations.items(), key=lambda item: item[1])
        if correlation > _MAX_CORRELATION and (distance is None or distance < 2 * _NEAR):
            field = name or "the value"
            return f"`{field}` correlates {correlation:.2f} from one batch to the next"
    elif distance is not None and distance < _NEAR:
        return f"Samples that come together stay within {distance:.0%} of an epoch of each other"
    return None


def _fields_to_correlate(log: EpochLog) -> dict[str, Ids]:
    """Return the fields that look like labels, or without any, all that are not constant."""
    fields = {name: values for name, values in order.integer_fields(log).items() if np.ptp(values)}
    labels = {
        name: values for name, values in fields.items() if 2 * len(np.unique(values)) < len(values)
    }
    return labels or fields


def _correlation(log: EpochLog, values: Ids, lag: int) -> float:
    """Return how a field correlates with itself `lag` samples later in the same worker."""
    parts = [part for part in order.split_by_worker(log, values) if len(part) > lag]
    if not parts:
        return 0.0
    earlier = np.concatenate([part[:-lag] for part in parts])
    later = np.concatenate([part[lag:] for part in parts])
    if not np.ptp(earlier) or not np.ptp(later):
        return 0.0
    return float(np.corrcoef(earlier, later)[0, 1])


def _neighbour_distance(first: EpochLog, second: EpochLog, lag: int) -> float | None:
    """Return how far apart samples are in the second epoch that were `lag` apart in the first.

    It is the median, as a share of the epoch. It is None if the order stayed the same, or if too
    few samples came in both epochs.
    """
    before, after = first.keys.load(DETAILED_SAMPLES), second.keys.load(DETAILED_SAMPLES)
    if not len(after) or np.array_equal(before, after):
        return None
    by_key = np.argsort(after)
    positions = by_key.take(np.searchsorted(after, before, sorter=by_key), mode="clip")
    positions = positions[after[positions] == before]
    if len(positions) < max(_MIN_SAMPLES, 2 * lag):
        return None
    return float(np.median(np.abs(positions[lag:] - positions[:-lag])) / len(after))
