"""The probe, which watches a user's dataset from inside its workers.

It takes the place of an iterator's collate function. The dataset is not wrapped, so that it stays
the object that the user's `worker_init_fn` expects.
"""

import gc
import math
import multiprocessing
import operator
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import get_worker_info

from harness.adapters.batch_contents import content_hash, label_hash
from harness.adapters.inspection import Inspector, MadeBatch
from harness.adapters.inspectors import new_inspectors
from harness.adapters.random_states import (
    GeneratorState,
    SeededSamples,
    generator_states,
    stream_id,
)
from harness.adapters.sample_trace import ThreadPools, following_one_sample, note_batch
from harness.loading.record import BatchRecord
from harness.system import profile, usage
from harness.system.copied_memory import dirty_bytes
from harness.system.signal_handlers import suppress_ours
from harness.system.torch_internals import wrap_fetchers
from harness.system.trace import trace_reading

T = TypeVar("T")

_MEMORY_EVERY_S = 1
_BRIEF_NS, _ALWAYS_TIMED = 500_000, 100
_STRIDE = 7  # a prime, so that it seldom falls in step with the data's own rhythm
_TIMED_COUNTERS = ("transform_ns", "collate_ns", "blocked_ns", "idle_ns", "queued_ns", "busy_ns")
_is_none = partial(operator.is_, None)


@dataclass(frozen=True)
class Probing:
    """How closely probes look. By default they only count and time."""

    # Watch the workers' generators and memory, and hash each sample unless ids tell them apart.
    # That takes far too long for a timed window.
    inspects_samples: bool = False
    has_ids: bool = False
    # Seed the global generators from this and each sample's index, before it is read.
    sample_seed: int | None = None


class _Fetching(threading.local):
    is_making_batch = False


_fetching = _Fetching()


def is_making_batch() -> bool:
    """Say whether this thread is in a probed DataLoader's dataset or collate function."""
    return _fetching.is_making_batch


