"""Recording which samples each loader of a watched job draws from, and reading that back.

The keys of a large dataset take seconds to make. So the writer's thread makes them within a small
share of the job's time, and what is left is made when the job has ended.
"""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from harness.adapters.reports import KeyFacts
from harness.evidence.epoch_log import Column
from harness.evidence.samples import SampleEvidence
from harness.evidence.splits import RankKeys, Split, SplitPair
from harness.loading.plan import Ids
from harness.tasks.watch.files import (
    JobLoader,
    ProcessFigures,
    contents_path,
    keys_path,
    read_integers,
    sampled_path,
)
from harness.tasks.watch.jobs import WatchedJob

if TYPE_CHECKING:  # it imports torch, which the supervisor and some scripts do without
    from harness.adapters.loader_keys import LoaderKeys

_FIRST_BUDGET_S, _BUDGET_SHARE = 0.01, 0.002  # of CPU time, while the job runs
_LAST_BUDGET_S = 30
_MOST_READ = 4  # loaders whose files are read, which delays the end of the job


class KeyWriter:
    """Writes the keys of one process's loaders to their files."""

    def __init__(self, folder: Path, process: ProcessFigures) -> None:
        self._folder, self.process = folder, process
        self._pending: deque[tuple[Path, Iterator[Ids]]] = deque()
        self._of_files: dict[int, LoaderKeys] = {}  # the loaders to look for copied files in
        self._began, self._spent_s = time.monotonic(), 0.0
        self._lock = threading.Lock()

    def add(self, loader: int, keys: "LoaderKeys") -> None:
        path, chunks = keys_path(self._folder, self.process.name, loader), keys.chunks()
        if keys.facts.has_files and not self.process.rank and len(self._of_files) < _MOST_READ:
            self._of_files[loader] = keys
        # A small dataset is done at once, before the script can change its lists.
        self._pending.append((path, chain(list(islice(chunks, 1)), chunks)))

    def write_some(self) -> None:
        self._write(_FIRST_BUDGET_S + _BUDGET_SHARE * (time.monotonic() - self._began))

    def write_rest(self) -> None:
        # Another rank may have the validation loader that this one lacks.
        if len(self.process.loaders) > 1 or self.process.world_size > 1:
            self._write(self._spent_s + _LAST_BUDGET_S)
        loaders, self._of_files = self._of_files, {}
        for loader, keys in loaders.items() if len(loaders) > 1 else ():
            with suppress(OSError):
                keys.contents().tofile(contents_path(self._folder, self.process.name, loader))

    def _write(self, budget_s: float) -> None:
        with self._lock:
            origin = time.thread_time() - self._spent_s
            while self._pending and self._spent_s < budget_s:
                path, chunks = self._pending.pop()  # the latest, since validation sets are small
                with suppress(OSError), path.open("ab") as file:
                    for chunk in chunks:
                        file.write(chunk.tobytes())
                        if time.thread_time() - origin >= budget_s:
                            self._pending.append((path, chunks))
                            break
                self._spent_s = time.thread_time() - origin


def paired_splits(
    job: WatchedJob, seen: Mapping[int, SampleEvidence], folder: Path
) -> dict[int, SplitPair]:
    """Return each validation loader's pair, by its number."""
    # A script may validate with gradients on, through a SubsetRandomSampler.
    validating = {
        number
        for number, evidence in seen.items()
        if not evidence.is_training
        or (job.loaders[number][0].loader.is_named_validation and number != job.main_number)
    }
    if not validating or validating == seen.keys():
        return {}
    splits = {
        number: _split_of(job.loaders[number], evidence, number not in validating, folder)
        for number, evidence in seen.items()
    }
    pairs = {}
    for number in validating:
        partner = partner_of(number, seen.keys() - validating)
        others = [split for each, split in splits.items() if each not in (number, partner)]
        pairs[number] = SplitPair(splits[partner], splits[number], others)
    return pairs


def partner_of(validation: int, training: Collection[int]) -> int:
    """Return the last training loader to begin before it, as in a k-fold job, or else the first."""
    return max((each for each in training if each < validation), default=min(training))


def _split_of(ranks: JobLoader, evidence: SampleEvidence, is_training: bool, folder: Path) -> Split:
    first = ranks[0].loader
    found = []
    lists: dict[int, Ids] = {}  # by hash, so that a list that all ranks share is held once
    for process, loader in ranks:
        if loader.keys is None or process.has_lost_indices:
            continue
        facts = KeyFacts(**loader.keys)
        keys = read_integers(keys_path(folder, process.name, loader.number))
        listed = read_integers(sampled_path(folder, process.name, loader.number))
        drawn = (
            lists.setdefault(hash(listed.tobytes()), listed) if len(listed) else range(facts.size)
        )
        contents = read_integers(contents_path(folder, process.name, loader.number))
        indices = drawn[facts.first :: facts.stride]
        own = RankKeys(process.rank, facts, Column(keys), indices, contents)
        found.append(own if facts.reaches_all else own.among(evidence.epochs))
    return Split(
        evidence.name,
        is_training,
        found,
        is_role_certain=is_training or first.is_evaluation or first.is_named_validation,
        is_sharded=evidence.traits.is_sharded,
    )
