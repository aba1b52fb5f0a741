"""Keeping the figures of one loader on one rank, in memory that does not grow with the job."""

import json
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.adapters.base import LoaderTraits
from harness.adapters.batch_size import SizeGuesser
from harness.adapters.reports import WORKER_MEMORY
from harness.evidence.epoch_log import MOST_REPORTS
from harness.loading.record import BatchRecord
from harness.system.signal_handlers import suppress_ours
from harness.tasks.watch.files import (
    AUDITED_EPOCHS,
    SLOW_SAMPLES,
    EpochFigures,
    LoaderFigures,
    ProcessFigures,
    fields_path,
    indices_path,
    reports_path,
    sampled_path,
)

HASHED_SAMPLES = 64  # of a stream's start in each worker, or from all over a dataset
_MOST_INDICES = 10_000_000  # of an epoch, on all ranks together
_LEAST_REPORTS = 16  # of one kind that a rank keeps, however many ranks there are
PEEK_STEPS = 2  # an iteration that is left after so few is a look at the data, and no epoch
_LONGEST_STEP_NS = 30 * 10**9  # looks at the data that lie further apart are not a loop's steps
_FIRST_INDICES = 5
_NO_SETTINGS = dict.fromkeys(("workers", "prefetch", "persistent", "pin_memory", "batch_size"))

Appends = list[tuple[Path, bytes | None]]  # what to add to each file; None empties it


class Extras(NamedTuple):
    """What only some of a watched job's batches have to tell."""

    slow_samples: list[tuple[int, int]]  # nanoseconds and index
    hashes_by_index: dict[int, list[int]]  # of content and labels
    stream_start: list[int]  # hashes
    faults: list[str]
    stream_fields: list[dict[str, int]]  # the hashes of each field, of the same samples


@dataclass(frozen=True)
class LoaderDescription:
    """What is known of a loader of any kind before its first batch."""

    number: int
    kind: str  # alike on all ranks, which are matched by it
    name: str  # of its dataset's class, or else of its own class or function
    place: str  # the file and line at which the script first used it
    is_evaluation: bool
    settings: dict[str, Any]  # as in a result's details; leave out those that are not known
    traits: LoaderTraits
    is_subset: bool = False
    loader: str = "DataLoader"  # for `details.loader`
    was_passed_over: bool = False  # by `data.rebuild`


