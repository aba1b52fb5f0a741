"""Counting the samples that all ranks together delivered, lost and repeated in one epoch.

This is where lost and repeated samples are detected. checks/missing.py and checks/duplicated.py
decide what caused them, and whether that fails the audit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.tasks.audit.epoch_log import EpochLog, all_ended
from harness.tasks.audit.expected import ExpectedSamples
from harness.tasks.audit.findings import MAX_EXAMPLES
from harness.tasks.audit.keys import NO_KEYS, count_keys, first_gaps, without

_MAX_TRACED_REPEATS = 10_000


class Coverage(NamedTuple):
    """The counts of one epoch, where None means unknown. It keeps only a few of the keys."""

    expected: int | None
    delivered: int
    missing: int | None = None
    duplicated: int | None = None  # deliveries of a sample after its first
    missing_keys: Ids = NO_KEYS  # examples
    repeated_keys: Ids = NO_KEYS  # sorted; enough of them to trace who repeats
    may_be_endless: bool = False  # a stream not seen to end, whose repeats may be a second round


def count_coverage(
    logs: Sequence[EpochLog], traits: LoaderTraits, expected: ExpectedSamples
) -> Coverage:
    """Compare the keys that all ranks delivered in an epoch with those that were expected."""
    ended = all_ended(logs)
    delivered = sum(len(log.keys) for log in logs)
    stream_samples = [log.stream_samples for log in logs if log.stream_samples is not None]
    size = sum(stream_samples) if stream_samples else expected.size

    needed_more_time = expected.is_provisional and not expected.can_count_repeats
    # A sampler that goes on past the data's size is one that goes round for ever.
    goes_round = not ended and not traits.is_builtin and delivered > (size or delivered)
    if goes_round or (traits.is_stream and (not ended or needed_more_time)):
        return Coverage(size, delivered, may_be_endless=True)
    if not expected.can_count_repeats:
        return Coverage(size, delivered)

    distinct, repeats = count_keys(logs)
    if len(expected.shared_keys):
        repeats = without(repeats, expected.shared_keys)
    missing: int | None
    if not ended:  # what is absent may still have come
        missing, missing_keys = 0, NO_KEYS
    elif size is None:
        missing, missing_keys = None, NO_KEYS
    else:
        skipped = [log.skipped for log in logs]
        missing, missing_keys = _find_missing(distinct, size, skipped, expected)
    repeated_keys = np.unique(repeats[:_MAX_TRACED_REPEATS])
    return Coverage(size, delivered, missing, len(repeats), missing_keys, repeated_keys)


def _find_missing(
    distinct: Ids, size: int, skipped: Sequence[int], expected: ExpectedSamples
) -> tuple[int, Ids]:
    """Return how many samples never came, and examples if their keys can be known."""
    if expected.keys is not None:
        absent = without(expected.keys, distinct)
        return len(absent), absent[:MAX_EXAMPLES].copy()  # a view would keep them all in memory
    count = max(0, size - sum(skipped) - len(distinct))
    # If the keys are the numbers below the size, each gap is a sample: lost, unless it was skipped.
    end = expected.size or 0
    are_positions = len(distinct) and distinct[0] >= 0 and distinct[-1] < end
    if count and are_positions and not any(skipped):
        return count, first_gaps(distinct, end, MAX_EXAMPLES)
    return count, NO_KEYS
