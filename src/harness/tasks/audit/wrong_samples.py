"""Testing whether an index gives the same content among several workers as in a single one.

Some indices are read again in fresh workers, with the global generators seeded for each index, so
that augmentation repeats itself. A field that differs between two reads in one worker, such as a
counter, is left out. Nothing is read in this process: a file that the dataset opened here would
be shared by the next workers, and so cause the very fault that is looked for.
"""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from harness.adapters.base import LoaderAdapter, WorkerSetup
from harness.adapters.batch_contents import content_hash
from harness.adapters.observing import observe_new_loaders
from harness.adapters.probe import Probe, Probing, install_probe_hook
from harness.adapters.reports import SHARED_FILE, UNSEEN_CHANGES, SharedFile, WrongSamples
from harness.evidence.epoch_log import DETAILED_SAMPLES, EpochLog, reports_of
from harness.evidence.samples import SkippedCheck
from harness.loading.batch_tree import is_sequence, leaves, path_name
from harness.loading.global_generators import seed_global_generators
from harness.system.torch_internals import stop_workers
from harness.tasks.audit.recording import TimeBudget

_MOST_INDICES, _INDICES_PER_BATCH = 128, 4
_MOST_WORKERS = 4
_MANY = 4  # wrong samples
_READING_S, _TIMEOUT_S = 10, 120
_DEEPEST_FIELD, _MOST_FIELDS = 2, 16
_WHOLE = "\0"  # the key of the whole sample's hash, beside those of its fields

_Hashes = dict[str, int]  # by field; empty if reading failed


def find_wrong_samples(
    logs: Sequence[EpochLog], adapter: LoaderAdapter, budget: TimeBudget
) -> tuple[WrongSamples | None, list[SkippedCheck]]:
    """Return what was found, and the check if it could not be made. `logs` are one rank's."""
    traits = adapter.traits
    if traits.workers < 2 or traits.is_stream or traits.is_opaque or not traits.size:
        return None, []
    if adapter.dataset is None or (setup := adapter.dataset.worker_setup()) is None:
        return None, []
    try:
        return _compare(logs, traits.size, setup, min(traits.workers, _MOST_WORKERS), budget), []
    except (RuntimeError, OSError) as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        why = f"Not checked: whether workers give the same samples as one process. {reason}"
        return None, [SkippedCheck("wrong_sample", why)]


def _compare(
    logs: Sequence[EpochLog], size: int, setup: WorkerSetup, workers: int, budget: TimeBudget
) -> WrongSamples | None:
    logged = _logged_hashes(logs)
    files = [SharedFile(*each.content) for _, each in reports_of([logs], SHARED_FILE)]
    # The third read has another seed, and shows whether the sample is random.
    reads = dict(_read(setup, _suspects(logged, size), 1, budget, seeds=(0, 0, 1)))
    alone = {index: each[0] for index, each in reads.items() if all(each)}
    if not alone:
        raise RuntimeError("No sample could be read again.")
    unstable = {field for index in alone for field in _differing(*reads[index][:2])}
    is_fixed = all(reads[index].count(hashes) == 3 for index, hashes in alone.items())
    misread = [index for index in alone if logged.get(index, set()) - {alone[index][_WHOLE]}]
    if is_fixed and logged and not misread and not files:
        return None
    if is_fixed and misread and files and not files[0].has_lock:
        return WrongSamples(misread, len(alone), (), "shared_file")

    def differences(take_turns: bool) -> dict[int, set[str]]:
        together = _read(setup, list(alone), workers, budget, take_turns=take_turns)
        fields = {index: _differing(alone[index], each[0]) - unstable for index, each in together}
        return {index: names for index, names in fields.items() if names}

    if wrong := differences(take_turns=False):
        names = sorted(set[str]().union(*wrong.values()) - {_WHOLE, ""})
        are_many = len(wrong) >= _MANY
        if files and (are_many or not files[0].has_lock):
            return WrongSamples(list(wrong), len(alone), names, "shared_file")
        # A dataset may draw from each worker's own seed, and then it differs in turns too. So may
        # a rare draw from a generator that we can't seed, but not in many samples.
        if are_many and not differences(take_turns=True):
            return WrongSamples(list(wrong), len(alone), names, "race")
    if is_fixed and not any(UNSEEN_CHANGES in log.reports for log in logs):
        contents = {hashes[_WHOLE] for hashes in alone.values()}
        # A dataset that maps its indices anew for each epoch matches in the last one.
        others = [i for i in misread if logged[i] <= contents - {alone[i][_WHOLE]}]
        if others and 2 * len(contents) > len(alone):
            return WrongSamples(others, len(alone), (), "other_index")
    return None


