"""The checks and the verdict, on logs that are written here. No loader runs."""

import pickle
import pkgutil
from dataclasses import replace

import numpy as np
import pytest

from harness.adapters.base import LoaderTraits
from harness.loading.record import BatchRecord
from harness.tasks.audit import checks, coverage
from harness.tasks.audit.column import Column, concatenate
from harness.tasks.audit.epoch_log import EpochLog
from harness.tasks.audit.evidence import (
    BackendDifferences,
    Divergence,
    Evidence,
    ResumeOutcome,
    Swaps,
)
from harness.tasks.audit.expected import ExpectedSamples, infer_expected
from harness.tasks.audit.gather.checkpoints import Checkpoint, Resumed
from harness.tasks.audit.gather.resume import UninterruptedRun
from harness.tasks.audit.judge import ALL_CHECKS, judge


def log_of(ids, rank=0, batch_size=2, workers=1, ended=True):
    """Return the log of a rank whose workers take turns to deliver these ids."""
    log = EpochLog(rank, "id", ended)
    for step, first in enumerate(range(0, len(ids), batch_size)):
        log.add_step(np.array(ids[first : first + batch_size]), worker=step % workers)
        log.batches_made[step % workers] += 1
    return log


def epoch_of(*ids_by_rank, **options):
    return [log_of(ids, rank, **options) for rank, ids in enumerate(ids_by_rank)]


def evidence_of(*epochs, **traits):
    traits = LoaderTraits(**traits)
    return Evidence(epochs, traits, infer_expected(epochs, traits))


def summary(audit):
    return [(finding.kind, finding.severity, finding.count) for finding in audit.findings]


def test_every_module_in_checks_is_run():
    modules = {f"{checks.__name__}.{info.name}" for info in pkgutil.iter_modules(checks.__path__)}
    assert modules
    assert modules <= {check.__module__ for check in ALL_CHECKS}


@pytest.mark.parametrize(
    ("delivered", "planned", "failed", "kinds", "counts"),
    [
        ([2, 0, 1, -1], [2, 0, 1, -1], (), [], (0, 0, 1, 0)),
        ([0, -1, 2], [0, 1, 2], (1,), [], (0, 0, 0, 1)),
        ([0, -1, 2], [0, 1, 2], (), ["off_plan", "missing"], (1, 0, 1, 0)),
        ([1, 0, 2], [0, 1, 2], (), ["off_plan"], (0, 0, 0, 0)),
        ([0, 1, 1], [0, 1, 1], (), ["missing", "duplicated"], (1, 1, 0, 0)),
    ],
    ids=["complete", "skipped", "dropped", "reordered", "the plan is wrong"],
)
def test_a_batch_is_compared_with_plan_and_catalog(delivered, planned, failed, kinds, counts):
    log, slots = EpochLog(0, ended=True), np.array(delivered)
    log.add(BatchRecord(None, int((slots >= 0).sum()), ids=slots), inspect_samples=False)
    log.compare_with_plan(slots, iter([np.array(planned)]), set(failed))
    audit = judge(evidence_of([log], size=3, is_builtin=True))
    assert [finding.kind for finding in audit.findings] == kinds
    assert (audit.missing, audit.duplicated, audit.padded, audit.skipped) == counts


def test_ranks_that_read_the_same_shard_are_named():
    audit = judge(evidence_of(epoch_of([0, 1, 2, 3], [0, 1, 2, 3]), size=8))
    assert summary(audit) == [("missing", "failure", 4), ("duplicated", "failure", 4)]
    assert audit.findings[0].examples == ["id 4", "id 5", "id 6", "id 7"]
    assert audit.findings[1].message.startswith(
        "4 deliveries repeated a sample, such as id 0, id 1, id 2, id 3 (ranks 0, 1). Split by rank"
    )


@pytest.mark.parametrize(
    ("second_rank", "severity"), [([4, 5, 6, 0], "warning"), ([0, 4, 5, 6], "failure")]
)
def test_only_a_repeat_in_a_last_batch_counts_as_padding(second_rank, severity):
    audit = judge(evidence_of(epoch_of([0, 1, 2, 3], second_rank), size=7))
    assert summary(audit) == [("duplicated", severity, 1)]