class Probe:
    """A collate function that calls the user's, and notes what went into each batch."""

    _is_quick = False  # its checks trade thoroughness for time
    _spacing = 1  # of the profile's looks

    def __init__(self, collate: Callable[[Any], Any], probing: Probing) -> None:
        self._collate, self._probing = collate, probing
        self._hashes = probing.inspects_samples and not probing.has_ids
        self._record = self._no_record = BatchRecord(None)  # of the batch being made
        self._is_batched = True  # the collate function is given a list of samples
        self._inspectors = new_inspectors(self._is_quick) if probing.inspects_samples else []
        self._samples: list[Any] | None = None  # of the batch being made, for the inspectors
        self._batches = 0
        self._next_close_look = 2  # a first batch often imports and opens things
        self._thread_pools = ThreadPools()
        self._untimed_left = 0  # batches before the next timed one
        self._last_counters: dict[str, int] = {}
        self._first_states: dict[str, GeneratorState] = {}
        self._makes_generators = False
        self._first_memory: tuple[int, int] | None = None
        self._copied_bytes, self._memory_checked_at = 0, 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        install_probe_hook()  # this is a spawned worker

    def __call__(self, given: Any) -> Any:
        record = self._record
        is_list = self._is_batched and isinstance(given, list)
        samples, indices = given if is_list else [given], record.indices
        if is_list and any(map(_is_none, samples)):  # the collate function drops them
            if indices is not None and len(indices) == len(samples):
                pairs = zip(indices, samples, strict=True)
                record.indices = [index for index, sample in pairs if sample is not None]
            samples = [sample for sample in samples if sample is not None]
        record.collated = len(samples) if is_list else None
        if self._inspectors and is_list:
            self._samples = samples
        if self._hashes and (is_list or (indices is not None and len(indices) == 1)):
            record.content_hashes = np.fromiter(map(content_hash, samples), np.int64)
            if indices is not None:
                record.label_hashes = np.fromiter(map(label_hash, samples), np.int64)
        if self._untimed_left:
            return self._collate(given)
        with usage.whole_stage("collate"):
            return self._collate(given)

    def begin_epoch(self) -> None:
        """Note that an epoch begins. A persistent worker's probe sees many."""

    def to_read(self, dataset: Any) -> Any:
        """Return what to read a map-style dataset's samples from, which is usually the dataset."""
        seed = self._probing.sample_seed
        return dataset if seed is None else SeededSamples(dataset, seed)

    def watch_and_time(
        self, dataset: Any, index: Any, is_batched: bool, make_batch: Callable[[], Any]
    ) -> BatchRecord:
        """Do as `watch`, and add the time of each stage to the record.

        The timers would be a large part of a brief batch. Then only one batch in every few is
        timed, and those that follow it get the same figures.
        """
        if self._untimed_left:
            is_sampled = profile.begin(sys._getframe())
            try:
                record = self.watch(dataset, index, is_batched, make_batch)
            finally:
                if is_sampled:
                    profile.end(usage.count)
            record.counters = self._last_counters
            self._untimed_left -= 1
            return record
        with usage.working("transform"):
            record = self.watch(dataset, index, is_batched, make_batch)
        counters = record.counters = usage.drain()
        if self._is_brief(counters.get("busy_ns", 0)):
            self._untimed_left = _STRIDE - 1
            # Other counters, such as the profile's, add up by themselves until the next drain.
            self._last_counters = {n: counters[n] for n in _TIMED_COUNTERS if n in counters}
        return record

    def _is_brief(self, busy_ns: int) -> bool:
        return self._batches > _ALWAYS_TIMED and busy_ns < _BRIEF_NS and bool(get_worker_info())

    def watch(
        self, dataset: Any, index: Any, is_batched: bool, make_batch: Callable[[], Any]
    ) -> BatchRecord:
        """Return the record of the batch that `make_batch` collates through this probe.

        `index` is what the sampler gave, or None for a stream.
        """
        worker = get_worker_info()
        record = self._record = BatchRecord(
            None, probed=True, worker=worker.id if worker else 0, indices=_integers(index)
        )
        self._is_batched = is_batched
        self._batches += 1
        if self._batches == 1:
            trace_reading("")  # so that this process can be asked for its stacks
            profile.look_less_often((worker.num_workers if worker else 1) * self._spacing)
        if self._batches >= self._next_close_look and profile.is_profiling():
            make_batch = partial(self._look_closely, make_batch)
        for inspector in self._inspectors:
            if inspector.looks_before and inspector.is_due(self._batches):
                facts = dataset, record.indices, self._spare_ns
                self._check(f"inspecting {inspector.kind}", inspector.before_batch, *facts)
        if self._probing.inspects_samples and multiprocessing.parent_process():
            self._inspect_worker(dataset, index is None, make_batch)
        else:
            record.batch = make_batch()
        for inspector in self._inspectors:
            if inspector.is_due(self._batches):
                self._inspect(inspector, dataset)
        self._record, self._samples = self._no_record, None  # the worker must not keep the batch
        return record

    def _inspect(self, inspector: Inspector, dataset: Any) -> None:
        record = self._record
        facts = self._samples, record.indices, dataset, self._batches, self._spare_ns
        made = MadeBatch(record.batch, *facts)
        report = self._check(f"inspecting {inspector.kind}", inspector.inspect, made)
        if report is not None:
            record.reports = [*record.reports, (inspector.kind, report)]

    def _check(self, what: str, check: Callable[..., T], *arguments: Any) -> T | None:
        """Run one of our checks, whose time is no part of the loader's. `what` names it."""
        with usage.uncharged():
            return check(*arguments)

    def _spare_ns(self) -> float:
        """Return the CPU time that checks may still take."""
        return math.inf

    def _look_closely(self, make_batch: Callable[[], Any]) -> Any:
        """Make the batch, and note the sizes in one sample, the batch's bytes and the threads."""
        self._next_close_look = 2 * self._batches
        if self._spacing > 1 and self._batches < _ALWAYS_TIMED:  # earlier workers have done it
            return make_batch()
        worker = get_worker_info()
        if worker is None or worker.id == 0:
            with following_one_sample():
                batch = make_batch()
        else:
            batch = make_batch()
        with usage.uncharged(), suppress_ours(Exception):  # a user's batch may raise anything
            note_batch(batch)
            if worker and worker.id == 0:
                self._thread_pools.note()
        return batch

    def _inspect_worker(self, dataset: Any, is_stream: bool, make_batch: Callable[[], Any]) -> None:
        """Make the batch, and note the generators that it drew from and the memory it copied."""
        self._check_memory(dataset)
        # A stream's first batch may shuffle it, which all workers must do alike.
        watched_batch = 2 if is_stream or self._makes_generators else 1
        before = self._generator_states(dataset) if self._batches <= watched_batch else {}
        if self._batches == 1:
            self._first_states = before
        self._record.batch = make_batch()
        if self._batches == watched_batch:
            after = self._generator_states(dataset)
            # Whether a generator that the first sample made is drawn from shows in the next batch.
            if self._batches == 1 and not after.keys() <= before.keys():
                self._makes_generators, self._first_states = True, after | before
            with usage.uncharged():
                self._record.random_streams = {
                    name: stream_id(state, self._first_states.get(name), self._is_quick)
                    for name, state in after.items()
                    if before.get(name, state) != state
                }
        self._check_memory(dataset)
        self._record.copied_bytes = self._copied_bytes

    def _generator_states(self, dataset: Any) -> dict[str, GeneratorState]:
        return generator_states(dataset)

    def _check_memory(self, dataset: Any) -> None:
        """Now and then, count the pages that were shared with the parent and no longer are."""
        is_power_of_two = not self._batches & (self._batches - 1)
        if is_power_of_two or time.monotonic() > self._memory_checked_at + _MEMORY_EVERY_S:
            self._memory_checked_at = time.monotonic()
            if self._first_memory is None:
                # A full collection would copy every imported library, which is not the dataset's
                # doing. Reading its records still copies them.
                gc.freeze()
            shared, private = dirty_bytes()
            self._first_memory = self._first_memory or (shared, private)
            first_shared, first_private = self._first_memory
            # Memory that the worker allocated raises the private bytes, and leaves the shared.
            copied = min(first_shared - shared, private - first_private)
            self._copied_bytes = max(self._copied_bytes, copied)


