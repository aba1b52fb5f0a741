"""The checks of the state that a dataset keeps: `wrong_sample`, `stale_epoch` and memory leaks."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from harness.adapters.reports import (
    CHANGED_ROWS,
    NOTABLE_GROWTH,
    SHARED_FILE,
    UNSEEN_CHANGES,
    WORKER_MEMORY,
    ChangedRow,
    SharedFile,
    UnseenChanges,
    WorkerMemory,
)
from harness.evidence.epoch_log import EpochLog, Epochs, reports_of
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import MAX_EXAMPLES, make_finding

_REOPEN = (
    "Open the file in each worker, on its first read or in worker_init_fn, or read it with "
    "os.pread or mmap."
)
_CAUSES = {
    "race": (
        "The workers disturb each other: the samples are right when they take turns. Give each "
        "worker its own connection, file handle and buffer, in worker_init_fn."
    ),
    "other_index": (
        "They gave the content of other indices. An index must mean the same sample in every "
        "worker, since the sampler already splits the data among them."
    ),
}
_FEWEST_VALUES = 3  # that stored data has; counters and empty caches start with one value
_FEWEST_READINGS = 6
_STEADY = 0.7  # the least ratio of the latest growth for each batch to the earlier growth
_PASSES = 1.5  # over all the data, after which a cache grows at under half its earlier rate
_HUGE_GROWTH = 2 * 10**9  # bytes in one worker, which are worth a warning even in a cache


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in list(dict.fromkeys(names))[:MAX_EXAMPLES])


def check_wrong_sample(evidence: Assessment) -> list[Finding]:
    """`wrong_sample`: an index does not give the sample that is stored for it."""
    findings = [*_check_changed_data(evidence), *_check_workers_agree(evidence)]
    return sorted(findings, key=lambda finding: finding.severity != "failure")


def _check_workers_agree(evidence: Assessment) -> list[Finding]:
    shared = [
        (log.rank, report.worker, SharedFile(*report.content))
        for log, report in reports_of(evidence.epochs, SHARED_FILE)
    ]
    files = _names(file.name for _, _, file in shared)
    sharing = f"The workers share one offset in {files}, which was opened before they were forked"
    if wrong := evidence.wrong_samples:
        where = f" in {_names(wrong.fields)}" if wrong.fields else ""
        finding = make_finding(
            "wrong_sample",
            f"{len(wrong.indices):,} of {wrong.compared:,} indices that were read again gave "
            f"other content{where} in the workers than in one process",
            _CAUSES.get(wrong.cause, f"{sharing}. {_REOPEN}"),
            fails=wrong.cause != "other_index",  # which a seed for each worker may explain
            count=len(wrong.indices),
            examples=[f"index {index}" for index in sorted(wrong.indices)],
        )
        return [finding]
    if not (unlocked := [(rank, worker) for rank, worker, file in shared if not file.has_lock]):
        return []
    finding = make_finding(
        "wrong_sample",
        f"{sharing}, so one worker's seek can make another read the wrong sample",
        _REOPEN,
        fails=False,
        ranks=[rank for rank, _ in unlocked],
        workers=[worker for _, worker in unlocked],
    )
    return [finding]


class DriftingRow(NamedTuple):
    name: str
    row: int
    rank: int


def drifting_rows(epochs: Epochs) -> list[DriftingRow]:
    """Return the stored rows that one read changed, and that a later read changed further.

    A cache changes only once, and so does the copy in a worker that lasts for one epoch.
    """
    results = defaultdict[DriftingRow, set[int]](set)  # the hashes that reads left behind
    originals = defaultdict[str, set[int]](set)
    drifting = set()
    for log, report in reports_of(epochs, CHANGED_ROWS):
        for name, index, before, after in map(ChangedRow._make, report.content):
            row = DriftingRow(name, index, log.rank)
            if row not in results:
                originals[name].add(before)
            elif before in results[row]:
                drifting.add(row)
            results[row].add(after)
    return sorted(row for row in drifting if len(originals[row.name]) >= _FEWEST_VALUES)


def _check_changed_data(evidence: Assessment) -> list[Finding]:
    if not (rows := drifting_rows(evidence.epochs)):
        return []
    indices = sorted({each.row for each in rows})
    finding = make_finding(
        "wrong_sample",
        f"Reading a sample changes the stored data in {_names(each.name for each in rows)}, so "
        "each epoch starts from what the last one left",
        "Copy the sample, with clone(), copy() or copy.deepcopy(), before changing it in place.",
        fails=not evidence.is_watched,
        count=len(indices),
        examples=[f"index {index}" for index in indices],
        ranks=[each.rank for each in rows],
    )
    return [finding]


def check_stale_epoch(evidence: Assessment) -> list[Finding]:
    """`stale_epoch`: the dataset was changed after its persistent workers had copied it."""
    seen = [
        (log.rank, UnseenChanges(*report.content))
        for log, report in reports_of(evidence.epochs, UNSEEN_CHANGES)
    ]
    if not seen:
        return []
    names = list(dict.fromkeys(name for _, changes in seen for name in changes.names))
    finding = make_finding(
        "stale_epoch",
        f"The main process changed {_names(names)} before epoch "
        f"{min(changes.epoch for _, changes in seen):,}, but the persistent workers still load "
        "with the copy that they started with",
        "Pass persistent_workers=False, or keep the value in shared memory, such as a "
        "multiprocessing.Value or a tensor after share_memory_(), and change it in place.",
        fails=False,  # the code names the value, but may not depend on it
        count=len(names),
        ranks=[rank for rank, _ in seen],
    )
    return [finding]


class _Leak(NamedTuple):
    grown_bytes: int
    bytes_per_sample: float
    rank: int
    growing_list: str | None
    is_certain: bool  # it went on when the worker read the same data again


def check_memory_leak(evidence: Assessment) -> list[Finding]:
    """`memory_growth`: a worker's memory grows with every sample, and does not level off."""
    latest: dict[int, WorkerMemory] = {}  # by rank: the report of the worker that lived longest
    for log, report in reports_of(evidence.epochs, WORKER_MEMORY):
        memory = WorkerMemory(*report.content)
        if log.rank not in latest or memory.batches[-1] >= latest[log.rank].batches[-1]:
            latest[log.rank] = memory
    found = (_leak(evidence, log, latest[log.rank]) for log in evidence.logs if log.rank in latest)
    if not (leaks := [leak for leak in found if leak]):
        return []
    worst = max(leaks, key=lambda leak: leak.grown_bytes)
    what = (
        f"A worker's memory grew by {worst.grown_bytes / 1e6:,.0f} MB, or "
        f"{worst.bytes_per_sample / 1e3:,.1f} kB for each sample, and "
    )
    what += "went on when it read the data again" if worst.is_certain else "had not levelled off"
    if worst.growing_list:
        fix = f"The list `{worst.growing_list}` keeps getting longer. Empty it, or limit its size."
    else:
        fix = "Close each reader or decoder after use, and give any cache a size limit."
    ranks = [leak.rank for leak in leaks]
    return [make_finding("memory_growth", what, fix, fails=False, count=len(leaks), ranks=ranks)]


