"""The log of what one rank received in one epoch, and set arithmetic on such logs.

A log knows each sample by a *key*: one integer that tells it apart from the other samples. An
epoch may have billions, so keys live in a temporary file, and the arithmetic works on sorted
arrays with little more memory than the keys take.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.loading.plan import PADDING, Ids

# What a key is: the sample's id (or a hash of the id, if that is no integer), the sampler's index,
# a hash of the sample's content, or just zero, where nothing tells samples apart.
KeyKind = Literal["id", "index", "content", "none"]

# Work that needs more than the sorted keys looks at no more than this many samples of a rank.
DETAILED_SAMPLES = 100_000
MOST_REPORTS = 512  # of one kind, in one rank's epoch
NO_KEYS: Ids = np.empty(0, np.int64)
_KEYS_AT_ONCE = 1 << 20  # bounds the temporary arrays
_BUFFERED_VALUES = 1 << 14
_VALUE_BYTES = 8


@cache
def _temporary_file(pid: int) -> Any:
    """Return the file that all of a process's columns share: each rank's log has several."""
    return tempfile.TemporaryFile(prefix="harness-audit-", buffering=0)


class Column:
    """An append-only list of int64 values, of which only the latest are in memory."""

    def __init__(self, values: ArrayLike = ()) -> None:
        self._extents: list[tuple[int, int]] = []  # each one's offset in the file, and its values
        self._buffer = bytearray()
        self._length = 0
        self.extend(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.load(),)

    def __len__(self) -> int:
        return self._length

    def extend(self, values: ArrayLike) -> None:
        array = np.asarray(values, np.int64).ravel()
        self._length += len(array)
        for first in range(0, len(array), _BUFFERED_VALUES):
            self._buffer += array[first : first + _BUFFERED_VALUES].tobytes()
            if len(self._buffer) >= _VALUE_BYTES * _BUFFERED_VALUES:
                self._flush()

    def load(self, limit: int | None = None) -> Ids:
        """Return the first `limit` values, or all of them, as a new array."""
        values = np.empty(len(self) if limit is None else min(limit, len(self)), np.int64)
        self.read_into(values)
        return values

    def read_into(self, values: Ids) -> None:
        """Fill an array with the column's first values."""
        file = _temporary_file(os.getpid())
        done = 0
        for offset, count in self._extents:
            if done < len(values):
                file.seek(offset)
                done += file.readinto(values[done : done + count]) // _VALUE_BYTES
        values[done:] = np.frombuffer(self._buffer, np.int64)[: len(values) - done]

    def _flush(self) -> None:
        file = _temporary_file(os.getpid())
        self._extents.append((file.seek(0, os.SEEK_END), len(self._buffer) // _VALUE_BYTES))
        if file.write(self._buffer) != len(self._buffer):
            raise OSError("The temporary folder is full. Set TMPDIR to a larger one.")
        self._buffer = bytearray()


def concatenate(columns: Iterable[Column]) -> Ids:
    """Load columns into one array, without holding a second copy of any."""
    columns = list(columns)
    values = np.empty(sum(map(len, columns)), np.int64)
    start = 0
    for column in columns:
        column.read_into(values[start : start + len(column)])
        start += len(column)
    return values


class Totals(NamedTuple):
    steps: int
    samples: int


class SampleHashes(NamedTuple):
    content: int  # of the whole sample
    labels: int  # of its integers and strings, which augmentation mostly leaves alone


class Report(NamedTuple):
    """What one of a probe's inspectors saw in one batch."""

    step: int  # of the epoch, from 0
    worker: int
    content: Any


@dataclass
class EpochLog:
    """What one rank received in one epoch. It holds numbers about batches, and never a batch."""

    rank: int
    key_kind: KeyKind = "none"
    ended: bool = False  # the epoch ran to its end, and was not cut short by the time budget
    replica: tuple[int, int | None] | None = None  # as in this rank's `LoaderTraits`

    # One value for each sample, in the order of delivery.
    keys: Column = field(default_factory=Column)
    content_hashes: Column = field(default_factory=Column)  # these two only if keys are indices
    label_hashes: Column = field(default_factory=Column)
    # If keys are content: the hashes of a sample's small fields, by their kind and name.
    field_hashes: dict[str, Column] = field(default_factory=dict)
    # Of the first samples only: what their batches hold that may number or label them, by name.
    integer_fields: dict[str, Column] = field(default_factory=dict)

    # One value for each step.
    step_sizes: Column = field(default_factory=Column)  # the number of keys
    step_workers: Column = field(default_factory=Column)
    step_costs: Column = field(default_factory=Column)

    # By worker, as in `BatchRecord`.
    batches_made: Counter[int] = field(default_factory=Counter)
    random_streams: dict[int, dict[str, int]] = field(default_factory=dict)
    copied_bytes: dict[int, int] = field(default_factory=dict)

    reports: dict[str, list[Report]] = field(default_factory=dict)  # by the inspector's kind
    id_names: dict[int, str] = field(default_factory=dict)  # of the first ids that were hashed
    padded: int = 0  # slots that held no sample
    skipped: int = 0  # samples that could not be read
    off_plan: int = 0  # slots that held something other than the plan said
    stream_samples: int | None = None  # in the pieces that a built-in stream read
    index_is_sample: bool = True  # false if the dataset answers one index with a whole batch

    # A watched job can't afford to log every sample, so it also counts them.
    totals: Totals | None = None
    # The keys cover only part of what was delivered: the first steps if they are indices, and
    # otherwise the first samples of each worker, which are logged as one step for each worker.
    is_excerpt: bool = False
    hashes_by_index: dict[int, SampleHashes] = field(default_factory=dict)  # of a few samples

    @property
    def steps(self) -> int:
        """The number of steps whose keys are logged."""
        return len(self.step_sizes)

    @property
    def delivered(self) -> Totals:
        """All that the rank received, whether or not its keys are logged."""
        return self.totals or Totals(self.steps, len(self.keys))

    def add_step(self, keys: Ids, cost: int = 0, worker: int = 0) -> None:
        """Log a step of which only the keys are known."""
        self.keys.extend(keys)
        self.step_sizes.extend(len(keys))
        self.step_workers.extend(worker)
        self.step_costs.extend(cost)

    def add_report(self, kind: str, report: Report) -> None:
        if len(reports := self.reports.setdefault(kind, [])) < MOST_REPORTS:
            reports.append(report)

    def compare_with_plan(self, slots: Ids, plan: Iterator[Ids], failed: set[int]) -> None:
        """Count the slots of a batch that differ from the plan's next step.

        Padding in place of an id that `failed` to be read counts as a skipped sample instead.
        """
        planned = next(plan, np.full_like(slots, PADDING))
        for slot in np.flatnonzero(planned != slots).tolist():
            if int(slots[slot]) == PADDING and int(planned[slot]) in failed:
                self.skipped += 1
                self.padded -= 1
            else:
                self.off_plan += 1

    def keyed_by_content(self) -> "EpochLog":
        """Return a log with content hashes in place of indices, or this one if it has none."""
        if self.key_kind != "index" or len(self.content_hashes) != len(self.keys):
            return self
        hashes = self.content_hashes
        return replace(
            self, key_kind="content", keys=hashes, content_hashes=Column(), label_hashes=Column()
        )

    def known_hashes(self) -> dict[int, SampleHashes]:
        """Return the hashes of the first samples, or of the few that were hashed, by index."""
        columns = self.keys, self.content_hashes, self.label_hashes
        rows = zip(*(column.load(DETAILED_SAMPLES).tolist() for column in columns), strict=False)
        return self.hashes_by_index | {index: SampleHashes(*hashes) for index, *hashes in rows}

    def sample_workers(self, samples: int) -> Ids:
        """Return the worker that made each of the first samples."""
        sizes = self.step_sizes.load()
        steps = int(np.searchsorted(np.cumsum(sizes), samples)) + 1
        return np.repeat(self.step_workers.load(steps), sizes[:steps])[:samples]


Epochs = Sequence[Sequence[EpochLog]]  # by epoch, and then by rank


def key_kind_of(logs: Sequence[EpochLog]) -> KeyKind:
    """Return the kind of the keys in an epoch. A rank that received nothing has no say."""
    kinds = {log.key_kind if log.steps else "none" for log in logs if log.delivered.steps}
    return kinds.pop() if len(kinds) == 1 else "none"


def all_whole(logs: Sequence[EpochLog]) -> bool:
    """Return whether the epoch ended on each of these ranks, and all its keys are logged."""
    return all(log.ended and not log.is_excerpt for log in logs)


def both_epochs_whole(epochs: Epochs) -> bool:
    return len(epochs) == 2 and all(map(all_whole, epochs))


def batch_sizes(logs: Sequence[EpochLog]) -> Ids:
    """Return the number of samples in every batch of these ranks."""
    return np.concatenate([log.step_sizes.load() for log in logs])


def delivered_ids(logs: Sequence[EpochLog]) -> Ids:
    """Return the ids that all ranks delivered, rank after rank."""
    return concatenate(log.keys for log in logs)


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


def reports_of(epochs: Epochs, kind: str) -> Iterator[tuple[EpochLog, Report]]:
    """Yield each report of this kind with its log, oldest epoch first."""
    for logs in epochs:
        for log in logs:
            for report in log.reports.get(kind, ()):
                yield log, report
