"""Set arithmetic on sorted keys, with little more memory than the keys take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.plan import Ids
from harness.tasks.audit.column import joined
from harness.tasks.audit.ledger import EpochLog

_AT_ONCE = 1 << 20


class Counted(NamedTuple):
    distinct: Ids
    extra: Ids  # a key for each delivery after its first

    @property
    def total(self) -> int:
        return len(self.distinct) + len(self.extra)


def counted(keys: Ids) -> Counted:
    """Sorts `keys` in place."""
    keys.sort()
    again = np.zeros(len(keys), bool)
    np.equal(keys[1:], keys[:-1], out=again[1:])
    return Counted(keys[~again], keys[again]) if again.any() else Counted(keys, keys[:0].copy())


def count_keys(ledgers: Sequence[EpochLog]) -> Counted:
    return counted(joined(ledger.keys for ledger in ledgers))


def among(keys: Ids, known: Ids) -> NDArray[np.bool_]:
    """Whether each is in `known`, which is sorted."""
    found = np.zeros(len(keys), bool)
    for first in range(0, len(keys) if len(known) else 0, _AT_ONCE):
        some = keys[first : first + _AT_ONCE]
        found[first : first + _AT_ONCE] = (
            known.take(np.searchsorted(known, some), mode="clip") == some
        )
    return found


def without(keys: Ids, known: Ids) -> Ids:
    return keys[~among(keys, known)]


def gaps(distinct: Ids, size: int, most: int) -> Ids:
    """The first numbers below `size` that are absent."""
    found: list[int] = []
    for first in range(0, size, _AT_ONCE):
        if len(found) < most:
            found += without(np.arange(first, min(size, first + _AT_ONCE)), distinct)[
                :most
            ].tolist()
    return np.array(found[:most], np.int64)
