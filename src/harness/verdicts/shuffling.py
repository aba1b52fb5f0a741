"""The checks of a training loader's order: `same_order_every_epoch` and `poor_shuffle`."""

from collections.abc import Iterator

import numpy as np

from harness.evidence.epoch_log import DETAILED_SAMPLES, EpochLog, key_kind_of
from harness.loading.plan import Ids
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import make_finding

_MIN_SAMPLES_FOR_ORDER = 8  # fewer may fall into any order by chance
_MIN_SAMPLES_FOR_MIXING = 200
_MIN_STEPS_FOR_MIXING = 8
_MAX_CORRELATION = 0.5  # between samples that are one batch apart
_NEAR = 0.1  # of an epoch; a full shuffle puts neighbours 0.29 apart, at the median


def check_same_order_every_epoch(evidence: Assessment) -> list[Finding]:
    """`same_order_every_epoch`: a loader that means to shuffle gives the same order twice."""
    if len(evidence.epochs) < 2 or not _means_to_shuffle(evidence):
        return []
    if any(each.name == "same_order_every_epoch" for each in evidence.skipped_checks):
        return []
    pairs = list(zip(evidence.epochs[0], evidence.epochs[1], strict=True))
    compared = sum(min(len(first.keys), len(second.keys)) for first, second in pairs)
    if compared < _MIN_SAMPLES_FOR_ORDER or not all(_have_same_order(*pair) for pair in pairs):
        return []
    if evidence.traits.is_builtin:
        fix = "There may be too few samples of each cost to swap."
    elif evidence.traits.sets_epoch:
        fix = "The loader is told each epoch, but its shuffle does not use it: add it to the seed."
        if evidence.traits.is_stream and evidence.traits.workers:
            fix += (
                " Persistent workers keep their first copy of the dataset, so there, hold the "
                "epoch in shared memory or pass persistent_workers=False."
            )
    elif evidence.is_watched and not evidence.traits.has_set_epoch:
        fix = "Shuffle with another seed in each epoch."
    elif evidence.is_watched:
        fix = "Call set_epoch(epoch) on the sampler, or on the stream, before each epoch."
    else:
        fix = (
            "Call set_epoch before each epoch (if your loop does, pass data.set_epoch=true). It "
            "reaches a dataset in persistent workers only through shared memory."
        )
    finding = make_finding(
        "same_order_every_epoch",
        f"Epoch 1 repeats the order of epoch 0, in all {compared:,} samples",
        fix,
        fails=False,
        count=compared,
        ranks=[log.rank for log in evidence.logs],
    )
    return [finding]


def _means_to_shuffle(evidence: Assessment) -> bool:
    traits = evidence.traits
    if not _has_order_to_check(evidence):
        return False
    if traits.shuffles or _looks_shuffled(evidence):
        return True
    return traits.has_set_epoch and not _is_in_order(evidence.logs[0])


def _is_in_order(log: EpochLog) -> bool:
    """Return whether some field only ever rises, within each worker."""
    return any(
        all((np.diff(part) > 0).all() for part in _split_by_worker(log, values))
        for values in _integer_fields(log).values()
    )


def _have_same_order(first: EpochLog, second: EpochLog) -> bool:
    length = min(DETAILED_SAMPLES, len(first.keys), len(second.keys))
    if np.array_equal(first.keys.load(length), second.keys.load(length)):
        return True
    if first.key_kind != "content":
        return False
    # Augmentation changes a sample's content, but not a field that numbers it.
    second_fields = _integer_fields(second)
    return any(
        _is_nearly_unique(values) and np.array_equal(values, second_fields.get(name, ()))
        for name, values in _integer_fields(first).items()
    )


def check_poor_shuffle(evidence: Assessment) -> list[Finding]:
    """`poor_shuffle`: samples that are stored together still come together.

    It is judged on the first samples of rank 0.
    """
    traits, log = evidence.traits, evidence.logs[0]
    has_only_starts = log.is_excerpt and log.key_kind == "content"
    if traits.knows_order or has_only_starts or not _has_order_to_check(evidence):
        return []
    if len(log.keys) < _MIN_SAMPLES_FOR_MIXING or log.steps < _MIN_STEPS_FOR_MIXING:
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


def _find_symptom(evidence: Assessment) -> str | None:
    """Return what shows that the shuffle is too local, or None if nothing does."""
    log = evidence.logs[0]
    batch_size = int(log.step_sizes.load().max())
    distance = None
    if len(evidence.epochs) > 1 and evidence.expected.keys_are_stable:
        distance = _neighbour_distance(log, evidence.epochs[1][0], batch_size)
    if distance is None and not (evidence.traits.shuffles or _looks_shuffled(evidence)):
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
    fields = {name: values for name, values in _integer_fields(log).items() if np.ptp(values)}
    labels = {
        name: values for name, values in fields.items() if 2 * len(np.unique(values)) < len(values)
    }
    return labels or fields


def _correlation(log: EpochLog, values: Ids, lag: int) -> float:
    """Return how a field correlates with itself `lag` samples later in the same worker."""
    parts = [part for part in _split_by_worker(log, values) if len(part) > lag]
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
    if len(positions) < max(_MIN_SAMPLES_FOR_MIXING, 2 * lag):
        return None
    return float(np.median(np.abs(positions[lag:] - positions[:-lag])) / len(after))


def _has_order_to_check(evidence: Assessment) -> bool:
    """Return whether the loader may be meant to shuffle, and its keys would show its order."""
    traits = evidence.traits
    # The ids of a built-in stream last for only one epoch.
    has_keys = key_kind_of(evidence.logs) != "none" and not traits.pieces
    return has_keys and evidence.is_training and traits.shuffles is not False


def _integer_fields(log: EpochLog) -> dict[str, Ids]:
    """Return whatever may number or label the first samples, their ids included, by name."""
    length = min(DETAILED_SAMPLES, len(log.keys))
    fields = {
        name: column.load(length)
        for name, column in log.integer_fields.items()
        if len(column) >= length
    }
    if log.key_kind in ("id", "index") and not log.id_names:
        fields[log.key_kind] = log.keys.load(length)
    return fields


def _split_by_worker(log: EpochLog, values: Ids) -> Iterator[Ids]:
    """Yield each worker's part of a field. Workers take turns, which hides the order of each."""
    workers = log.sample_workers(len(values))
    return (values[workers == worker] for worker in np.unique(workers))


def _is_nearly_unique(values: Ids) -> bool:
    """Return whether a field tells samples apart, as a number would and a label would not."""
    return len(np.unique(values)) > 0.9 * len(values)


def _looks_shuffled(evidence: Assessment) -> bool:
    """Return whether some field numbers the samples, and comes in no regular order.

    An evaluation loader's would rise, and such a loader is right to keep its order.
    """
    logs = evidence.logs
    delivered = sum(len(log.keys) for log in logs)
    for values in _integer_fields(logs[0]).values():
        if len(values) < _MIN_SAMPLES_FOR_ORDER or not _is_nearly_unique(values):
            continue
        if evidence.saw_whole_epoch and np.ptp(values) >= 4 * delivered:  # too sparse to number
            continue
        jumps = np.concatenate([np.diff(part) for part in _split_by_worker(logs[0], values)])
        # Interleaved sources fall and rise too, but by the same few amounts.
        are_varied = len(np.unique(jumps)) > min(16, len(jumps) // 3)
        if are_varied and 0.2 < np.mean(jumps < 0) < 0.8:
            return True
    return False
