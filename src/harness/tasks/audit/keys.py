"""Set arithmetic on sorted keys, with little more memory than the keys take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.plan import Ids
from harness.tasks.audit.column import concatenate
from harness.tasks.audit.epoch_log import EpochLog

NO_KEYS: Ids = np.empty(0, np.int64)
_KEYS_AT_ONCE = 1 << 20  # bounds the temporary arrays


class KeyCounts(NamedTuple):
    """Keys, split into their first deliveries and their repeats. Both arrays are sorted."""

    distinct: Ids
    repeats: Ids  # a key that came three times is here twice

    @property
    def total(self) -> int:
        return len(self.distinct) + len(self.repeats)


def split_repeats(keys: Ids) -> KeyCounts:
    """Sort `keys` in place, and set apart each one that equals the one before it."""
    keys.sort()
    is_repeat = np.zeros(len(keys), bool)
    np.equal(keys[1:], keys[:-1], out=is_repeat[1:])
    if not is_repeat.any():
        return KeyCounts(keys, NO_KEYS)  # saves a copy in the usual case
    return KeyCounts(keys[~is_repeat], keys[is_repeat])


def count_keys(logs: Sequence[EpochLog]) -> KeyCounts:
    """Count the keys of all these ranks together."""
    return split_repeats(concatenate(log.keys for log in logs))


def is_in(keys: Ids, sorted_keys: Ids) -> NDArray[np.bool_]:
    """Return whether each of `keys` is in `sorted_keys`, as `np.isin` would with more memory."""
    result = np.zeros(len(keys), bool)
    if len(sorted_keys):
        for first in range(0, len(keys), _KEYS_AT_ONCE):
            part = slice(first, first + _KEYS_AT_ONCE)
            nearest = sorted_keys.take(np.searchsorted(sorted_keys, keys[part]), mode="clip")
            result[part] = nearest == keys[part]
            del nearest  # before the next part's is made
    return result


def without(keys: Ids, sorted_keys: Ids) -> Ids:
    """Return those of `keys` that are not in `sorted_keys`."""
    return keys[~is_in(keys, sorted_keys)]


def first_gaps(sorted_keys: Ids, size: int, limit: int) -> Ids:
    """Return the first `limit` numbers below `size` that are not in `sorted_keys`."""
    gaps: list[int] = []
    for first in range(0, size, _KEYS_AT_ONCE):
        numbers = np.arange(first, min(size, first + _KEYS_AT_ONCE))
        gaps += without(numbers, sorted_keys)[:limit].tolist()
        if len(gaps) >= limit:
            break
    return np.array(gaps[:limit], np.int64)
