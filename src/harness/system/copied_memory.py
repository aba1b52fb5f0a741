"""Measuring, from inside a forked worker, how much of its parent's memory it has copied.

A worker shares its parent's pages until it writes to them. Reading a Python object writes its
reference count, so a dataset of many small objects is copied page by page.
"""

import gc
import mmap
import sys
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_NOTABLE_BYTES = 30 * 10**6
_GROWTH = 1.2  # in page faults, from one reading to the next
_READING_NS_PER_BYTE = 0.01  # of resident memory, whose page tables the kernel walks
_ASSURED_NS = 10**8  # of readings, by that estimate, so that a busy machine gets as many
_MOST_OBJECTS, _MOST_ATTRIBUTES, _SAMPLED_ITEMS = 1000, 64, 4
_OBJECT_BYTES = 128  # for a class whose own `__sizeof__` may be slow
_PLAIN_TYPES = (int, float, str, bytes, tuple, list, dict, set)


def dirty_bytes() -> tuple[int, int]:
    """Return this process's shared and private dirty memory, or zeros outside Linux."""
    with suppress(OSError, KeyError):
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split()[0]: 1024 * int(line.split()[1]) for line in lines}
        return sizes["Shared_Dirty:"], sizes["Private_Dirty:"]
    return 0, 0


class CopiedRecords:
    """Measures how much of a dataset's Python objects a worker has copied. Make it in the parent.

    Pages also stop being shared when a garbage collection touches the imported libraries, or when
    the parent writes to them. So the figure is capped at the size of the dataset's objects.
    """

    def __init__(self) -> None:
        self.copied_bytes = 0
        self._inherited = anonymous_bytes()
        self._record_bytes: int | None = None
        self._due_at = _NOTABLE_BYTES  # in bytes of page faults
        self._assured_ns: float = _ASSURED_NS

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _inherited=0)  # a spawned worker shares nothing

    def is_due(self, spare_ns: float) -> bool:
        """Say whether `measure` may find something new, and would take at most this long.

        The first readings may borrow time that is not spare yet, since a job may be short.
        """
        spare_ns = max(spare_ns, self._assured_ns)
        # Each copied page is a page fault, and those cost next to nothing to count.
        can_afford = 0 < self._inherited * _READING_NS_PER_BYTE <= spare_ns
        return can_afford and _faulted_bytes() >= self._due_at

    def measure(self, dataset: Any) -> None:
        faulted = _faulted_bytes()
        self._due_at = int(faulted * _GROWTH)
        self._assured_ns -= self._inherited * _READING_NS_PER_BYTE
        if self._record_bytes is None:
            self._record_bytes = python_bytes(dataset)
        if self._record_bytes < max(_NOTABLE_BYTES, self.copied_bytes + 1):
            self._inherited = 0  # there is nothing more to find
            return
        shared, private = dirty_bytes()
        copied = min(self._inherited - shared, private, faulted, self._record_bytes)
        self.copied_bytes = max(self.copied_bytes, copied)


def python_bytes(dataset: Any) -> int:
    """Estimate the size of the Python objects in a dataset and in its module's large containers.

    A few items of each container stand for all. An object counts for at most one page, since
    reading it writes only to its header: an array's data is never copied.
    """
    module = getattr(sys.modules.get(type(dataset).__module__), "__dict__", {})
    containers = [each for each in list(module.values()) if type(each) in (list, dict)]
    tables = [each for each in containers if len(each) > _MOST_OBJECTS]
    pending = deque((root, 1.0) for root in (dataset, *tables))
    seen: dict[int, Any] = {}
    total = 0.0
    while pending and len(seen) < _MOST_OBJECTS:
        value, weight = pending.popleft()
        if id(value) in seen or issubclass(type(value), type | ModuleType | FunctionType):
            continue
        seen[id(value)] = value
        size = sys.getsizeof(value) if type(value) in _PLAIN_TYPES else _OBJECT_BYTES
        items, count = _some_items(value)
        # An item that the sample holds twice is shared by many, like a class's name.
        ids = [id(item) for item in items]
        pending += (
            (each, weight * count / len(items)) for each in items if ids.count(id(each)) == 1
        )
        total += weight * min(size, mmap.PAGESIZE)
    return int(total)


def _some_items(value: Any) -> tuple[list[Any], int]:
    """Return a sample of the objects that a value holds, and how many it holds in all."""
    if type(value) is np.ndarray and value.dtype == object:
        return list(value.flat[:: max(1, value.size // _SAMPLED_ITEMS)]), value.size
    if type(value) in (list, tuple):
        is_record = len(value) <= _SAMPLED_ITEMS * 2
        return list(value[:: 1 if is_record else len(value) // _SAMPLED_ITEMS]), len(value)
    if issubclass(type(value), dict) and (count := dict.__len__(value)) > _MOST_ATTRIBUTES:
        pairs = islice(dict.items(value), _SAMPLED_ITEMS)
        return [each for pair in pairs for each in pair], 2 * count
    items = gc.get_referents(value)
    return items[: 2 * _MOST_ATTRIBUTES], len(items)


def anonymous_bytes() -> int:
    """Return this process's resident memory that no file backs, or 0 outside Linux."""
    with suppress(OSError), open("/proc/self/statm", "rb", 0) as figures:
        resident, in_files = map(int, figures.read(200).split()[1:3])
        return (resident - in_files) * mmap.PAGESIZE
    return 0


def _faulted_bytes() -> int:
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
