"""Telling an augmented stream's samples apart by the fields that augmentation leaves alone.

Such a field, as a caption or WebDataset's `__key__`, must differ from sample to sample, which a
label does not. It must also come again in another pass over the data, which random numbers don't.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness.evidence.epoch_log import DETAILED_SAMPLES, Column, EpochLog, key_kind_of
from harness.evidence.samples import SampleEvidence
from harness.loading.plan import Ids

_LEAST_SAMPLES = 16
_DISTINCT, _RECURRING = 0.9, 0.7  # shares of a field's values
_NAMES_AN_ID = re.compile(r"(^|[:._])(u?id|idx|index|key|path|file|filename|url)s?($|_)", re.I)
_WEBDATASET_KEY, _WEBDATASET_SHARD = "text:__key__", "text:__url__"


class Identity(NamedTuple):
    """The fields that stand in for a sample's content."""

    fields: tuple[str, ...]  # as the user knows them
    is_stable: bool  # they were seen to last from pass to pass, or are WebDataset's key
    may_be_counter: bool  # each worker may just be numbering its own samples


def keyed_by_stable_fields(evidence: SampleEvidence) -> tuple[SampleEvidence, Identity | None]:
    """Return the evidence with keys made of such fields, if whole samples don't serve as keys."""
    reference = evidence.single_rank.reference
    logs = [log for log in evidence.logs if len(log.keys)]
    later = [log for each in (*evidence.epochs[1:], [reference]) for log in each if log]
    later = [log for log in later if len(log.keys)]
    if not logs or key_kind_of([*logs, *later]) != "content":
        return evidence, None
    names = [
        name
        for name in logs[0].field_hashes
        if all(len(log.field_hashes.get(name, ())) == len(log.keys) for log in [*logs, *later])
    ]
    content = _values(logs)
    is_content_shared = not later and len(np.unique(content)) < _DISTINCT * len(content)
    if not names or is_content_shared or _recurring_share(content, _values(later)) > _RECURRING:
        return evidence, None

    varied = [name for name in names if _tells_samples_apart(logs, name)]
    stable = [
        name
        for name in varied
        if _recurring_share(_values(logs, name), _values(later, name)) > _RECURRING
    ]
    if _WEBDATASET_KEY in names:  # it is unique only within a shard
        stable = [name for name in names if name in (_WEBDATASET_KEY, _WEBDATASET_SHARD)]
    # Without proof, prefer the fields that are least likely to be random.
    chosen = (
        stable
        or [name for name in varied if _NAMES_AN_ID.search(name) and not _counts(logs[0], name)]
        or [name for name in varied if name.startswith("text:")]
        or [name for name in varied if name.startswith("integers:")]
    )
    if not chosen:
        return evidence, None
    is_counter = all(_counts(log, name) for name in chosen for log in logs)
    if is_counter and reference and len(reference.keys) > 1.5 * len(np.unique(_keys(logs, chosen))):
        return evidence, None  # one worker alone counts further, so the workers' samples differ

    def rekeyed(log: EpochLog) -> EpochLog:
        return replace(log, keys=Column(_keys([log], chosen))) if len(log.keys) else log

    evidence = replace(
        evidence,
        epochs=[list(map(rekeyed, each)) for each in evidence.epochs],
        single_rank=evidence.single_rank._replace(reference=reference and rekeyed(reference)),
    )
    may_be_counter = is_counter and not any(map(_NAMES_AN_ID.search, chosen))
    fields = tuple(name.partition(":")[2] for name in chosen)
    return evidence, Identity(fields, bool(stable) and not may_be_counter, may_be_counter)


def _values(logs: Sequence[EpochLog], name: str | None = None) -> Ids:
    """Return the hashes of a field, or else of whole samples, for the logs' first samples."""
    limit = max(1000, 10 * DETAILED_SAMPLES // max(1, len(logs)))
    parts = [(log.field_hashes[name] if name else log.keys).load(limit) for log in logs]
    return np.concatenate([*parts, np.empty(0, np.int64)])


def _recurring_share(first: Ids, later: Ids) -> float:
    return float(np.isin(np.unique(first), later).mean())


def _by_worker(log: EpochLog, name: str) -> list[Ids]:
    values = log.field_hashes[name].load(DETAILED_SAMPLES)
    workers = log.sample_workers(len(values))
    return [values[workers == worker] for worker in np.unique(workers)]


def _tells_samples_apart(logs: Sequence[EpochLog], name: str) -> bool:
    """Return whether nearly all values differ within some worker. Workers may repeat each other."""
    return any(
        len(values) >= _LEAST_SAMPLES and len(np.unique(values)) > _DISTINCT * len(values)
        for log in logs[:2]
        for values in _by_worker(log, name)
    )


def _counts(log: EpochLog, name: str) -> bool:
    """Return whether a field begins 0, 1, 2 or 1, 2, 3 in every worker."""
    return all(
        values[0] in (0, 1) and (np.diff(values[:_LEAST_SAMPLES]) == 1).all()
        for values in _by_worker(log, name)
    )


def _keys(logs: Sequence[EpochLog], names: Sequence[str]) -> Ids:
    """Join the hashes of some fields into one key for each sample."""
    keys = np.zeros(sum(len(log.keys) for log in logs), np.int64)
    for name in names:
        keys *= 1_000_000_007  # it is meant to overflow
        keys += np.concatenate([log.field_hashes[name].load() for log in logs])
    return keys & np.iinfo(np.int64).max  # never negative, so never padding