def _logged_hashes(logs: Sequence[EpochLog]) -> dict[int, set[int]]:
    """Return the contents that each index had in the audit's epochs."""
    logged: dict[int, set[int]] = {}
    for log in logs:
        if log.key_kind == "index" and len(log.content_hashes) == len(log.keys):
            columns = (
                each.load(DETAILED_SAMPLES).tolist() for each in (log.keys, log.content_hashes)
            )
            for index, content in zip(*columns, strict=True):
                logged.setdefault(index, set()).add(content)
    return logged


def _suspects(logged: dict[int, set[int]], size: int) -> list[int]:
    """Return the indices to read again, beginning with any whose content varied."""
    if logged:
        return sorted(logged, key=lambda index: -len(logged[index]))[:_MOST_INDICES]
    return list(np.random.default_rng(0).choice(size, min(size, _MOST_INDICES), False).tolist())


def _differing(first: _Hashes, second: _Hashes) -> set[str]:
    return {name for name in first.keys() | second.keys() if first.get(name) != second.get(name)}


def _read(
    setup: WorkerSetup,
    indices: list[int],
    workers: int,
    budget: TimeBudget,
    seeds: Sequence[int] = (0,),
    take_turns: bool = False,
) -> Iterator[tuple[int, list[_Hashes]]]:
    """Yield each index with its hashes under each seed, for as long as there is time."""
    context = setup.context or multiprocessing.get_context()
    steps = [
        indices[at : at + _INDICES_PER_BATCH] for at in range(0, len(indices), _INDICES_PER_BATCH)
    ]
    install_probe_hook()
    observer = observe_new_loaders(None)
    try:
        loader: DataLoader[Any] = DataLoader(
            setup.dataset,
            batch_sampler=[list(map(setup.index_of, step)) for step in steps],
            num_workers=workers,
            collate_fn=_HashingProbe(seeds, context.Lock() if take_turns else None),
            worker_init_fn=setup.worker_init_fn,
            multiprocessing_context=context,
            generator=torch.Generator().manual_seed(0),
            timeout=_TIMEOUT_S,
        )
        records = iter(loader)
    finally:
        observe_new_loaders(observer)
    try:
        deadline = None
        for step, record in zip(steps, records, strict=False):
            yield from zip(step, record.batch, strict=True)
            deadline = deadline or time.monotonic() + _READING_S
            if budget.is_spent() or time.monotonic() > deadline:
                break
    finally:
        stop_workers(records)


class _HashingProbe(Probe):
    """Stands in for the dataset, so that a batch holds the hashes of its samples."""

    def __init__(self, seeds: Sequence[int], lock: Any) -> None:
        super().__init__(list, Probing())
        self._seeds, self._lock = seeds, lock
        self._dataset: Any = None

    def to_read(self, dataset: Any) -> Any:
        self._dataset = dataset
        return self

    def __getitem__(self, index: int) -> list[_Hashes]:
        with self._lock or nullcontext():
            return [self._hashes_of(index, seed) for seed in self._seeds]

    def _hashes_of(self, index: int, seed: int) -> _Hashes:
        seed_global_generators(seed, index)
        try:
            sample = self._dataset[index]
        except Exception:  # bytes from the wrong place may not decode
            return {}
        fields = leaves(sample, _is_field)
        hashes = {path_name(path): content_hash(value) for path, value in fields}
        return hashes | {_WHOLE: content_hash(sample)}


def _is_field(path: Sequence[Any], value: Any) -> bool:
    return len(path) >= _DEEPEST_FIELD or (is_sequence(value) and len(value) > _MOST_FIELDS)
