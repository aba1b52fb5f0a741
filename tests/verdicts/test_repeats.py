"""Repeats that are meant, repeats that augmentation hides, and data that is split twice."""

from dataclasses import replace

import numpy as np
import pytest

from harness.evidence.epoch_log import Column, EpochLog
from harness.evidence.samples import SingleRankPass
from tests.verdicts.test_checks import epoch_of, evidence_of, judge, log_of


def severities(audit):
    return {finding.kind: finding.severity for finding in audit.findings}


def by_index(*by_rank):
    logs = epoch_of(*by_rank, batch_size=10)
    return [replace(log, key_kind="index", replica=(log.rank, len(logs))) for log in logs]


def assert_only_described(audit):
    assert set(severities(audit).values()) <= {"warning"}, audit.findings
    for finding in audit.findings:
        assert "seed" not in finding.message and "set_epoch" not in finding.message


@pytest.mark.parametrize(
    ("ranks", "declared"), [(1, ""), (2, ""), (2, "repeats"), (3, "repeats"), (6, "repeats")]
)
def test_repeated_augmentation_is_described(ranks, declared):
    order = np.random.default_rng(0).permutation(300).repeat(3)[:300]
    logs = by_index(*(order[rank::ranks] for rank in range(ranks)))
    audit = judge(evidence_of(logs, size=300, inexact_by=declared))
    assert_only_described(audit)
    assert ["3 times running" in finding.message for finding in audit.findings] == [True, True]


@pytest.mark.parametrize("declared", ["", "repeats"])
def test_repeated_augmentation_must_still_be_split_by_rank(declared):
    order = np.random.default_rng(0).permutation(300).repeat(3)[:300]
    logs = [replace(log, replica=None) for log in by_index(order, order)]
    assert judge(evidence_of(logs, size=300, inexact_by=declared)).verdict == "fail"


@pytest.mark.parametrize(("seeds", "verdict"), [([0], "pass"), ([0, 1], "pass"), ([0, 0], "fail")])
def test_an_unknown_sampler_may_draw_with_replacement(seeds, verdict):
    draws = [np.random.default_rng(seed).integers(400, size=200) for seed in seeds]
    assert judge(evidence_of(by_index(*draws), size=400)).verdict == verdict


@pytest.mark.parametrize(("ranks", "verdict"), [(1, "pass"), (2, "fail")])
def test_groups_may_be_filled_but_not_shared_by_ranks(ranks, verdict):
    logs = by_index(*[[*range(85), 0, 1, 2, 3, 4, *range(85, 92), 40, 41, 42]] * ranks)
    assert judge(evidence_of(logs, size=100, inexact_by="groups")).verdict == verdict


def stream_of(*by_worker):
    batches = np.stack([np.reshape(keys, (-1, 10)) for keys in by_worker], axis=1)
    return log_of(batches.ravel(), batch_size=10, workers=len(by_worker))


def stream_evidence(read):
    """Two epochs of two workers and a reference pass, each of which delivers a `read()`."""
    epochs = [[stream_of(read(), read())] for _ in range(2)]
    evidence = evidence_of(*epochs, is_stream=True, workers=2)
    return replace(evidence, single_rank=SingleRankPass(reference=stream_of(read())))


@pytest.mark.parametrize("seed", range(30))
def test_resampled_shards_pass_and_unsplit_shuffled_shards_fail(seed):
    generator, shards = np.random.default_rng(seed), np.arange(400).reshape(8, 50)
    assert_only_described(judge(stream_evidence(lambda: generator.choice(shards, 4).ravel())))
    unsplit = stream_evidence(lambda: generator.permutation(shards).ravel())
    assert severities(judge(unsplit))["duplicated"] == "failure"


@pytest.mark.parametrize(
    ("name", "values", "severity"),
    [
        ("text:caption", lambda generator: np.arange(100) * 7 + 5, "failure"),
        ("integers:id", lambda generator: np.arange(100), "failure"),
        ("integers:1", lambda generator: np.arange(100), "warning"),
        ("integers:label", lambda generator: np.arange(100) % 10, None),
        ("integers:seed", lambda generator: generator.integers(2**40, size=100), None),
    ],
)
def test_an_augmented_stream_is_known_by_its_stable_fields(name, values, severity):
    generator = np.random.default_rng(0)

    def augmented(workers):
        log = stream_of(*[values(generator) for _ in range(workers)])
        content = Column(generator.integers(2**62, size=len(log.keys)))
        return replace(log, key_kind="content", keys=content, field_hashes={name: log.keys})

    evidence = evidence_of([augmented(2)], [augmented(2)], is_stream=True, workers=2)
    audit = judge(replace(evidence, single_rank=SingleRankPass(reference=augmented(1))))
    assert severities(audit).get("duplicated") == severity


@pytest.mark.parametrize(("stride", "end", "is_said"), [(4, 400, True), (2, 396, False)])
def test_sharding_twice_is_told_from_a_remainder(stride, end, is_said):
    logs = by_index(range(0, end, stride), range(1, end, stride))
    (finding,) = judge(evidence_of(logs, size=400)).findings
    assert ("sharded twice" in finding.fix) == is_said


def test_a_script_that_sets_the_epoch_is_not_told_to():
    order = np.random.default_rng(0).permutation(40)
    (finding,) = judge(evidence_of(*[epoch_of(order)] * 2, size=40, sets_epoch=True)).findings
    assert finding.kind == "same_order_every_epoch" and "set_epoch" not in finding.fix


@pytest.mark.parametrize(("last_shard", "severity"), [(3, "failure"), (4, "warning")])
def test_watched_workers_that_only_begin_with_the_same_shards_do_not_fail(last_shard, severity):
    log = EpochLog(0, "content", ended=True, is_excerpt=True)
    for worker, shard in enumerate([3, last_shard]):
        log.add_step(np.array([*range(64), 73, 111, 50 * shard + 20]), worker=worker)
    audit = judge(evidence_of([log], is_stream=True, workers=2))
    assert severities(audit) == {"duplicated": severity}


@pytest.mark.parametrize(("size", "severity"), [(64, "failure"), (None, "warning"), (10, None)])
def test_one_batch_at_every_step_is_a_replay_unless_it_is_all_the_data(size, severity):
    audit = judge(evidence_of(by_index([*range(10)] * 30), size=size))
    assert severities(audit).get("replayed_batches") == severity