class LoaderLog:
    """Records one loader's epochs and their samples. A `LoopTimer` adds the times."""

    def __init__(
        self, description: LoaderDescription, process: ProcessFigures, folder: Path
    ) -> None:
        traits = description.traits
        self.guess_samples = SizeGuesser()
        self.figures = LoaderFigures(
            description.number,
            description.kind,
            description.name,
            description.place,
            description.is_evaluation,
            _NO_SETTINGS | description.settings,
            asdict(replace(traits, indices=None)),
            is_subset=description.is_subset,
            loader=description.loader,
            was_passed_over=description.was_passed_over,
        )
        self.is_stream = traits.is_stream
        # The same few indices on every rank show whether the ranks share one dataset.
        must_hash = process.world_size > 1 and not traits.is_sharded and traits.size
        self.hash_every = max(1, (traits.size or 0) // HASHED_SAMPLES) if must_hash else 0
        self.left_to_skip = 0  # of the next batches, which a wrapper is known to throw away
        self.last_event = 0  # when it last began an epoch or gave a batch, by `perf_counter_ns`
        self._folder, self._process = folder, process.name
        self._room = _MOST_INDICES // process.world_size
        self._reports: Counter[str] = Counter()  # of this epoch, by kind
        self._most_reports = max(_LEAST_REPORTS, MOST_REPORTS // process.world_size)
        self._appends: Appends = []
        if traits.indices is not None:
            path = sampled_path(folder, process.name, description.number)
            self._appends.append((path, traits.indices.tobytes()))
        self._indices = array("q")
        self._epoch: EpochFigures | None = None  # in progress
        self._is_audited = False
        self._length: int | None = None
        self._skips_batches = False
        self.is_restart = False  # this epoch began just after the last one's first batch
        self.may_be_cycled = False  # its first end is still to be searched for a cycle
        self.is_cycle_certain = False  # a generator inside a cycle may go on to another epoch
        self._loaders = process.loaders
        self._batches_then: dict[int, int] = {}  # of each of those, at this epoch's first batch
        self._first_keys: set[int] = set()  # indices or hashes, of the latest first batch

    @property
    def is_audited(self) -> bool:
        return self._is_audited

    @property
    def next_epoch_is_audited(self) -> bool:
        return len(self.figures.audited) - self._is_peek() < AUDITED_EPOCHS

    def begin_epoch(
        self,
        now: int,
        settings: dict[str, Any] | None = None,
        length: int | None = None,
        skips_batches: bool = False,
    ) -> None:
        """Begin an epoch of `length` steps, if that is known, with any settings that changed."""
        figures = self.figures
        self.is_restart = not skips_batches and self._was_one_step(now)
        if self.is_restart and self._epoch:
            figures.restarts += 1
            figures.restarted_batches += self._epoch.steps
        figures.traits["is_cycled"] &= self.is_cycle_certain
        self._close_epoch()
        figures.settings |= settings or {}
        figures.traits["workers"] = figures.settings["workers"] or 0
        self._epoch = EpochFigures()
        self._reports.clear()
        self._is_audited = len(figures.audited) < AUDITED_EPOCHS
        if self._is_audited:
            figures.audited.append(self._epoch)
        self._length, self._skips_batches = length, skips_batches
        self.last_event = now

    def skip_batch(self) -> None:
        """Note that the loader threw a batch away, in order to resume in mid-epoch."""
        self._skips_batches = True
        self.left_to_skip = max(0, self.left_to_skip - 1)

    def add_batch(self, samples: int, record: BatchRecord | None, now: int) -> bool:
        """Count a batch, and return whether it is its epoch's first."""
        if self._epoch is None:  # its source does not announce epochs
            self.begin_epoch(now)
        figures, epoch = self.figures, self._epoch or EpochFigures()
        figures.batches += 1
        figures.epochs += not epoch.steps
        epoch.steps += 1
        epoch.samples += samples
        # Some trainers never ask for the batch after the last.
        epoch.ended = epoch.steps == self._length and not self._skips_batches
        if record is not None:
            if self._is_audited:
                self._add_to_audit(epoch, record)
            elif record.reports and (memory := dict(record.reports).get(WORKER_MEMORY)):
                self.add_report(WORKER_MEMORY, record.worker, memory)  # a slow leak shows late
            if record.watched and (extras := record.watched[1]):
                self._add_extras(epoch, record.worker, extras)
        if epoch.steps == 1:
            self._note_first_batch(record)
        self.last_event = now
        return epoch.steps == 1

    def end_epoch(self) -> None:
        """Note that the loader said that it had no more."""
        if self._epoch is not None:
            # An epoch that is shorter than the loader's length was resumed in its middle.
            is_whole = self._epoch.steps >= (self._length or 0) and not self._skips_batches
            self._epoch.ended = is_whole
            self._close_epoch()

    def leave_epoch(self) -> None:
        """Note that the job stops here. Keep the epoch even if it has only one or two steps."""
        self._flush_indices()
        self._epoch, self._is_audited = None, False

    def add_report(self, kind: str, worker: int, content: Any) -> None:
        """Keep a report. One from after the audited epochs is filed with the last of them."""
        self._reports[kind] += 1
        if self._epoch is not None and self._reports[kind] <= self._most_reports:
            line = json.dumps([kind, max(0, self._epoch.steps - 1), worker, content]) + "\n"
            self._appends.append((self._path_of(reports_path), line.encode()))

    def take_appends(self) -> Appends:
        self._flush_indices()
        appends, self._appends = self._appends, []
        return appends

    def _was_one_step(self, now: int) -> bool:
        """Say whether the open epoch fed just one step, with no other loader's loop since.

        So a look at one batch after each epoch of training is no restart.
        """
        epoch = self._epoch
        if epoch is None or epoch.ended or not 0 < epoch.steps <= PEEK_STEPS:
            return False
        is_all_data = epoch.samples >= (self.figures.traits["size"] or epoch.samples + 1)
        if is_all_data or now - self.last_event > _LONGEST_STEP_NS:
            return False
        then = self._batches_then
        return all(each.batches - then.get(each.number, 0) <= PEEK_STEPS for each in self._loaders)

    def _note_first_batch(self, record: BatchRecord | None) -> None:
        """Compare a restarted loader's first batch with the one that it gave before."""
        figures, keys = self.figures, set[int]()
        self._batches_then = {each.number: each.batches for each in self._loaders}
        if record and record.indices is not None:
            figures.first_indices = list(map(int, record.indices[:_FIRST_INDICES]))
            keys = set(map(int, record.indices))
        elif record and record.watched and (extras := record.watched[1]):
            keys = _stream_keys(extras)
        if self.is_restart and keys and len(keys) == len(self._first_keys):
            figures.same_restarts += keys == self._first_keys
            figures.changed_restarts += keys != self._first_keys
        self._first_keys = keys

    def _add_to_audit(self, epoch: EpochFigures, record: BatchRecord) -> None:
        worker = str(record.worker)
        epoch.batches_by_worker[worker] = epoch.batches_by_worker.get(worker, 0) + 1
        if record.copied_bytes:
            epoch.copied_bytes[worker] = record.copied_bytes
        if record.random_streams:
            epoch.random_streams[worker] = record.random_streams
        for kind, content in record.reports:
            self.add_report(kind, record.worker, content)
        is_unbroken = epoch.logged_steps == epoch.steps - 1
        if record.indices is not None and is_unbroken and epoch.samples <= self._room:
            with suppress_ours(TypeError, OverflowError):  # some index is no plain integer
                self._indices += array("q", [record.worker, len(record.indices), *record.indices])
                epoch.logged_steps += 1

    def _add_extras(self, epoch: EpochFigures, worker: int, extras: Extras) -> None:
        slow = self.figures.slow_samples
        for took_ns, index in extras.slow_samples:
            slow[str(index)] = max(slow.get(str(index), 0), took_ns / 1e6)
        while len(slow) > SLOW_SAMPLES:
            del slow[min(slow, key=slow.__getitem__)]
        if self._is_audited:
            epoch.stream_starts.setdefault(str(worker), []).extend(extras.stream_start)
            if extras.stream_fields:
                line = json.dumps([worker, extras.stream_fields]) + "\n"
                self._appends.append((self._path_of(fields_path), line.encode()))
            epoch.hashes_by_index |= {str(i): pair for i, pair in extras.hashes_by_index.items()}

    def _is_peek(self) -> bool:
        epoch = self._epoch
        return bool(epoch and self._is_audited and not epoch.ended and epoch.steps <= PEEK_STEPS)

    def _close_epoch(self) -> None:
        epoch = self._epoch
        if epoch is None:
            return
        self._flush_indices()
        if self._is_peek():
            paths = indices_path, reports_path, fields_path
            self._appends += [(self._path_of(each), None) for each in paths]
            self.figures.audited.pop()
            self.figures.epochs -= epoch.steps > 0
        self._epoch, self._is_audited = None, False

    def _flush_indices(self) -> None:
        if self._indices:
            self._appends.append((self._path_of(indices_path), self._indices.tobytes()))
            self._indices = array("q")

    def _path_of(self, kind_of_file: Callable[[Path, str, int, int], Path]) -> Path:
        epoch = len(self.figures.audited) - 1
        return kind_of_file(self._folder, self._process, self.figures.number, epoch)


def _stream_keys(extras: Extras) -> set[int]:
    """Return what tells a batch's samples apart: an id or a text if one does, or their content."""
    samples = extras.stream_fields
    for name in samples[0] if len(samples) > 1 else ():
        keys = {sample.get(name, 0) for sample in samples}
        may_identify = name.startswith("text:") or name.endswith((":id", "_id", ":index"))
        if may_identify and len(keys) == len(samples):
            return keys
    return set(extras.stream_start)
