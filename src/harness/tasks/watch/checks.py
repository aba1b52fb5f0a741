"""Auditing what a watched loader did in its first two epochs, with the checks of `task=audit`.

A job can't afford to hash every sample. So samples are known by their indices, or in a stream by
the hashes of the first few from each worker.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.results.result import Audit, Finding
from harness.tasks.audit.checks import (
    duplicated,
    idle_workers,
    poor_shuffle,
    same_order_every_epoch,
    same_random_across_workers,
    uneven_steps,
)
from harness.tasks.audit.column import Column
from harness.tasks.audit.epoch_log import EpochLog, all_ended
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.expected import ExpectedSamples
from harness.tasks.audit.judge import EPOCH_CHECKS, Check, check_second_epoch, judge
from harness.tasks.watch.files import (
    EpochFigures,
    JobLoader,
    RankLoader,
    indices_path,
    read_integers,
    sampled_path,
)

_STEP_CHECKS = (uneven_steps.check, idle_workers.check)
# An evaluation may well keep its order and its random numbers.
_ORDER_CHECKS = (same_order_every_epoch.check, poor_shuffle.check)
_SET_EPOCH = "Call set_epoch(epoch) on the sampler, or on the stream, before each epoch."
_OWN_DATASETS = " If each rank has a dataset of its own, this is no fault; task=audit can tell."


def audit_loader(ranks: JobLoader, folder: Path, saw_all_ranks: bool, is_main: bool) -> Audit:
    """Return the audit of one loader. It is complete only if the files of all ranks were seen."""
    first = ranks[0].loader
    traits = LoaderTraits(**first.traits)
    # A script may turn gradients off only inside its validation loop.
    is_training = not first.is_evaluation and (is_main or traits.shuffles is not False)
    if not _epochs(ranks, _steps_log):
        return Audit()
    steps = Evidence(_epochs(ranks, _steps_log), traits, ExpectedSamples(can_count_repeats=False))
    checks = [*_STEP_CHECKS, *[same_random_across_workers.check] * is_training]
    findings = judge(steps, checks).findings

    order_checks = _ORDER_CHECKS if is_training else ()
    if traits.is_stream:
        audit = _audit_stream(ranks, traits, order_checks)
    else:
        audit = _audit_indices(ranks, traits, folder, saw_all_ranks, order_checks)
    audit.delivered = sum(loader.audited[0].samples for _, loader in ranks)
    findings += [finding for finding in audit.findings if finding.kind != "uneven_steps"]
    for finding in findings:
        if finding.kind == "same_order_every_epoch":
            _replace_fix(finding, _SET_EPOCH)
        # Every rank may evaluate on everything, and nothing hangs where no gradients meet.
        if not is_training and finding.kind in ("duplicated", "uneven_steps"):
            finding.severity = "warning"
    audit.findings = sorted(findings, key=lambda finding: finding.severity != "failure")
    if any(finding.severity == "failure" for finding in findings):
        audit.verdict = "fail"
    elif audit.verdict == "fail":
        audit.verdict = "pass" if all_ended(steps.logs) else "partial"
    return audit


def _epochs(
    ranks: JobLoader, make_log: Callable[[RankLoader, int, EpochFigures], EpochLog]
) -> list[list[EpochLog]]:
    """Return each rank's log of each epoch that all of them have begun."""
    epochs = min(sum(epoch.steps > 0 for epoch in loader.audited) for _, loader in ranks)
    return [
        [make_log(rank, number, rank.loader.audited[number]) for rank in ranks]
        for number in range(epochs)
    ]


def _steps_log(rank: RankLoader, number: int, epoch: EpochFigures) -> EpochLog:
    """Return a log that has all of an epoch's steps and workers, but tells no samples apart."""
    zeros = np.zeros(epoch.steps, np.int64)
    return EpochLog(
        rank.process.rank,
        ended=epoch.ended,
        keys=Column(zeros),
        step_sizes=Column(zeros + 1),
        batches_made=Counter({int(w): count for w, count in epoch.batches_by_worker.items()}),
        random_streams={int(w): streams for w, streams in epoch.random_streams.items()},
    )


