"""The record that carries one batch, and what is known of it, from a loader to a task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from harness.loading.plan import Ids
from harness.loading.workload import Counters


@dataclass(slots=True)
class BatchRecord:
    """One batch and the facts about it. A fact that this kind of loader can't give is None."""

    batch: Any
    samples: int = 0  # padding excluded
    counters: Counters = field(default_factory=dict)  # such as tokens, and the time in each stage
    user_ids: Any = None  # what the batch holds at `data.id_key`

    # Known if the built-in loader made the batch.
    ids: Ids | None = None  # the catalog's id in each slot, or PADDING
    row_ids: Ids | None = None  # the same for each row of the batch, where a filler is PADDING too
    bookmark: Any = None  # what the batcher needs, beside the step, to resume after this batch

    # Known if the probe watched a user's dataset make the batch.
    probed: bool = False
    worker: int = 0
    collated: int | None = None  # samples given to the collate function; None if it got a batch
    indices: list[int] | None = None  # from the sampler
    content_hashes: Ids | None = None  # of each whole sample; the rest only during an audit
    label_hashes: Ids | None = None  # of each sample's integers and strings
    random_streams: dict[str, int] = field(default_factory=dict)  # by the generator drawn from
    copied_bytes: int = 0  # of its parent's memory, that the worker has copied so far
    reports: Sequence[tuple[str, Any]] = ()  # of the probe's inspectors, each with its kind
    # In an audit of a user's loader: the batches that its DataLoaders made since its last one.
    inner: Sequence["BatchRecord"] | None = None
    finished_ns: int = 0  # when it was made, by `perf_counter_ns`, which all processes share
    watched: Any = None  # in a watched job: when the batch was begun, and its extras

    def without_batch(self) -> "BatchRecord":
        """Return a copy that can be kept: a batch from a worker holds file descriptors open."""
        return BatchRecord(None, *_ALL_FIELDS(self)[1:])  # several times faster than `replace`

    def handover_ns(self, asked_ns: int, arrived_ns: int) -> int:
        """Return the part of the wait for this batch that came after its worker had made it."""
        return max(0, arrived_ns - max(asked_ns, self.finished_ns))

    def pin_memory(self) -> "BatchRecord":
        """Pin the batch. A DataLoader with `pin_memory=True` calls this."""
        # Imported late, so that code which only reads records does not load torch.
        from harness.system.torch_internals import pin_memory

        self.batch = pin_memory(self.batch)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Several times faster than the default, which matters where batches are small.
        return BatchRecord, _ALL_FIELDS(self)


_ALL_FIELDS = attrgetter(*(each.name for each in fields(BatchRecord)))


class EpochCounts(NamedTuple):
    """What only the loader knows about an epoch that it has read."""

    owed: int | None = None  # of a stream: the samples that this rank had to deliver
    skipped: int = 0  # without a plan: the slots that became padding because of a bad sample
