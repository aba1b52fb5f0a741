"""Writing an adapter's batches to an `EpochLog`, for an audit or after a timed window."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import (
    column_hashes,
    content_hash,
    row_fingerprints,
    whole_numbers,
)
from harness.adapters.field_inspectors import DeliveredBatches
from harness.evidence.epoch_log import (
    DETAILED_SAMPLES,
    Column,
    EpochLog,
    KeyKind,
    Report,
    all_whole,
    key_kind_of,
)
from harness.evidence.samples import SampleEvidence
from harness.loading.plan import PADDING, Ids
from harness.loading.record import BatchRecord, EpochCounts
from harness.loading.state import Position

_MAX_ID_NAMES = 20_000
_MAX_INTEGER_FIELDS = 6


class EpochRecorder:
    """Logs an adapter's batches from step `start` on, and compares them with its plan, if any.

    `inspect_samples` allows a look inside each batch, which takes time.
    """

    def __init__(
        self, adapter: LoaderAdapter, rank: int, epoch: int, inspect_samples: bool, start: int = 0
    ) -> None:
        self.log = EpochLog(rank)
        self._adapter, self._plan = adapter, adapter.plan
        self._epoch = epoch
        self._inspect_samples = inspect_samples
        self._planned_ids = adapter.plan.ids(epoch, start) if adapter.plan else None
        self._delivered = DeliveredBatches()
        self._was_probed = False  # a probe hashed the last batch's samples before collation

    def add(self, record: BatchRecord) -> None:
        key_kind, keys = sample_keys(record, self._inspect_samples)
        self._use_key_kind(key_kind, is_probed=record.probed)
        log = self.log
        if self._inspect_samples and len(log.keys) < DETAILED_SAMPLES and record.ids is None:
            fields = whole_numbers(record.batch, len(keys))
            for name, values in islice(fields.items(), _MAX_INTEGER_FIELDS):
                log.integer_fields.setdefault(name, Column()).extend(values)
        if self._inspect_samples and key_kind == "content":
            for name, hashes in column_hashes(record.batch, len(keys)).items():
                if name in log.field_hashes or not log.steps:
                    log.field_hashes.setdefault(name, Column()).extend(hashes)
        ids = record.user_ids
        if ids is not None and len(log.id_names) < _MAX_ID_NAMES and not _are_integers(ids):
            log.id_names.update(zip(keys.tolist(), (str(name)[:80] for name in ids), strict=True))
        log.add_step(keys, record.counters.get("cost", 0), record.worker)
        for made in [record] if record.inner is None else record.inner:
            if made.probed:  # or its worker is not known
                self._add_worker_facts(made)
        if record.probed:
            self._add_probed(record, keys)
        elif self._inspect_samples and not log.batches_made:
            for kind, content in self._delivered.reports(record.batch):
                log.add_report(kind, Report(log.steps - 1, 0, content))
        if record.ids is not None:
            log.padded += len(record.ids) - record.samples
            if self._plan and self._planned_ids is not None:
                log.compare_with_plan(record.ids, self._planned_ids, self._plan.failed_ids())

    def finish(self, ended: bool) -> EpochLog:
        """Add the counts that the loader kept itself, and return the log."""
        counts = self._plan.epoch_counts(self._epoch) if self._plan else EpochCounts()
        self.log.ended = ended
        self.log.replica = self._adapter.traits.replica  # a wrapper shows it only by running
        self.log.stream_samples = counts.owed if ended else None
        self.log.skipped += counts.skipped
        self.log.padded -= counts.skipped
        return self.log

    def _use_key_kind(self, key_kind: KeyKind, is_probed: bool) -> None:
        """Make the earlier keys comparable with a new batch's, or give up telling samples apart."""
        if key_kind == "content" and is_probed:  # a wrapper may have gone on to another dataset
            self.log = self.log.keyed_by_content()
        is_alike = key_kind == self.log.key_kind and (
            key_kind != "content" or is_probed == self._was_probed
        )
        self.log.key_kind = key_kind if is_alike or not self.log.steps else "none"
        self._was_probed = is_probed

    def _add_worker_facts(self, made: BatchRecord) -> None:
        self.log.batches_made[made.worker] += 1
        for kind, content in made.reports:
            self.log.add_report(kind, Report(self.log.steps - 1, made.worker, content))
        if made.random_streams:
            self.log.random_streams[made.worker] = made.random_streams
        if made.copied_bytes:
            self.log.copied_bytes[made.worker] = made.copied_bytes

    def _add_probed(self, record: BatchRecord, keys: Ids) -> None:
        """Log what the probe saw inside the worker that made a batch."""
        if record.collated is None and len(record.indices or keys) != record.samples:
            self.log.index_is_sample = False
        contents, labels = record.content_hashes, record.label_hashes
        if self.log.key_kind == "index" and contents is not None and labels is not None:
            self.log.content_hashes.extend(contents[: len(keys)])
            self.log.label_hashes.extend(labels[: len(keys)])


def sample_keys(record: BatchRecord, inspect_samples: bool) -> tuple[KeyKind, Ids]:
    """Return the best kind of key that a batch offers, and the key of each of its samples."""
    if record.user_ids is not None:
        if _are_integers(record.user_ids):
            return "id", np.asarray(record.user_ids).astype(np.int64).ravel()
        return "id", np.fromiter(map(content_hash, record.user_ids), np.int64)
    if record.ids is not None:
        return "index" if record.probed else "id", record.ids[record.ids != PADDING]
    if record.indices is not None:
        return "index", np.array(record.indices, np.int64)
    if record.content_hashes is not None:
        return "content", record.content_hashes
    if inspect_samples:
        return "content", row_fingerprints(record.batch, record.samples)
    return "none", np.zeros(record.samples, np.int64)


def _are_integers(ids: Any) -> bool:
    if isinstance(ids, np.ndarray):
        return ids.dtype.kind in "iu" and ids.size == len(ids)
    return all(np.asarray(value).dtype.kind in "iu" and np.size(value) == 1 for value in ids)


def log_timed_epoch(
    adapter: LoaderAdapter, rank: int, start: Position, records: Iterable[BatchRecord], ended: bool
) -> EpochLog:
    """Return one rank's log of the timed records. `ended` says that they are a full epoch."""
    recorder = EpochRecorder(adapter, rank, start.epoch, inspect_samples=False, start=start.step)
    for record in records:
        recorder.add(record)
    return recorder.finish(ended)


def timed_epoch_evidence(adapter: LoaderAdapter, logs: Sequence[EpochLog]) -> SampleEvidence:
    """Return what a timed epoch shows: ids and indices, since timing leaves no room for hashing."""
    # If samples can't be told apart, the rest of the epoch would have shown nothing more.
    is_complete = all_whole(logs) or key_kind_of(logs) == "none"
    return SampleEvidence([logs], adapter.traits, is_complete, due=_samples_due(adapter, logs))


def _samples_due(adapter: LoaderAdapter, logs: Sequence[EpochLog]) -> int | None:
    """Return what the built-in loader's drop_last leaves of an epoch, if that is known."""
    traits = adapter.traits
    if not (traits.drop_last and traits.size and adapter.steps):
        return None
    if not traits.packs:
        return min(traits.size, adapter.steps * (traits.batch_size or 0) * len(logs))
    # Only the plan knows what packs hold, and each was compared with it.
    return sum(len(log.keys) + log.skipped for log in logs) if all_whole(logs) else None
