"""Turning the files of a watched job into evidence about one loader's first two epochs.

A job can't afford to hash every sample. So samples are known by their indices, or in a stream by
the hashes of the first few from each worker.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.evidence.epoch_log import (
    Column,
    EpochLog,
    Report,
    SampleHashes,
    Totals,
    all_whole,
    key_kind_of,
)
from harness.evidence.fields import FieldFigures, field_figures, thumbnails_of
from harness.evidence.samples import LEAST_RESTARTS, RankDataset, Restarts, SampleEvidence
from harness.loading.plan import Ids
from harness.results.result import Audit
from harness.tasks.sample_sheet import Thumbnails
from harness.tasks.watch.files import (
    JobLoader,
    LoaderFigures,
    RankLoader,
    fields_path,
    indices_path,
    read_integers,
    read_json_lines,
    reports_path,
    sampled_path,
)
from harness.tasks.watch.jobs import WatchedJob
from harness.tasks.watch.splits import paired_splits, partner_of
from harness.verdicts.judge import judge
from harness.verdicts.replicas import counted_ranks, covers_every_replica


class LoaderAudit(NamedTuple):
    audit: Audit
    counted_ranks: set[int]  # one of each model replica
    saw_all_readers: bool  # no rank that went unseen can have had a part of the data
    fields: Mapping[str, FieldFigures]
    thumbnails: Thumbnails


def audit_loaders(job: WatchedJob, folder: Path) -> dict[int, LoaderAudit]:
    """Return each loader's audit by its number. One that validates is judged with its partner."""
    seen = {
        number: replace(evidence, name=f"loader {number}")
        for number, ranks in job.loaders.items()
        if (evidence := sample_evidence(job, ranks, folder))
    }
    training = [number for number, evidence in seen.items() if evidence.is_training]
    pairs, audits = paired_splits(job, seen, folder), {}
    for number, ranks in job.loaders.items():
        evidence = seen.get(number)
        if evidence and training and not evidence.is_training:
            evidence = replace(evidence, training=seen[partner_of(number, training)])
        if evidence and number in pairs:
            evidence = replace(evidence, splits=[pairs[number]])
        audits[number] = _audit_loader(job, ranks, evidence)
    # The main loader's audit stands for the job's.
    judged = [audits[number].audit.not_checked for number in pairs]
    for kind in ("split_overlap", "random_validation"):
        not_checked = audits[job.main_number].audit.not_checked
        if kind not in not_checked and (not judged or any(kind in each for each in judged)):
            not_checked.append(kind)
    return audits


def _audit_loader(
    job: WatchedJob, ranks: JobLoader, evidence: SampleEvidence | None
) -> LoaderAudit:
    if evidence is None:
        return LoaderAudit(Audit(), {process.rank for process, _ in ranks}, False, {}, {})
    counted = counted_ranks(evidence.logs, job.world_size)
    fields, thumbnails = field_figures(evidence.epochs), thumbnails_of(evidence.epochs)
    return LoaderAudit(judge(evidence).audit, counted, evidence.saw_all_ranks, fields, thumbnails)


def sample_evidence(job: WatchedJob, ranks: JobLoader, folder: Path) -> SampleEvidence | None:
    """Return what was seen of the epochs that all ranks have begun, or None if there is none."""
    is_main = ranks is job.main
    # Ranks that are only sent their batches, as by accelerate's dispatcher, have read nothing.
    ranks = [rank for rank in ranks if any(each.steps for each in rank.loader.audited)] or ranks
    begun = min(sum(epoch.steps > 0 for epoch in loader.audited) for _, loader in ranks)
    first = ranks[0].loader
    restarts = _restarts(first)
    if restarts:  # the job may have ended before the last iterator's first batch
        begun = max(begun, min(1, *(len(loader.audited) for _, loader in ranks)))
    if not begun:
        return None
    traits = LoaderTraits(**first.traits)
    epochs = [[_epoch_log(rank, number, folder) for rank in ranks] for number in range(begun)]
    logs, datasets = epochs[0], _rank_datasets(ranks, folder)
    counted = counted_ranks(logs, job.world_size)
    has_enough = _has_enough_samples([log for log in logs if log.rank in counted], traits, datasets)
    has_lists = datasets[0].indices is not None  # each rank may have a list of its own
    saw_all_ranks = (
        len(job.processes) == job.world_size
        or covers_every_replica(logs, job.world_size)
        or (has_enough and not has_lists)  # as when one rank reads for all
    )
    if not has_enough and not traits.is_stream and _may_begin_midway(job, ranks):
        for log in logs:
            log.ended = False  # the samples that it lacks came before the checkpoint
    # Without indices, the rest of the epoch would have shown nothing more.
    is_complete = key_kind_of(logs) != "index" or (all_whole(logs) and saw_all_ranks)
    return SampleEvidence(
        epochs,
        traits,
        is_complete,
        # A script may turn gradients off only inside its validation loop.
        is_training=not first.is_evaluation and (is_main or traits.shuffles is not False),
        is_watched=True,
        saw_all_ranks=saw_all_ranks,
        world_size=job.world_size,
        datasets=datasets,
        restarts=restarts,
    )


