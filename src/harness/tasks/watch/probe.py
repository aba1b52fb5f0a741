"""The probe of a watched job, which also times single samples and hashes a few.

It never draws a random number or touches a GPU, and a fault in it is noted, never raised. Its
checks have a time budget, and their time is kept out of the stages and the profile.
"""

import heapq
import time
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeVar

from torch.utils.data import Subset, get_worker_info

from harness.adapters.batch_contents import field_hashes, quick_hashes
from harness.adapters.probe import Probe, Probing
from harness.adapters.random_states import GeneratorState, generator_states
from harness.loading.record import BatchRecord
from harness.system import usage
from harness.system.copied_memory import CopiedRecords
from harness.system.signal_handlers import is_from_signal_handler
from harness.tasks.watch.files import SLOW_SAMPLES
from harness.tasks.watch.loader_log import HASHED_SAMPLES, Extras
from harness.tasks.watch.stalls import reading_note

T = TypeVar("T")

# Checks may take this much CPU time in a worker at once, and then this share of the time.
_FIRST_BUDGET_NS, _BUDGET_SHARE = 20 * 10**6, 0.003
_BRIEF_STEP_NS = 10**8  # the timers would take over 0.2% of a shorter step
_NOTABLE_NS = 10**6
_LATER_SPACING = 4  # of the profile's looks, in the workers of later epochs
_HASHED_EPOCHS = 16  # of a persistent worker, of which most may be only looks at the data
_LATER_HASHES, _LATER_GROWTH = 64, 1.15  # of the position, so they reach 500,000 samples
_SEARCH_NS = 10**6  # for one search of the dataset for random generators