def _leak(evidence: Assessment, first_log: EpochLog, memory: WorkerMemory) -> _Leak | None:
    """Compare the growth in each third of a worker's life. Warming up shows only in the first."""
    batches, traits = memory.batches, evidence.traits
    if len(batches) < _FEWEST_READINGS:
        return None
    marks = np.linspace(batches[0], batches[-1], 4)
    first, second, third = np.diff(np.interp(marks, batches, memory.used_bytes)).tolist()
    is_steady = third >= _STEADY * (first + second) / 2 and second >= third / 2
    if not is_steady or second + third < NOTABLE_GROWTH * 2 / 3:
        return None
    grown = memory.used_bytes[-1] - memory.used_bytes[0]
    if traits.is_stream or not traits.size:
        is_certain = first_log.ended and batches[-1] >= _PASSES * first_log.batches_made[0]
        may_level_off = memory.may_cache or not memory.growing_list  # as a shuffle buffer does
    else:
        is_certain = batches[-1] * memory.batch_size >= _PASSES * traits.size
        may_level_off = memory.may_cache
    if not is_certain and may_level_off and grown < _HUGE_GROWTH:
        return None
    per_sample = grown / ((batches[-1] - batches[0]) * memory.batch_size)
    return _Leak(grown, per_sample, first_log.rank, memory.growing_list, is_certain)
