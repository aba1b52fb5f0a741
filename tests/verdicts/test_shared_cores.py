"""Telling other programs' use of the cores from a trial's, on fixed figures of one second."""

import sys

import pytest

from harness.evidence.timing import LoaderSettings, RankTiming, StepTally
from harness.results.result import Audit
from harness.system.processes import CpuCounters, CpuUse
from harness.verdicts.speed import conclude
from harness.verdicts.trial_figures import make_trial

BOTH_BUSY = {0: 1, 1: 1}


@pytest.mark.parametrize(
    ("cores", "uses", "lost_s"),
    [
        pytest.param(2, [CpuUse(0.4, 1.5, BOTH_BUSY)], 1.5, id="others keep the cores busy"),
        pytest.param(2, [CpuUse(2, 6, BOTH_BUSY)], 0, id="more workers than cores"),
        pytest.param(2, [CpuUse(1, 3, {0: 0.5, 1: 0.5})], 0, id="the same, in bursts"),
        pytest.param(2, [CpuUse(1, 0, BOTH_BUSY)], 0, id="others use only what is left"),
        pytest.param(1, [CpuUse(1, 2, BOTH_BUSY)] * 2, 0, id="two ranks on the same cores"),
        pytest.param(
            1, [CpuUse(0.5, 0.5, {0: 1}), CpuUse(0.5, 0.5, {1: 1})], 0.5, id="ranks bound to cores"
        ),
        pytest.param(2, [CpuUse(2, 4, dict.fromkeys(range(64), 0.5))], 0, id="held by a quota"),
        pytest.param(2, [CpuUse(1, 0, {})], None, id="the system doesn't say"),
    ],
)
def test_only_other_programs_are_blamed(cores, uses, lost_s):
    tally = StepTally(most_kept=8)
    tally.add(200, {}, is_turnover=False, wait_s=1)
    ranks = [
        RankTiming(
            tally, rank, "node", "cpu", cores, queue_depth=1, loader_cpu_s=use.cpu_s, cpu=use
        )
        for rank, use in enumerate(uses)
    ]
    trial = make_trial(ranks, Audit())
    assert [rank.lost_cpu_s for rank in trial.ranks] == [lost_s] * len(uses)
    warned = any(
        "The machine was shared" in text for text in conclude([trial], LoaderSettings()).caveats
    )
    assert warned == bool(lost_s)


def test_threads_may_come_and_go_between_readings():
    before = CpuCounters(1, {"stays": 1, "ends": 5}, {0: 10})
    after = CpuCounters(3, {"stays": 2, "starts": 0.5}, {0: 14})
    assert after.since(before) == CpuUse(2, 1.5, {0: 4})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these counters")
def test_the_counters_are_read():
    assert sum(CpuCounters.read().busy_s_by_core.values()) > 0
