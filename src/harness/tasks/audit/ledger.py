"""What one rank was given in one epoch. It holds numbers about batches, and never a batch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from harness.adapters.batch_contents import row_fingerprints, whole_numbers
from harness.adapters.hashes import content_hash
from harness.loading.plan import PADDING, Ids
from harness.loading.record import BatchRecord
from harness.tasks.audit.column import Column

Identity = Literal["id", "index", "content", "none"]

HEAD = 100_000  # samples of which more than the key is kept
_NAMED = 20_000
_MOST_HINTS = 6


def identify(record: BatchRecord, inspect_samples: bool) -> tuple[Identity, Ids]:
    """What tells its samples apart, and their keys."""
    if record.user_ids is not None:
        return "id", _keys_of(record.user_ids)
    if record.ids is not None:
        return "index" if record.probed else "id", record.ids[record.ids != PADDING]
    if record.indices is not None:
        return "index", np.array(record.indices, np.int64)
    if record.content_hashes is not None:
        return "content", record.content_hashes
    if inspect_samples:
        return "content", row_fingerprints(record.batch, record.samples)
    return "none", np.zeros(record.samples, np.int64)


def _keys_of(names: Any) -> Ids:
    if _are_integers(names):
        return np.asarray(names).astype(np.int64).ravel()
    return np.fromiter(map(content_hash, names), np.int64)


def _are_integers(names: Any) -> bool:
    if isinstance(names, np.ndarray):
        return names.dtype.kind in "iu" and names.size == len(names)
    return all(np.asarray(own).dtype.kind in "iu" and np.size(own) == 1 for own in names)


@dataclass
class EpochLog:
    rank: int
    identity: Identity = "none"
    whole: bool = False  # the epoch ended
    keys: Column = field(default_factory=Column)
    contents: Column = field(default_factory=Column)  # beside indices
    tags: Column = field(default_factory=Column)
    counts: Column = field(default_factory=Column)  # of keys; these three for each step
    workers: Column = field(default_factory=Column)
    costs: Column = field(default_factory=Column)
    hints: dict[str, Column] = field(default_factory=dict)  # the head's integer fields
    names: dict[int, str] = field(default_factory=dict)  # of the first keys that are hashes
    padded: int = 0
    skipped: int = 0
    strayed: int = 0  # slots that held something else than the plan said
    owed: int | None = None  # of our stream: the samples in the pieces that it read
    by_row: bool = True  # an index stands for one sample, and not for a batch
    drawn_from: dict[int, dict[str, int]] = field(default_factory=dict)  # by worker
    copied_bytes: dict[int, int] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return len(self.counts)

    def add(self, record: BatchRecord, inspect_samples: bool) -> None:
        self.identity, keys = identify(record, inspect_samples)
        if inspect_samples and len(self.keys) < HEAD and record.ids is None:
            for name, values in list(whole_numbers(record.batch, len(keys)).items())[:_MOST_HINTS]:
                self.hints.setdefault(name, Column()).extend(values)
        if (
            record.user_ids is not None
            and len(self.names) < _NAMED
            and not _are_integers(record.user_ids)
        ):
            self.names.update(
                zip(keys.tolist(), (str(own)[:80] for own in record.user_ids), strict=True)
            )
        self.add_step(keys, record.counters.get("cost", 0), record.worker)
        self.padded += 0 if record.ids is None else len(record.ids) - record.samples
        if not record.probed:
            return
        self.by_row &= record.collated is not None or len(record.indices or keys) == record.samples
        if (
            self.identity == "index"
            and record.content_hashes is not None
            and record.label_hashes is not None
        ):
            self.contents.extend(record.content_hashes[: len(keys)])
            self.tags.extend(record.label_hashes[: len(keys)])
        if record.random_streams:
            self.drawn_from[record.worker] = record.random_streams
        if record.copied_bytes:
            self.copied_bytes[record.worker] = record.copied_bytes

    def add_step(self, keys: Ids, cost: int, worker: int = 0) -> None:
        self.keys.extend(keys)
        self.counts.extend(len(keys))
        self.workers.extend(worker)
        self.costs.extend(cost)

    def hold_to_plan(self, slots: Ids, plan: Iterator[Ids], failed: set[int]) -> None:
        planned = next(plan, np.full_like(slots, PADDING))
        for at in np.flatnonzero(planned != slots).tolist():
            excused = int(slots[at]) == PADDING and int(planned[at]) in failed
            self.skipped += excused
            self.padded -= excused
            self.strayed += not excused

    def key_by_content(self) -> None:
        """For indices that mean something else on each rank."""
        if self.identity == "index":
            has_contents = len(self.contents) == len(self.keys)
            self.identity, self.keys = (
                ("content", self.contents) if has_contents else ("none", self.keys)
            )
            self.contents, self.tags = Column(), Column()

    def first_workers(self, samples: int) -> Ids:
        """The worker of each of the first samples."""
        counts = self.counts.load()
        steps = int(np.searchsorted(np.cumsum(counts), samples)) + 1
        return np.repeat(self.workers.load(steps), counts[:steps])[:samples]