profile.collating.add(Probe.__call__.__code__)


def _integers(index: Any) -> list[int] | None:
    """Return what a sampler gave as a list of integers, or None if it is anything else."""
    if type(index) is list and (not index or type(index[0]) is int):
        return index
    with suppress_ours(ValueError, TypeError):
        indices = np.asarray(index)
        if indices.dtype.kind in "iu" and indices.ndim <= 1:
            return list(indices.ravel().tolist())
    return None


@cache
def install_probe_hook() -> None:
    """Make each DataLoader whose collate function is a probe yield records in place of batches."""
    wrap_fetchers(_fetch)


def _fetch(fetcher: Any, index: Any, is_map_style: bool, fetch: Callable[[Any, Any], Any]) -> Any:
    probe = fetcher.collate_fn
    if not isinstance(probe, Probe):
        return fetch(fetcher, index)
    if not hasattr(fetcher, "_harness_began"):  # torch makes a fetcher for each epoch
        fetcher._harness_began = True
        probe.begin_epoch()
    dataset = fetcher.dataset
    _fetching.is_making_batch = True
    try:
        if is_map_style:
            fetcher.dataset = probe.to_read(dataset)
        make_batch = partial(fetch, fetcher, index)
        indices = index if is_map_style else None
        record = probe.watch_and_time(dataset, indices, fetcher.auto_collation, make_batch)
        record.finished_ns = time.perf_counter_ns()
        return record
    finally:
        fetcher.dataset = dataset
        _fetching.is_making_batch = False
