"""The checks and the verdict, on logs that are written here. No loader runs."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from harness.adapters.base import LoaderTraits
from harness.config.settings import AuditConfig
from harness.evidence.epoch_log import Column, EpochLog, Totals, concatenate
from harness.evidence.samples import (
    BackendDifferences,
    Divergence,
    RankDataset,
    Resumed,
    ResumeOutcome,
    SampleEvidence,
    SingleRankPass,
    SkippedCheck,
    Swaps,
)
from harness.verdicts import assessment
from harness.verdicts import judge as judging
from harness.verdicts.expected import share_one_dataset
from harness.verdicts.gate import apply_gate
from harness.verdicts.resuming import UninterruptedRun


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
    return SampleEvidence(epochs, LoaderTraits(**{"is_sharded": "size" in traits} | traits))


def judge(evidence, strict=False):
    audit = judging.judge(evidence).audit
    apply_gate(audit, AuditConfig(1, strict, None, None, []))
    return audit


def summary(audit):
    return [(finding.kind, finding.severity, finding.count) for finding in audit.findings]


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
    slots = np.array(delivered)
    log = EpochLog(0, "id", ended=True, padded=int((slots < 0).sum()))
    log.add_step(slots[slots >= 0])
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
        ({"swaps": Swaps(doubt="why")}, False, "unchecked"),
        ({"skipped_checks": [SkippedCheck("it", "why")]}, False, "pass"),
        ({"skipped_checks": [SkippedCheck("it", "why", is_needed=True)]}, False, "unchecked"),
        ({"swaps": Swaps(doubt="why"), "is_complete": False}, False, "partial"),
    ],
)
def test_the_verdict_on_an_epoch_with_one_warning(changes, strict, verdict):
    evidence = evidence_of(epoch_of([0, 1, 2, 3]), size=5, droppable=2)
    assert judge(replace(evidence, **changes), strict=strict).verdict == verdict


def test_all_checks_share_one_count_of_each_epoch(monkeypatch):
    counted, count_keys = [], assessment.count_keys

    def count_and_note(logs):
        counted.append(logs)
        return count_keys(logs)

    monkeypatch.setattr(assessment, "count_keys", count_and_note)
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
    divergence = run.compare(0, 2, resumed)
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


def test_an_evaluation_may_repeat_samples_and_keep_its_order():
    order = np.random.default_rng(0).permutation(40)
    epoch = epoch_of(order, order[:20])
    training = evidence_of(epoch, epoch, size=40)
    assert summary(judge(training)) == [
        ("uneven_steps", "failure", 10),
        ("duplicated", "failure", 20),
        ("same_order_every_epoch", "warning", 60),
    ]
    evaluation = judge(replace(training, is_training=False))
    assert summary(evaluation) == [("uneven_steps", "warning", 10), ("duplicated", "warning", 20)]


def test_steps_are_compared_even_where_the_indices_were_lost():
    logs = [
        EpochLog(rank, ended=True, totals=Totals(steps, 2 * steps), is_excerpt=True)
        for rank, steps in enumerate((3, 5))
    ]
    audit = judge(evidence_of(logs, size=16))
    assert summary(audit) == [("uneven_steps", "failure", 2)]
    assert (audit.delivered, audit.missing) == (16, None)


def unsharded(content_of, seeded_hashes=({}, {})):
    """Return the evidence of a script whose two ranks each read the indices 0 to 39."""
    epochs = [epoch_of(range(40), range(40)) for _ in range(2)]
    for epoch, logs in enumerate(epochs):
        for log in logs:
            log.key_kind = "index"
            log.content_hashes = Column([content_of(epoch, log.rank, i) for i in range(40)])
            log.label_hashes = Column(np.arange(40) % 4)
    return replace(
        evidence_of(*epochs, size=40, is_sharded=False, shows_workers=True),
        datasets=[RankDataset(40, seeded_hashes=hashes) for hashes in seeded_hashes],
        single_rank=SingleRankPass(obstacle="It starts only once."),
    )


def augmented(epoch, rank, index):
    return 1000 * epoch + 100 * rank + index


@pytest.mark.parametrize(
    ("evidence", "is_shared"),
    [
        (unsharded(lambda epoch, rank, index: index), True),
        (unsharded(lambda epoch, rank, index: 100 * rank + index), False),
        (unsharded(augmented, ({0: 7}, {0: 7})), True),
        (unsharded(augmented, ({0: 7}, {0: 8})), False),
        (unsharded(augmented), None),
    ],
    ids=["equal", "different", "equal when seeded", "different when seeded", "nothing shows"],
)
def test_indices_repeat_only_if_the_ranks_are_shown_to_share_a_dataset(evidence, is_shared):
    assert share_one_dataset(evidence) is is_shared
    audit, _, unchecked, caveats = judging.judge(evidence)
    if is_shared:
        assert (summary(audit), unchecked) == ([("duplicated", "failure", 40)], [])
    else:
        assert (audit.verdict, audit.findings) == ("unchecked", [])
        assert "missing" in unchecked and "It starts only once." in caveats
