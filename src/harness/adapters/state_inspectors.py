"""The inspectors of a dataset's state: its open files, its stored data and its worker's memory.

None of them reads a sample or calls the user's code, other than the dataset's `__len__`.
"""

import io
import os
import stat
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import ConcatDataset, get_worker_info

from harness.adapters.dataset_state import (
    LoadingState,
    array_hash,
    attributes_of,
    is_closed,
    names_in,
    package_of,
    plain_array,
    short_items,
)
from harness.adapters.inspection import Inspector, MadeBatch
from harness.adapters.reports import (
    CHANGED_ROWS,
    NOTABLE_GROWTH,
    SHARED_FILE,
    WORKER_MEMORY,
    ChangedRow,
    SharedFile,
    WorkerMemory,
)
from harness.system.copied_memory import anonymous_bytes
from harness.system.signal_handlers import suppress_ours

_FILE_TYPES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_MOST_DESCRIPTORS, _OFFSET_TRIES = 256, 3
_EARLY_BATCHES, _TRACED_BATCH = 8, 3  # the profile traces the second and the fourth
_MOST_EVENTS = 100_000
_PREADS = frozenset(("pread", "preadv"))
_FIRST_ROWS, _FIRST_ROWS_PER_BATCH = 32, 8
_FOLLOWED_ROWS, _MOST_ROWS = 256, 1024
_MOST_STORES, _MOST_LEAVES, _DEEPEST = 16, 16, 3
_BORROWED_NS = 10**7  # beyond the budget, which other checks may have spent in a short job
_READING_GAP = 1.15  # the ratio of the batch numbers of two readings of memory
_CachedFunction = type(lru_cache(len))


class SharedFileInspector(Inspector):
    """Finds a file that was opened before the fork, and whose offset all workers therefore share.

    The sign is that the parent's descriptor shows the worker's offset, at two different places.
    A file that is mapped or opened again in the worker never does. It needs Linux's /proc.
    """

    kind = SHARED_FILE
    looks_before = True

    def __init__(self) -> None:
        self._offsets: dict[int, set[int]] | None = None  # by descriptor
        self._has_lock = False
        self._may_use_pread = False  # the code names it, and no batch has been traced yet
        self._batches, self._events_left = 0, _MOST_EVENTS

    def is_due(self, number: int) -> bool:
        return self._offsets != {} and (number <= _EARLY_BATCHES or not number & (number - 1))

    def before_batch(
        self, dataset: Any, indices: list[int] | None, spare_ns: Callable[[], float]
    ) -> None:
        self._batches += 1
        if self._may_use_pread and self._batches == _TRACED_BATCH and sys.getprofile() is None:
            sys.setprofile(self._look_for_pread)

    def _look_for_pread(self, frame: Any, event: str, function: Any) -> None:
        """Give up if the dataset calls `pread`, which no offset can mislead."""
        if frame.f_globals.get("__name__", "").startswith("harness."):  # our timers call it too
            return
        self._events_left -= 1
        if event == "c_call" and function.__name__ in _PREADS:
            self._offsets = {}
        if not self._offsets or self._events_left <= 0:
            sys.setprofile(None)

    def inspect(self, made: MadeBatch) -> SharedFile | None:
        if made.number == _TRACED_BATCH:
            self._may_use_pread = False
            if sys.getprofile() == self._look_for_pread:
                sys.setprofile(None)
        if self._offsets is None:
            worker = get_worker_info()
            is_one_of_several = worker is not None and worker.num_workers > 1
            descriptors = self._descriptors(made.dataset) if is_one_of_several else []
            self._offsets = {descriptor: set() for descriptor in descriptors}
        for descriptor, offsets in self._offsets.items():
            with suppress_ours(OSError, ValueError, IndexError):  # it may have been closed
                if (offset := _offset_if_shared(descriptor)) is not None:
                    offsets.add(offset)
                if len(offsets) > 1 and not self._may_use_pread:
                    self._offsets = {}
                    return SharedFile(_file_name(descriptor), self._has_lock)
        return None

    def _descriptors(self, dataset: Any) -> list[int]:
        """Return the descriptors that the parent has too, of files that the dataset reads."""
        inherited = list(filter(_is_inherited_input, _open_descriptors()))
        if not inherited:
            return []
        state = LoadingState(dataset=dataset)
        values = [part.value for part in state.parts]
        self._has_lock = any(
            type(value).__module__ == "multiprocessing.synchronize" for value in values
        ) or any(names_in(code) & {"flock", "lockf", "FileLock"} for code in state.codes)
        self._may_use_pread = any(names_in(code) & _PREADS for code in state.codes)
        held: set[Any] = set()
        # A library's handle hides its descriptor, but the dataset usually keeps the path.
        for value in [*values, *attributes_of(dataset).values()]:
            with suppress_ours(OSError, ValueError):
                if type(value) in _FILE_TYPES:
                    held.add(value.fileno())
                elif type(value) is str or package_of(type(value)) == "pathlib":
                    held.add(os.path.basename(value))
        held.update(
            part.value for part in state.parts if type(part.value) is int and "fd" in part.name
        )
        return [each for each in inherited if each in held or _file_name(each) in held]


