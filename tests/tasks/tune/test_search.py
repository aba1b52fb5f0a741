"""The search and the confirmation's rule, on modelled loaders."""

import pytest

from harness.tasks.tune.confirmation import is_confirmed
from harness.tasks.tune.search import Search
from harness.tasks.tune.setting import Score, Setting

CORES = 8
TARGET = 0.95


def best_setting(
    wait_ms, cpu_ms, start=CORES, step_rate=None, most_workers=999, safe_workers=999, dali_speedup=1
):
    """Search on a loader whose samples each wait and compute for so long."""
    tried = []

    def measure(setting):
        tried.append(setting)
        if setting.workers > most_workers:
            return None
        ceiling = 1000 * CORES / cpu_ms
        rate = min(1000 * max(1, setting.workers) / (wait_ms + cpu_ms), ceiling)
        is_saturated = rate > 0.85 * ceiling
        if not setting.is_torch:
            rate *= dali_speedup
        if step_rate is None:
            return Score(rate, None, is_saturated, False)
        # Without workers, loading and the step take turns.
        rate = min(rate, step_rate) if setting.workers else 1 / (1 / rate + 1 / step_rate)
        return Score(rate, rate / step_rate, is_saturated, False)

    first = Setting("torch_loader", start, 3)
    search = Search(
        measure,
        is_safe=lambda setting: setting.workers <= safe_workers,
        best=first,
        best_score=measure(first),
        cores=CORES,
        target=TARGET if step_rate else None,
        backends=["torch_loader", "dali_cpu"],
    )
    leaders = search.run()
    assert leaders[-1] == first
    assert len(tried) == len(set(tried)) <= 12
    return leaders[0]


def test_a_loader_that_waits_goes_past_the_cores():
    assert best_setting(wait_ms=70, cpu_ms=10).workers == 64


def test_a_loader_that_computes_stops_at_the_cores():
    assert best_setting(wait_ms=0, cpu_ms=10, start=0) == Setting("torch_loader", CORES, 3)


@pytest.mark.parametrize(("speedup", "backend"), [(1.5, "dali_cpu"), (1.04, "torch_loader")])
def test_a_backend_wins_if_it_is_clearly_faster(speedup, backend):
    assert best_setting(wait_ms=0, cpu_ms=10, dali_speedup=speedup).backend == backend


@pytest.mark.parametrize("start", [0, 1, 8, 40])
def test_a_step_gets_the_fewest_workers_that_feed_it(start):
    assert best_setting(wait_ms=9, cpu_ms=1, start=start, step_rate=500).workers == 5


def test_it_goes_as_far_as_trials_survive():
    assert best_setting(wait_ms=99, cpu_ms=1, most_workers=27).workers == 24


@pytest.mark.parametrize("safe_workers", [1, 16])
def test_it_goes_as_far_as_is_safe(safe_workers):
    best = best_setting(wait_ms=99, cpu_ms=1, start=1, safe_workers=safe_workers)
    assert best.workers == safe_workers


def scores(rates, utilization=None):
    return [Score(rate, utilization, False, False) for rate in rates]


@pytest.mark.parametrize(
    ("winner", "start", "confirmed"),
    [
        ([120, 125, 130], [100, 105, 110], True),
        ([120, 104, 130], [100, 105, 110], False),
        ([102, 103, 104], [100, 100, 101], False),
        ([115], [100], False),
        ([130], [100], True),
        ([], [], False),
    ],
)
def test_only_a_clear_gain_is_confirmed(winner, start, confirmed):
    assert is_confirmed(scores(winner), scores(start), None, is_cheaper=False) == confirmed


@pytest.mark.parametrize(
    ("winner", "start", "is_cheaper", "confirmed"),
    [
        (0.96, 0.94, False, True),
        (0.96, 0.99, True, True),
        (0.99, 0.96, False, False),
        (0.94, 0.99, True, False),
    ],
)
def test_a_winner_must_feed_the_step_and_be_cheaper_if_the_start_does_too(
    winner, start, is_cheaper, confirmed
):
    rates = [100] * 3
    assert (
        is_confirmed(scores(rates, winner), scores(rates, start), TARGET, is_cheaper) == confirmed
    )
