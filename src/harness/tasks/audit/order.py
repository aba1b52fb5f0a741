"""Reading the order of samples out of a log, for the two checks of shuffling."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.tasks.audit.epoch_log import DETAILED_SAMPLES, EpochLog, all_ended

MIN_SAMPLES = 8  # fewer may fall into any order by chance


def has_order_to_check(traits: LoaderTraits) -> bool:
    """Return false if shuffling is off, or for a built-in stream, whose ids last one epoch."""
    is_builtin_stream = traits.is_builtin and traits.size is None
    return traits.shuffles is not False and not is_builtin_stream


def integer_fields(log: EpochLog) -> dict[str, Ids]:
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


def split_by_worker(log: EpochLog, values: Ids) -> Iterator[Ids]:
    """Yield each worker's part of a field. Workers take turns, which hides the order of each."""
    workers = log.sample_workers(len(values))
    return (values[workers == worker] for worker in np.unique(workers))


def is_nearly_unique(values: Ids) -> bool:
    """Return whether a field tells samples apart, as a number would and a label would not."""
    return len(np.unique(values)) > 0.9 * len(values)


def looks_shuffled(logs: Sequence[EpochLog]) -> bool:
    """Return whether some field numbers the samples, and comes in no regular order.

    An evaluation loader's would rise, and such a loader is right to keep its order.
    """
    delivered = sum(len(log.keys) for log in logs)
    for values in integer_fields(logs[0]).values():
        if len(values) < MIN_SAMPLES or not is_nearly_unique(values):
            continue
        if all_ended(logs) and np.ptp(values) >= 4 * delivered:  # too sparse for a numbering
            continue
        jumps = np.concatenate([np.diff(part) for part in split_by_worker(logs[0], values)])
        # Interleaved sources fall and rise too, but by the same few amounts.
        are_varied = len(np.unique(jumps)) > min(16, len(jumps) // 3)
        if are_varied and 0.2 < np.mean(jumps < 0) < 0.8:
            return True
    return False
