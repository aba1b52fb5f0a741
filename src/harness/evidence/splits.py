"""Which stored samples each of a job's loaders draws from, for comparing its splits.

adapters/sample_keys.py defines a sample's *key* and a *source*.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.adapters.reports import KeyFacts
from harness.evidence.epoch_log import NO_KEYS, Column, Epochs, count_keys, is_in
from harness.loading.plan import Ids


class RankKeys(NamedTuple):
    rank: int
    facts: KeyFacts
    keys: Column
    indices: Ids | range  # the sampler's index of each key
    contents: Ids = NO_KEYS  # keys of the first few files' bytes, only on rank 0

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
        keys, read = Column(self.keys.load()[is_kept]), min(len(self.contents), len(is_kept))
        contents = self.contents[:read][is_kept[:read]]
        return RankKeys(self.rank, facts, keys, indices[is_kept], contents)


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