@pytest.mark.parametrize(("droppable", "severity"), [(2, "warning"), (0, "failure")])
def test_drop_last_explains_a_missing_remainder(droppable, severity):
    audit = judge(evidence_of(epoch_of([0, 1, 2, 3]), size=5, droppable=droppable))
    assert summary(audit) == [("missing", severity, 1)]


@pytest.mark.parametrize(
    ("ended", "expected"), [(True, [("uneven_steps", "failure", 1)]), (False, [])]
)
def test_steps_are_uneven_only_once_the_epoch_has_ended(ended, expected):
    audit = judge(evidence_of(epoch_of([0, 1, 2, 3], [4, 5], ended=ended), size=6))
    assert summary(audit) == expected


@pytest.mark.parametrize(
    ("ids", "kinds"),
    [(np.repeat(np.arange(40), 2), ["duplicated"]), (np.tile(np.arange(40), 2), [])],
    ids=["workers repeat each other", "the stream goes round again"],
)
def test_an_endless_stream_may_repeat_only_itself(ids, kinds):
    epoch = epoch_of(ids, batch_size=1, workers=2, ended=False)
    audit = judge(evidence_of(epoch, is_stream=True, workers=2))
    assert [finding.kind for finding in audit.findings] == kinds


@pytest.mark.parametrize(
    ("order", "kinds"),
    [(np.random.default_rng(0).permutation(40), ["same_order_every_epoch"]), (np.arange(40), [])],
    ids=["shuffled", "in order"],
)
def test_only_a_shuffled_order_must_change(order, kinds):
    audit = judge(evidence_of(epoch_of(order), epoch_of(order), size=40))
    assert [finding.kind for finding in audit.findings] == kinds


@pytest.mark.parametrize(("window", "kinds"), [(50, ["poor_shuffle"]), (1000, [])])
def test_a_shuffle_within_small_windows_is_poor(window, kinds):
    generator = np.random.default_rng(0)
    orders = [generator.permuted(np.arange(1000).reshape(-1, window), axis=1) for _ in range(2)]
    epochs = [epoch_of(order.ravel(), batch_size=10) for order in orders]
    audit = judge(evidence_of(*epochs, size=1000))
    assert [finding.kind for finding in audit.findings] == kinds


def test_each_fault_of_workers_names_them():
    log = log_of(range(8), workers=2)
    log.random_streams = {0: {"random": 5, "numpy.random": 1}, 1: {"random": 5, "numpy.random": 2}}
    log.copied_bytes = {0: 29 * 10**6, 1: 31 * 10**6}
    audit = judge(evidence_of([log], is_stream=True, workers=3))
    assert [(finding.kind, finding.workers) for finding in audit.findings] == [
        ("idle_workers", [2]),
        ("same_random_across_workers", [0, 1]),
        ("memory_growth", [1]),
    ]
    assert audit.findings[1].examples == ["random"]


def test_a_later_epoch_or_the_plan_adds_only_what_is_new_or_worse():
    dropped, halved = epoch_of([0, 1, 2, 3]), epoch_of([0, 1])
    traits = {"size": 5, "droppable": 2}
    assert summary(judge(evidence_of(dropped, dropped, **traits))) == [("missing", "warning", 1)]

    plan = evidence_of(halved, epoch_of([0, 0, 1, 2, 3, 4]), **traits)
    audit = judge(replace(evidence_of(dropped, halved, **traits), plan=plan))
    assert [finding.message.split(",")[0] for finding in audit.findings] == [
        "In epoch 1: 3 samples were not delivered",
        "In the plan: In epoch 1: 1 deliveries repeated a sample",
        "1 samples were not delivered",
    ]
    assert audit.missing == 1


def test_swaps_resumes_and_backends_are_reported_in_that_order():
    lost = Divergence("lost 2 samples and repeated 0", 2)
    evidence = replace(
        evidence_of(epoch_of(range(8)), size=8),
        swaps=Swaps([5, 3]),
        resumes=[ResumeOutcome(scenario, 0, 1.0, lost) for scenario in ("twice", "mid_epoch")],
        backends=BackendDifferences(("a", "b"), ["sample 7, by 33%"], steps=4),
    )
    audit = judge(evidence)
    assert [(finding.kind, finding.count) for finding in audit.findings] == [
        ("duplicated", 2),
        ("missing", 2),
        ("resume_mismatch", 2),
        ("backend_mismatch", 1),
    ]
    assert (audit.verdict, audit.missing, audit.duplicated) == ("fail", 2, 2)
    assert audit.findings[2].message.startswith("Resumed in mid-epoch or twice running, it lost 2")
    assert audit.findings[3].examples == ["sample 7, by 33%"]