def _open_descriptors() -> list[int]:
    with suppress_ours(OSError):
        numbers = sorted(map(int, os.listdir("/proc/self/fd")))
        return [number for number in numbers if number > 2][:_MOST_DESCRIPTORS]
    return []


def _is_inherited_input(descriptor: int) -> bool:
    import fcntl  # Windows lacks it

    with suppress_ours(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            is_output = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND)
            parents = os.stat(f"/proc/{os.getppid()}/fd/{descriptor}")
            return not is_output and os.path.samestat(status, parents)
    return False


def _file_name(descriptor: int) -> str:
    with suppress_ours(OSError):
        return os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}"))
    return f"descriptor {descriptor}"


def _offset_if_shared(descriptor: int) -> int | None:
    for _ in range(_OFFSET_TRIES):  # another worker may move it between the two readings
        parents = int(Path(f"/proc/{os.getppid()}/fdinfo/{descriptor}").read_text().split()[1])
        if parents == os.lseek(descriptor, 0, os.SEEK_CUR):
            return parents
    return None


class StoredDataInspector(Inspector):
    """Hashes what a dataset stores for an index, before and after that index is read.

    It stops if none of the first few rows changes. Otherwise it follows the same indices in every
    epoch, so that the judge can see whether the changes add up.
    """

    kind = CHANGED_ROWS
    looks_before = True

    def __init__(self) -> None:
        self._size = 0
        self._rows = 0  # that were hashed
        self._has_changed = self._is_done = False
        self._before: dict[int, dict[str, int]] = {}  # by index, and then by name

    def is_due(self, number: int) -> bool:
        return not self._is_done

    def before_batch(
        self, dataset: Any, indices: list[int] | None, spare_ns: Callable[[], float]
    ) -> None:
        self._before = {}
        if indices and not self._size:
            with suppress_ours(TypeError, NotImplementedError):
                self._size = len(dataset)
        most_rows = _MOST_ROWS if self._has_changed else _FIRST_ROWS
        if not (indices and self._size) or self._rows >= most_rows:
            self._is_done = True
            return
        stride = max(1, self._size // _FOLLOWED_ROWS)
        chosen = [index for index in indices if type(index) is int and not index % stride]
        if not self._has_changed:
            chosen = [*chosen, *indices][:_FIRST_ROWS_PER_BATCH]
        for index in chosen:
            if spare_ns() > -_BORROWED_NS and type(index) is int:
                self._before[index] = _row_hashes(dataset, index, self._size)
            self._rows += 1

    def inspect(self, made: MadeBatch) -> list[ChangedRow] | None:
        changed = [
            ChangedRow(name, index, before[name], after)
            for index, before in self._before.items()
            if before
            for name, after in _row_hashes(made.dataset, index, self._size).items()
            if before.get(name, after) != after
        ]
        self._has_changed |= bool(changed)
        return changed or None


def _row_hashes(dataset: Any, index: int, size: int) -> dict[str, int]:
    """Return a hash of each number and array that the dataset stores for an index, by name."""
    rows = islice(_rows_in("dataset", dataset, index, size, _DEEPEST), _MOST_STORES)
    return {
        name: hash_
        for row_name, row in rows
        for name, hash_ in islice(_leaf_hashes(row_name, row, _DEEPEST), _MOST_LEAVES)
    }


def _rows_in(name: str, value: Any, index: int, size: int, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the item at `index` of each list and array in a value that has one for each sample."""
    kind = type(value)
    if (array := plain_array(value)) is not None:
        if array.ndim and len(array) >= size > index >= 0 and array.flags.writeable:
            yield f"{name}[i]", array[index]
    elif (kind in (list, tuple) and len(value) >= size > index >= 0) or (
        kind is dict and len(value) >= size and index in value
    ):
        yield f"{name}[i]", value[index]
    elif kind in (list, tuple, dict):
        for key, item in short_items(value) if depth else ():
            yield from _rows_in(f"{name}[{key!r}]", item, index, size, depth - 1)
    elif depth and hasattr(kind, "__getitem__") and not is_closed(kind):
        attributes = attributes_of(value)
        if inner := _inner_dataset(kind, attributes, index):
            yield from _rows_in(name + inner[0], *inner[1:], depth)
            return
        for key, item in attributes.items():
            yield from _rows_in(f"{name}.{key}", item, index, size, depth - 1)


def _inner_dataset(
    kind: type, attributes: dict[str, Any], index: int
) -> tuple[str, Any, int, int] | None:
    """Return where a Subset or a ConcatDataset passes an index: a name, dataset, index and size."""
    with suppress_ours(KeyError, IndexError, TypeError, ValueError):
        if issubclass(kind, ConcatDataset):
            ends = [0, *attributes["cumulative_sizes"]]
            number = bisect_right(ends, index) - 1
            first, end = ends[number : number + 2]
            return (
                f".datasets[{number}]",
                attributes["datasets"][number],
                index - first,
                end - first,
            )
        indices: Any = attributes.get("indices")
        if type(indices) in (list, tuple, range) or plain_array(indices) is not None:
            inner = attributes["dataset"]
            return ".dataset", inner, int(indices[index]), len(inner)
    return None


def _leaf_hashes(name: str, value: Any, depth: int) -> Iterator[tuple[str, int]]:
    kind = type(value)
    if kind in (int, float) or issubclass(kind, np.number):
        yield name, xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1
    elif (array := plain_array(value)) is not None:
        if not array.dtype.hasobject:
            yield name, array_hash(array)
    elif kind is list and value and type(value[0]) in (int, float):  # tokens or coordinates
        numbers = [each for each in value[:_MOST_LEAVES] if type(each) in (int, float)]
        yield name, xxhash.xxh3_64_intdigest(repr((len(value), numbers)).encode()) >> 1
    elif depth and issubclass(kind, list | tuple | dict):
        for key, item in short_items(value):
            yield from _leaf_hashes(f"{name}[{key!r}]", item, depth - 1)
    elif depth and not is_closed(kind):
        for key, item in attributes_of(value).items():
            yield from _leaf_hashes(f"{name}.{key}", item, depth - 1)


class MemoryInspector(Inspector):
    """Reads the first worker's memory, ever more seldom, and reports once it has grown much.

    All workers run the same code, so one stands for all. Mapped files and shared memory are left
    out, and copying a page of the parent's does not change the figure.
    """

    kind = WORKER_MEMORY

    def __init__(self) -> None:
        self._due: float = 1
        self._batches: list[int] = []
        self._used: list[int] = []
        self._batch_size = 1
        self._lengths: dict[str, int] | None = None  # of lists and dicts, when growth began
        self._may_cache = False

    def is_due(self, number: int) -> bool:
        return number >= self._due

    def inspect(self, made: MadeBatch) -> WorkerMemory | None:
        worker = get_worker_info()
        if worker is None or worker.id:  # the main process also holds the model
            self._due = float("inf")
            return None
        self._due = made.number * _READING_GAP
        self._batches.append(made.number)
        self._used.append(anonymous_bytes())
        self._batch_size = max(self._batch_size, len(made.indices or made.samples or ()))
        growth = self._used[-1] - self._used[0]
        is_notable = max(self._used) - self._used[0] >= NOTABLE_GROWTH
        if not is_notable and (self._lengths is not None or growth < NOTABLE_GROWTH / 10):
            return None
        growing = self._look_at_containers(made.dataset, growth)
        if not is_notable:
            return None
        readings = list(self._batches), list(self._used)
        return WorkerMemory(*readings, self._batch_size, self._may_cache, growing)

    def _look_at_containers(self, dataset: Any, growth: int) -> str | None:
        """Note any sign of a cache, and return the name of a list that has become longer."""
        earlier, self._lengths, growing = self._lengths or {}, {}, None
        for name, value, *_ in LoadingState(dataset=dataset).parts:
            kind = type(value)
            if kind is _CachedFunction:
                self._may_cache |= value.cache_info().currsize > 0
            elif (array := plain_array(value)) is not None:
                # The pages of an empty array count only once they are written.
                self._may_cache |= array.flags.writeable and array.nbytes >= growth > 0
            elif issubclass(kind, dict | list):
                is_dict = issubclass(kind, dict)
                length = self._lengths[name] = dict.__len__(value) if is_dict else len(value)
                has_grown = length > earlier.get(name, length)
                slots = () if is_dict or length < _FIRST_ROWS else value[:: length // _FIRST_ROWS]
                is_named_so = any(word in name.lower() for word in ("cache", "buffer"))
                self._may_cache |= any(slot is None for slot in slots)
                self._may_cache |= has_grown and (is_dict or is_named_so)
                growing = name if has_grown and not is_dict else growing
        return growing
