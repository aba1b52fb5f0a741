"""What was seen of the state that a user's dataset keeps: its files, its data and its memory.

The first four records travel as reports, in `EpochLog.reports`, and so must survive JSON.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

SHARED_FILE, CHANGED_ROWS, WORKER_MEMORY = "shared_file", "changed_rows", "worker_memory"
UNSEEN_CHANGES = "unseen_changes"

NOTABLE_GROWTH = 100 * 10**6  # bytes in one worker


class SharedFile(NamedTuple):
    """A file that a worker reads through the same offset as its parent and the other workers."""

    name: str
    has_lock: bool  # the dataset has a lock that works across processes


class ChangedRow(NamedTuple):
    """A part of a dataset's stored data that changed while its index was read."""

    name: str  # such as "dataset.pixels[i]"
    row: int  # the sampler's index
    before: int  # these two are hashes
    after: int


class WorkerMemory(NamedTuple):
    """How the memory of one worker has grown since it started."""

    batches: Sequence[int]  # that it had made at each reading
    used_bytes: Sequence[int]  # at each reading, without mapped files and shared memory
    batch_size: int
    may_cache: bool  # the dataset has something that fills up like a cache
    growing_list: str | None  # the name of one that gets longer


class UnseenChanges(NamedTuple):
    """What the main process changed in a dataset after its persistent workers had copied it."""

    epoch: int  # that began with these changes, counted from the workers' start
    names: Sequence[str]  # such as "dataset.epoch"


class WrongSamples(NamedTuple):
    """The indices that gave other content among several workers than in a single one."""

    indices: Sequence[int]
    compared: int
    fields: Sequence[str]  # that differed, where that is known
    # "race": it ends when the workers take turns. "other_index": the content is another index's.
    cause: Literal["shared_file", "race", "other_index"]
