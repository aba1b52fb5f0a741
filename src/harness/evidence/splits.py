"""Which stored samples each of a job's loaders draws from, for comparing its splits.

adapters/sample_keys.py defines a sample's *key* and a *source*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from harness.evidence.epoch_log import Column, Epochs, count_keys, is_in
from harness.loading.plan import Ids

REPEATS = "repeats"  # the kind of the reports that hold a few samples' hashes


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


class RankKeys(NamedTuple):
    rank: int
    facts: KeyFacts
    keys: Column
    indices: Ids | range  # the sampler's index of each key

    def among(self, epochs: Epochs) -> "RankKeys":
        """Keep the samples that this rank was seen to get, where its sampler may leave some out."""
        # Once the loader has been built anew over other samples, its indices mean those.
        seen = epochs[:1] if self.facts.replaced_at or self.facts.is_rebuilt else epochs
        logs = [log for each in seen for log in each if log.rank == self.rank]
        logs = [log for log in logs if log.key_kind == "index"]
        indices = self.indices[: len(self.keys)]
        if isinstance(indices, range):
            indices = np.arange(indices.start, indices.stop, indices.step)
        is_kept = is_in(indices, count_keys(logs).distinct)
        is_whole = bool(logs) and logs[0].ended and len(self.keys) == len(self.indices)
        facts = replace(self.facts, size=int(is_kept.sum()) * self.facts.stride)
        facts.is_excerpt = not is_whole or facts.stride > 1
        return RankKeys(self.rank, facts, Column(self.keys.load()[is_kept]), indices[is_kept])


class Variation(NamedTuple):
    """How a loader's samples differed when they were read again."""

    compared: int = 0
    indices: Sequence[int] = ()  # of those that differed
    fields: Sequence[str] = ()
    draws: bool = False  # reading them drew from a random generator


class Split(NamedTuple):
    """One loader's part of the data."""

    name: str  # such as "loader 0"
    is_training: bool
    ranks: Sequence[RankKeys] = ()  # none if its samples can't be identified
    is_role_certain: bool = True  # false if only its fixed order suggests that it validates
    is_sharded: bool = False
    variation: Variation | None = None  # None if it is to be told from the loader's own logs


class SplitPair(NamedTuple):
    training: Split
    validation: Split
    others: Sequence[Split] = ()  # the job's other loaders