class WatchProbe(Probe):
    """`is_audited` is for the first epochs. Samples at multiples of `hash_every` are hashed."""

    _is_quick = True

    def __init__(
        self, collate: Callable[[Any], Any], is_audited: bool, is_stream: bool, hash_every: int
    ) -> None:
        super().__init__(collate, Probing(inspects_samples=is_audited, has_ids=True))
        self._spacing = 1 if is_audited else _LATER_SPACING
        self._hash_every = hash_every if is_audited else 0
        self._epochs_to_hash = _HASHED_EPOCHS if is_audited and is_stream else 0
        self._positions: list[int] = []  # of the stream's samples still to hash, last first
        self._position = self._hashing_ns = 0
        self._slowest = [0] * SLOW_SAMPLES  # a heap of the longest times so far
        self._extras = Extras([], {}, [], [], [])
        self._dataset: Any = None
        self._last_busy_ns = 0  # of the latest batch that was timed
        self._memory = CopiedRecords()
        self._began_ns, self._spent_ns = time.monotonic_ns(), 0  # of the budget
        self._check_began_ns: int | None = None  # in CPU time, while a check runs

    def begin_epoch(self) -> None:
        """Plan to hash a stream's start, and ever fewer later samples.

        Those tell workers that repeat each other from two that only drew the same first shard.
        """
        self._position, self._positions = 0, []
        if self._epochs_to_hash:
            self._epochs_to_hash -= 1
            later = (int(HASHED_SAMPLES * _LATER_GROWTH**n) for n in range(_LATER_HASHES))
            self._positions = [*range(HASHED_SAMPLES), *later][::-1]

    def __call__(self, given: Any) -> Any:
        if self._positions:
            items = given if self._is_batched else [given]
            if self._positions[-1] < self._position + len(items):
                self._check("hashing a sample", self._hash_stream, items)
            self._position += len(items)
        return super().__call__(given)

    def watch_and_time(
        self, dataset: Any, index: Any, is_batched: bool, make_batch: Callable[[], Any]
    ) -> BatchRecord:
        began, note = time.perf_counter_ns(), reading_note()
        note.begin_batch(index)
        cpu_before = time.thread_time_ns() if self._untimed_left else None
        try:
            record = super().watch_and_time(dataset, index, is_batched, make_batch)
        finally:
            note.end_batch()
        if cpu_before is not None:
            self._count_if_slow(record, time.perf_counter_ns() - began, cpu_before)
        extras = None
        if any(self._extras):
            extras, self._extras = self._extras, Extras([], {}, [], [], [])
        record.watched = began, extras
        return record

    def _count_if_slow(self, record: BatchRecord, busy_ns: int, cpu_before: int) -> None:
        """Give an untimed batch figures of its own if it was slow, since rare stalls add up."""
        if busy_ns > 2 * record.counters.get("busy_ns", 0) + _NOTABLE_NS:
            cpu_ns = time.thread_time_ns() - cpu_before
            record.counters = record.counters | {
                "busy_ns": busy_ns,
                "transform_ns": max(0, cpu_ns - record.counters.get("collate_ns", 0)),
                **dict.fromkeys(("blocked_ns", "idle_ns"), max(0, busy_ns - cpu_ns)),
            }
            self._untimed_left = 0

    def _is_brief(self, busy_ns: int) -> bool:
        """Without workers the timers run on the script's own path, so they are used sparingly."""
        if get_worker_info():
            return super()._is_brief(busy_ns)
        is_hashing = self._positions and self._position < HASHED_SAMPLES
        if is_hashing or self._hash_every:  # only a timed batch leaves our checks out
            return False
        period_ns = (time.monotonic_ns() - self._began_ns) / self._batches
        # A batch that took far longer than usual must not stand for the next few.
        is_usual = busy_ns < 2 * self._last_busy_ns and self._last_busy_ns < 2 * busy_ns
        self._last_busy_ns = busy_ns
        return is_usual and period_ns < _BRIEF_STEP_NS

    def to_read(self, dataset: Any) -> Any:
        """Stand in for the dataset, unless it reads a batch's samples together."""
        innermost = dataset
        while type(innermost) is Subset:  # it only passes the indices on
            innermost = innermost.dataset
        if getattr(innermost, "__getitems__", None):
            return dataset
        self._dataset = dataset
        return self

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        dataset, slowest, clock, samples = self._dataset, self._slowest, time.perf_counter_ns, []
        note_sample = reading_note().begin_sample
        began = clock()
        for index in indices:
            note_sample(index)
            samples.append(dataset[index])
            took = (ended := clock()) - began
            began = ended
            if took > slowest[0] and (type(index) is int or isinstance(index, Integral)):
                heapq.heapreplace(slowest, took)
                self._extras.slow_samples.append((took, int(index)))
        note_sample(None)
        if (every := self._hash_every) and (numbers := self._record.indices):
            pairs = zip(numbers, samples, strict=False)
            if chosen := [pair for pair in pairs if not pair[0] % every]:
                self._check("hashing a sample", self._hash_by_index, chosen)
        return samples

    def _hash_stream(self, samples: Sequence[Any]) -> None:
        """Hash the samples that are due. A gap would spoil their order, so stop at the first.

        For that reason the time that other checks took does not count against this one.
        """
        positions, self._positions = self._positions, []
        while positions and positions[-1] < self._position + len(samples):
            sample, began = samples[positions.pop() - self._position], time.thread_time_ns()
            if self._hashing_ns >= self._budget_ns() or not (hashes := quick_hashes(sample)):
                return
            self._extras.stream_fields.append(field_hashes(sample))
            self._extras.stream_start.append(hashes[0])
            self._hashing_ns += time.thread_time_ns() - began
        self._positions = positions

    def _hash_by_index(self, chosen: Sequence[tuple[int, Any]]) -> None:
        for index, sample in chosen:
            if self._spare_ns() > 0 and (hashes := quick_hashes(sample)):
                self._extras.hashes_by_index[index] = hashes

    def _generator_states(self, dataset: Any) -> dict[str, GeneratorState]:
        what = "looking for random generators"
        return self._check(what, generator_states, dataset, _SEARCH_NS) or {}

    def _check_memory(self, dataset: Any) -> None:
        """Measure the dataset's part alone, since the job's garbage collector can't be frozen."""
        if self._memory.is_due(self._spare_ns()):
            self._check("measuring copied memory", self._memory.measure, dataset)
            self._copied_bytes = self._memory.copied_bytes

    def _check(self, what: str, check: Callable[..., T], *arguments: Any) -> T | None:
        """Run a check on the budget. If it fails, note that and return None."""
        with usage.uncharged():
            self._check_began_ns = time.thread_time_ns()
            try:
                return check(*arguments)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                self._extras.faults.append(f"{what} raised {error!r}")
                return None
            finally:
                self._spent_ns += time.thread_time_ns() - self._check_began_ns
                self._check_began_ns = None

    def _spare_ns(self) -> float:
        """Return the CPU time that checks may still take."""
        spent_ns = self._spent_ns
        if self._check_began_ns is not None:
            spent_ns += time.thread_time_ns() - self._check_began_ns
        return self._budget_ns() - spent_ns

    def _budget_ns(self) -> float:
        return _FIRST_BUDGET_NS + _BUDGET_SHARE * (time.monotonic_ns() - self._began_ns)
