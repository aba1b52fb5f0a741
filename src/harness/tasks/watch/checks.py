"""Turning the files of a watched job into evidence about one loader's first two epochs.

A job can't afford to hash every sample. So samples are known by their indices, or in a stream by
the hashes of the first few from each worker.
"""

from collections import Counter
from pathlib import Path

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.evidence.epoch_log import EpochLog, SampleHashes, Totals, all_whole, key_kind_of
from harness.evidence.samples import RankDataset, SampleEvidence
from harness.results.result import Audit
from harness.tasks.watch.files import (
    JobLoader,
    RankLoader,
    indices_path,
    read_integers,
    sampled_path,
)
from harness.verdicts.judge import judge


def audit_loader(ranks: JobLoader, folder: Path, saw_all_ranks: bool, is_main: bool) -> Audit:
    """Return the audit of one loader. It is complete only if the files of all ranks were seen."""
    evidence = sample_evidence(ranks, folder, saw_all_ranks, is_main)
    return Audit() if evidence is None else judge(evidence).audit


def sample_evidence(
    ranks: JobLoader, folder: Path, saw_all_ranks: bool, is_main: bool
) -> SampleEvidence | None:
    """Return what was seen of the epochs that all ranks have begun, or None if there is none."""
    begun = min(sum(epoch.steps > 0 for epoch in loader.audited) for _, loader in ranks)
    if not begun:
        return None
    first = ranks[0].loader
    traits = LoaderTraits(**first.traits)
    epochs = [[_epoch_log(rank, number, folder) for rank in ranks] for number in range(begun)]
    # Without indices, the rest of the epoch would have shown nothing more.
    is_complete = key_kind_of(epochs[0]) != "index" or (all_whole(epochs[0]) and saw_all_ranks)
    return SampleEvidence(
        epochs,
        traits,
        is_complete,
        # A script may turn gradients off only inside its validation loop.
        is_training=not first.is_evaluation and (is_main or traits.shuffles is not False),
        is_watched=True,
        saw_all_ranks=saw_all_ranks,
        datasets=[_rank_dataset(rank, folder) for rank in ranks],
    )


def _epoch_log(rank: RankLoader, number: int, folder: Path) -> EpochLog:
    process, loader = rank
    epoch = loader.audited[number]
    log = EpochLog(
        process.rank,
        ended=epoch.ended,
        batches_made=Counter({int(w): count for w, count in epoch.batches_by_worker.items()}),
        random_streams={int(w): streams for w, streams in epoch.random_streams.items()},
        totals=Totals(epoch.steps, epoch.samples),
        is_excerpt=True,
        hashes_by_index={int(i): SampleHashes(*pair) for i, pair in epoch.hashes_by_index.items()},
    )
    if loader.traits["is_stream"]:
        log.key_kind = "content"
        for worker, hashes in sorted(epoch.stream_starts.items()):
            log.add_step(np.array(hashes, np.int64), worker=int(worker))
    elif not process.has_lost_indices:
        log.key_kind = "index"
        values, at = read_integers(indices_path(folder, process.name, loader.number, number)), 0
        while log.steps < epoch.logged_steps and at + 2 <= len(values):
            worker_id, size = values[at : at + 2].tolist()
            log.add_step(values[at + 2 : at + 2 + size], worker=worker_id)
            at += 2 + size
        log.is_excerpt = log.steps < epoch.steps
    return log


def _rank_dataset(rank: RankLoader, folder: Path) -> RankDataset:
    process, loader = rank
    sampled = read_integers(sampled_path(folder, process.name, loader.number))
    return RankDataset(loader.traits["size"], sampled if len(sampled) else None, loader.is_subset)