def _restarts(loader: LoaderFigures) -> Restarts | None:
    """Return a loader's restarts, if they gave most of its batches and so were no mere looks."""
    if loader.restarts < LEAST_RESTARTS or 2 * loader.restarted_batches <= loader.batches:
        return None
    compared = loader.same_restarts, loader.changed_restarts
    return Restarts(loader.restarts, *compared, loader.first_indices)


def _has_enough_samples(
    logs: Sequence[EpochLog], traits: LoaderTraits, datasets: Sequence[RankDataset]
) -> bool:
    """Say whether these ranks got as many samples as a whole epoch has, less a dropped batch."""
    lists = {id(each.indices): len(each.indices) for each in datasets if each.indices is not None}
    due = sum(lists.values()) or traits.size
    delivered = sum(log.delivered.samples for log in logs)
    return bool(due and delivered + max(0, traits.droppable * len(logs) - 1) >= due)


def _may_begin_midway(job: WatchedJob, ranks: JobLoader) -> bool:
    """Say whether a loader's first epoch may be only the rest of one that was interrupted."""
    loaders = [loader for _, loader in ranks]
    if all(len(each.audited) > 1 for each in loaders):
        if all(each.audited[0].steps < each.audited[1].steps for each in loaders):
            return True
        if all(each.audited[1].ended for each in loaders):  # so every epoch is that short
            return False
    has_offsets = all(each.traits["has_start_offset"] for each in loaders)
    return has_offsets or (job.may_resume and not loaders[0].is_evaluation)


def _epoch_log(rank: RankLoader, number: int, folder: Path) -> EpochLog:
    process, loader = rank
    epoch, replica = loader.audited[number], loader.traits["replica"]
    log = EpochLog(
        process.rank,
        ended=epoch.ended,
        replica=replica and (replica[0], replica[1]),  # JSON has made it a list
        copied_bytes={int(w): copied for w, copied in epoch.copied_bytes.items()},
        batches_made=Counter({int(w): count for w, count in epoch.batches_by_worker.items()}),
        random_streams={int(w): streams for w, streams in epoch.random_streams.items()},
        totals=Totals(epoch.steps, epoch.samples),
        is_excerpt=True,
        hashes_by_index={int(i): SampleHashes(*pair) for i, pair in epoch.hashes_by_index.items()},
    )
    for kind, *report in read_json_lines(reports_path(folder, process.name, loader.number, number)):
        log.add_report(kind, Report(*report))
    if loader.traits["is_stream"]:
        log.key_kind = "content"
        fields = _read_fields(fields_path(folder, process.name, loader.number, number))
        for worker, hashes in sorted(epoch.stream_starts.items()):
            log.add_step(np.array(hashes, np.int64), worker=int(worker))
            samples = fields.get(int(worker), [])[: len(hashes)]
            for name in samples[0] if samples else ():
                column = [sample[name] for sample in samples if name in sample]
                log.field_hashes.setdefault(name, Column()).extend(column)
    elif not process.has_lost_indices:
        log.key_kind = "index"
        values = read_integers(indices_path(folder, process.name, loader.number, number))
        _add_steps(log, values, epoch.logged_steps)
        log.is_excerpt = log.steps < epoch.steps
    return log


def _read_fields(path: Path) -> dict[int, list[dict[str, int]]]:
    """Return the field hashes of each of a stream's hashed samples, by worker."""
    fields: dict[int, list[dict[str, int]]] = {}
    for worker, samples in read_json_lines(path):
        fields.setdefault(worker, []).extend(samples)
    return fields


def _add_steps(log: EpochLog, values: Ids, most_steps: int) -> None:
    """Log the whole steps in a file of indices, in which each is a worker, a size and indices."""
    if len(values) < 2:
        return
    # Nearly all steps are usually as large as the first, and those are found without a loop.
    stride = int(values[1]) + 2
    is_usual = values[1::stride] == values[1]
    starts = np.arange(len(is_usual) if is_usual.all() else is_usual.argmin()) * stride
    others, at, items = [], len(starts) * stride, values.data
    while at + 2 <= len(values):
        others.append(at)
        at += 2 + items[at + 1]
    starts = np.concatenate([starts, np.array(others, np.int64)])[:most_steps]
    starts = starts[starts + 2 + values[starts + 1] <= len(values)]
    sizes = values[starts + 1]
    is_key = np.ones(2 * len(starts) + sizes.sum(), bool)
    is_key[starts] = is_key[starts + 1] = False
    log.keys.extend(values[: len(is_key)][is_key])
    log.step_sizes.extend(sizes)
    log.step_workers.extend(values[starts])
    log.step_costs.extend(np.zeros_like(sizes))


def _rank_datasets(ranks: JobLoader, folder: Path) -> list[RankDataset]:
    datasets = []
    lists: dict[int, Ids] = {}  # by hash, so that a list that all ranks share is held once
    for process, loader in ranks:
        sampled = read_integers(sampled_path(folder, process.name, loader.number))
        sampled = lists.setdefault(hash(sampled.tobytes()), sampled)
        indices = sampled if len(sampled) else None
        datasets.append(RankDataset(loader.traits["size"], indices, loader.is_subset))
    return datasets
