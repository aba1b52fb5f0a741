"""The log of what one rank received in one epoch.

A log knows each sample by a "key": one integer that tells it apart from the other samples.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import numpy as np

from harness.adapters.batch_contents import content_hash, row_fingerprints, whole_numbers
from harness.loading.plan import PADDING, Ids
from harness.loading.record import BatchRecord
from harness.tasks.audit.column import Column

# What a key is: the sample's id (or a hash of the id, if that is no integer), the sampler's index,
# a hash of the sample's content, or just zero, where nothing tells samples apart.
KeyKind = Literal["id", "index", "content", "none"]

# Work that needs more than the sorted keys looks at no more than this many samples of a rank.
DETAILED_SAMPLES = 100_000
_MAX_ID_NAMES = 20_000
_MAX_INTEGER_FIELDS = 6


@dataclass
class EpochLog:
    """What one rank received in one epoch. It holds numbers about batches, and never a batch."""

    rank: int
    key_kind: KeyKind = "none"
    ended: bool = False  # the epoch ran to its end, and was not cut short by the time budget

    # One value for each sample, in the order of delivery.
    keys: Column = field(default_factory=Column)
    content_hashes: Column = field(default_factory=Column)  # these two only if keys are indices
    label_hashes: Column = field(default_factory=Column)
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

    id_names: dict[int, str] = field(default_factory=dict)  # of the first ids that were hashed
    padded: int = 0  # slots that held no sample
    skipped: int = 0  # samples that could not be read
    off_plan: int = 0  # slots that held something other than the plan said
    stream_samples: int | None = None  # in the pieces that a built-in stream read
    index_is_sample: bool = True  # false if the dataset answers one index with a whole batch
    _probed: bool = False  # a probe hashed the last batch's samples, before they were collated

    @property
    def steps(self) -> int:
        return len(self.step_sizes)

    def add(self, record: BatchRecord, inspect_samples: bool) -> None:
        """Log one batch. `inspect_samples` allows a look inside it, which takes time."""
        key_kind, keys = sample_keys(record, inspect_samples)
        self._use_key_kind(key_kind, is_probed=record.probed)
        if inspect_samples and len(self.keys) < DETAILED_SAMPLES and record.ids is None:
            fields = whole_numbers(record.batch, len(keys))
            for name, values in islice(fields.items(), _MAX_INTEGER_FIELDS):
                self.integer_fields.setdefault(name, Column()).extend(values)
        ids = record.user_ids
        if ids is not None and len(self.id_names) < _MAX_ID_NAMES and not _are_integers(ids):
            self.id_names.update(zip(keys.tolist(), (str(name)[:80] for name in ids), strict=True))
        self.add_step(keys, record.counters.get("cost", 0), record.worker)
        for made in [record] if record.inner is None else record.inner:
            self._add_worker_facts(made)
        if record.ids is not None:
            self.padded += len(record.ids) - record.samples
        if record.probed:
            self._add_probed(record, keys)

    def _use_key_kind(self, key_kind: KeyKind, is_probed: bool) -> None:
        """Make the earlier keys comparable with a new batch's, or give up telling samples apart."""
        if key_kind == "content" and is_probed:  # a wrapper may have gone on to another dataset
            self.key_by_content()
        is_alike = key_kind == self.key_kind and (
            key_kind != "content" or is_probed == self._probed
        )
        self.key_kind = key_kind if is_alike or not self.steps else "none"
        self._probed = is_probed

    def _add_worker_facts(self, made: BatchRecord) -> None:
        self.batches_made[made.worker] += 1
        if made.random_streams:
            self.random_streams[made.worker] = made.random_streams
        if made.copied_bytes:
            self.copied_bytes[made.worker] = made.copied_bytes

    def _add_probed(self, record: BatchRecord, keys: Ids) -> None:
        """Log what the probe saw inside the worker that made a batch."""
        if record.collated is None and len(record.indices or keys) != record.samples:
            self.index_is_sample = False
        contents, labels = record.content_hashes, record.label_hashes
        if self.key_kind == "index" and contents is not None and labels is not None:
            self.content_hashes.extend(contents[: len(keys)])
            self.label_hashes.extend(labels[: len(keys)])

    def add_step(self, keys: Ids, cost: int = 0, worker: int = 0) -> None:
        """Log a step of which only the keys are known."""
        self.keys.extend(keys)
        self.step_sizes.extend(len(keys))
        self.step_workers.extend(worker)
        self.step_costs.extend(cost)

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

    def key_by_content(self) -> None:
        """Replace indices with content hashes, for when an index differs in meaning by rank."""
        if self.key_kind != "index":
            return
        if len(self.content_hashes) == len(self.keys):
            self.key_kind, self.keys = "content", self.content_hashes
        else:
            self.key_kind = "none"
        self.content_hashes, self.label_hashes = Column(), Column()

    def sample_workers(self, samples: int) -> Ids:
        """Return the worker that made each of the first samples."""
        sizes = self.step_sizes.load()
        steps = int(np.searchsorted(np.cumsum(sizes), samples)) + 1
        return np.repeat(self.step_workers.load(steps), sizes[:steps])[:samples]


Epochs = Sequence[Sequence[EpochLog]]  # by epoch, and then by rank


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


def key_kind_of(logs: Sequence[EpochLog]) -> KeyKind:
    """Return the kind of the keys in an epoch. A rank that received nothing has no say."""
    kinds = {log.key_kind for log in logs if log.steps}
    return kinds.pop() if len(kinds) == 1 else "none"


def all_ended(logs: Sequence[EpochLog]) -> bool:
    return all(log.ended for log in logs)


def both_epochs_ended(epochs: Epochs) -> bool:
    return len(epochs) == 2 and all(map(all_ended, epochs))


def batch_sizes(logs: Sequence[EpochLog]) -> Ids:
    """Return the number of samples in every batch of these ranks."""
    return np.concatenate([log.step_sizes.load() for log in logs])
