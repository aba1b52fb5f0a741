"""What a look at a user's dataset tells the judge: of its files, data, memory and samples' keys.

These records travel from the job's processes, and so must survive JSON.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, NamedTuple

SHARED_FILE, CHANGED_ROWS, WORKER_MEMORY = "shared_file", "changed_rows", "worker_memory"
UNSEEN_CHANGES = "unseen_changes"
REPEATS = "repeats"  # the kind of the reports that hold a few samples' hashes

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


class Basis(IntEnum):
    """What keys are made from, the least certain first."""

    NAMES = 0  # file names whose folder is not known
    OBJECT = 1  # rows of one object, which may hold other data on another rank
    DATA = 2  # files, or rows of data that is known by its path or its content


@dataclass
class KeyFacts:
    """What one rank knows of a loader's keys. JSON can hold it."""

    size: int  # of the samples that the loader draws from
    first: int  # on many ranks, each has the keys of every `stride`-th sample from the `first`
    stride: int
    sources: list[int]
    basis: int
    signature: int  # a hash of a few keys, which differs between two different splits
    preparers: list[int]  # the `id` of each dataset in it that transforms samples
    reaches_all: bool  # false for a sampler of the user's, which may keep to a part of them
    has_files: bool = False
    readers: list[int] = field(default_factory=list)  # a hash of each way in which rows are read
    is_excerpt: bool = False  # the loader may draw from samples that have no key here
    random_transforms: list[str] = field(default_factory=list)  # names of classes that it holds
    began_at: float = 0  # its first use, by `time.time`
    replaced_at: float | None = None  # when it was built anew over other samples, as for a fold
    is_rebuilt: bool = False  # it was built anew at all