@pytest.mark.parametrize(
    ("changes", "strict", "verdict"),
    [
        ({}, False, "pass"),
        ({}, True, "fail"),
        ({"is_complete": False}, False, "partial"),
        ({"expected": ExpectedSamples(5, doubt="why")}, False, "unchecked"),
        ({"swaps": Swaps(doubt="why"), "is_complete": False}, False, "partial"),
    ],
)
def test_the_verdict_on_an_epoch_with_one_warning(changes, strict, verdict):
    evidence = evidence_of(epoch_of([0, 1, 2, 3]), size=5, droppable=2)
    assert judge(replace(evidence, **changes), strict=strict).verdict == verdict


def test_all_checks_share_one_count_of_each_epoch(monkeypatch):
    counted, count_keys = [], coverage.count_keys

    def count_and_note(logs):
        counted.append(logs)
        return count_keys(logs)

    monkeypatch.setattr(coverage, "count_keys", count_and_note)
    judge(evidence_of(epoch_of([0, 0, 1]), epoch_of([1, 1, 2]), size=4))
    assert len(counted) == 2


@pytest.mark.parametrize(
    ("rest", "next_epoch", "what"),
    [
        ([4, 5, 6, 7], [7, 6, 5, 4, 3, 2, 1, 0], None),
        ([4, 5, 6, 7], [3, 1, 4, 0, 5, 2, 6, 7], None),
        ([4, 5, 6, 7], range(8), "forgot the epoch: 1 came in the order of 0"),
        ([4, 5, 6, 7], [], "lost epoch 1, which came out empty"),
        ([], [], "gave an empty epoch"),
        ([7, 6, 5, 4], [], "gave its samples in another order"),
        ([2, 3, 4, 5, 6], [], "lost 1 samples and repeated 2"),
        ([40, 50], [], "gave 2 samples where 4 were left"),
    ],
)
def test_a_resumed_loader_is_compared_with_the_uninterrupted_one(rest, next_epoch, what):
    logs = [log_of(range(8)), log_of(range(7, -1, -1))]
    run = UninterruptedRun(False, False, logs, [log.keys.load() for log in logs])
    resumed = Resumed(Column(rest), True, np.array(next_epoch), seconds=1.0)
    divergence = run.compare(Checkpoint(epoch=0, step=2, pickled=b""), resumed)
    assert (divergence and divergence.what) == what


def test_columns_that_share_the_temporary_file_keep_their_values():
    values = np.arange(50_000)
    first, second = Column(), Column()
    for part in np.array_split(values, 7):
        first.extend(part)
        second.extend(-part)
    assert np.array_equal(first.load(20_000), values[:20_000])
    sent = pickle.loads(pickle.dumps(second))
    assert np.array_equal(concatenate([first, sent]), np.concatenate([values, -values]))


@pytest.mark.parametrize("size", [300, 20_000, 500_000])
@pytest.mark.parametrize(("seeds", "kinds"), [((0, 0), ["duplicated"]), ((0, 1), [])])
def test_chance_repeats_neither_hide_nor_mimic_one_seed_on_two_ranks(size, seeds, kinds):
    draws = [np.random.default_rng(seed).integers(size, size=20_000) for seed in seeds]
    audit = judge(evidence_of(epoch_of(*draws, batch_size=100, ended=False), is_stream=True))
    assert [finding.kind for finding in audit.findings] == kinds


def test_a_rank_that_hangs_past_anothers_end_is_uneven():
    logs = [log_of([0, 1], 0), log_of([2, 3, 4, 5], 1, ended=False)]
    assert summary(judge(evidence_of(logs, size=8))) == [("uneven_steps", "failure", 1)]


@pytest.mark.parametrize(("is_sharded", "kinds"), [(True, []), (False, ["duplicated"])])
def test_a_sampler_may_go_round_for_ever(is_sharded, kinds):
    order = np.concatenate([np.random.default_rng(seed).permutation(100) for seed in range(5)])
    by_rank = [order[rank::2] if is_sharded else order for rank in range(2)]
    audit = judge(evidence_of(epoch_of(*by_rank, ended=False), size=100))
    assert [finding.kind for finding in audit.findings] == kinds