def _audit_stream(ranks: JobLoader, traits: LoaderTraits, order_checks: Sequence[Check]) -> Audit:
    def start_log(rank: RankLoader, number: int, epoch: EpochFigures) -> EpochLog:
        log = EpochLog(rank.process.rank, "content")
        for worker, hashes in sorted(epoch.stream_starts.items()):
            log.add_step(np.array(hashes, np.int64), worker=int(worker))
        return log

    expected = ExpectedSamples(can_count_repeats=False, doubt="A stream has no indices.")
    evidence = Evidence(_epochs(ranks, start_log), traits, expected)
    return judge(evidence, [duplicated.check, *order_checks[:1]])


def _audit_indices(
    ranks: JobLoader,
    traits: LoaderTraits,
    folder: Path,
    saw_all_ranks: bool,
    order_checks: Sequence[Check],
) -> Audit:
    def index_log(rank: RankLoader, number: int, epoch: EpochFigures) -> EpochLog:
        log = EpochLog(rank.process.rank, "index")
        path = indices_path(folder, rank.process.name, rank.loader.number, number)
        values, at = read_integers(path), 0
        while log.steps < epoch.logged_steps and at + 2 <= len(values):
            worker, size = values[at : at + 2].tolist()
            log.add_step(values[at + 2 : at + 2 + size], worker=worker)
            at += 2 + size
        log.ended = epoch.ended and log.steps == epoch.steps and saw_all_ranks
        return log

    if any(p.has_lost_indices or not each.audited[0].logged_steps for p, each in ranks):
        return Audit()
    epochs = _epochs(ranks, index_log)
    sampled = [read_integers(sampled_path(folder, p.name, each.number)) for p, each in ranks]
    expected = ExpectedSamples(traits.size)
    if all(map(len, sampled)):
        keys = np.unique(np.concatenate(sampled))
        expected = ExpectedSamples(len(keys), keys)

    is_shared = traits.is_sharded or len(ranks) == 1 or _share_one_dataset(ranks)
    if is_shared is False:
        doubt = "Each rank has a dataset of its own."
        expected = ExpectedSamples(can_count_repeats=False, doubt=doubt)
    is_complete = all_ended(epochs[0])
    evidence = Evidence(epochs, replace(traits, is_stream=False), expected, is_complete)
    audit = judge(evidence, [*EPOCH_CHECKS, check_second_epoch, *order_checks])
    if is_shared is None and audit.duplicated:
        audit.verdict = "unchecked"
        for finding in audit.findings:
            if finding.kind in ("duplicated", "missing"):
                finding.severity = "warning"
                _replace_fix(finding, f"{finding.fix}{_OWN_DATASETS}")
    return audit


def _share_one_dataset(ranks: JobLoader) -> bool | None:
    """Say whether an index means the same sample on every rank, or return None if nothing shows."""
    loaders = [loader for _, loader in ranks]
    if len({loader.traits["size"] for loader in loaders}) > 1:
        return False
    first, second = (loader.audited[0].hashes_by_index for loader in loaders[:2])
    common = first.keys() & second.keys()
    if not common:
        return False if loaders[0].is_subset and first else None
    contents, labels = (sum(first[i][n] == second[i][n] for i in common) for n in (0, 1))
    if 2 * contents > len(common):
        return True
    # Augmentation changes the content, but seldom the labels.
    later = loaders[0].audited[-1].hashes_by_index
    is_stable = len(loaders[0].audited) > 1 and any(later.get(i) == first[i] for i in common)
    return False if is_stable or 2 * labels < len(common) else None


def _replace_fix(finding: Finding, fix: str) -> None:
    finding.message = finding.message.removesuffix(finding.fix or "") + fix
    finding.fix = fix
