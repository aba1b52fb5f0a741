"""The search, on modelled loaders."""

import pytest

from harness.tasks.tune.search import Score, Search, Setting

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
    assert len(tried) == len(set(tried)) <= 14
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


def best_of(figures, start, cores=2, target=None):
    """Search on fixed rates and utilizations, by backend and workers. Other knobs do nothing."""

    def measure(setting):
        rate, utilization = figures.get((setting.backend, setting.workers), (1, 0))
        return Score(rate, utilization, is_saturated=False, is_idle=False)

    first = Setting("torch_loader", start, 2)
    search = Search(measure, lambda _: True, first, measure(first), cores, target, ["dali_cpu"])
    return search.run()[0][:2]


@pytest.mark.parametrize(
    ("torch_rates", "dali_rates", "workers"),
    [
        ({1: 70, 2: 80, 4: 75}, {1: 100, 2: 78, 4: 60}, 1),
        ({1: 70, 2: 72, 4: 80}, {1: 100, 2: 68, 4: 70}, 1),
        ({1: 80, 2: 70}, {1: 50, 2: 75, 4: 100, 8: 90}, 4),
    ],
)
def test_a_backend_that_loses_at_first_is_tried_with_other_workers(
    torch_rates, dali_rates, workers
):
    figures = {("torch_loader", count): (rate, None) for count, rate in torch_rates.items()}
    figures |= {("dali_cpu", count): (rate, None) for count, rate in dali_rates.items()}
    assert best_of(figures, start=2) == ("dali_cpu", workers)


@pytest.mark.parametrize(
    ("by_workers", "start", "workers"),
    [
        ({0: (49, 0.99), 1: (75, 0.96), 2: (75, 0.96)}, 2, 1),
        ({0: (49, 0.99), 1: (75, 0.9)}, 1, 1),
        ({0: (49, 0.61), 1: (75, 0.94), 2: (50, 0.62)}, 0, 1),
        ({4: (100, 0.99), 2: (96, 0.99), 1: (92, 0.99), 0: (89, 0.99)}, 4, 2),
    ],
)
def test_a_slower_setting_never_wins_by_feeding_the_step(by_workers, start, workers):
    figures = {("torch_loader", count): each for count, each in by_workers.items()}
    assert best_of(figures, start, target=TARGET) == ("torch_loader", workers)


def test_workers_that_lose_through_their_threads_are_tried_again_with_one_thread():
    def measure(setting):
        if setting.workers and setting.threads != 1:
            return Score(50, None, True, False, ("too_many_threads",))
        return Score(100 * min(CORES, max(1, setting.workers)), None, True, False)

    first = Setting("torch_loader", 0, 2)
    best = Search(measure, lambda _: True, first, measure(first), CORES, None).run()[0]
    assert (best.workers, best.threads) == (CORES, 1)


@pytest.mark.parametrize(("rate", "in_order"), [(102, None), (110, False)])
def test_the_order_is_given_up_only_for_a_real_gain(rate, in_order):
    def measure(setting):
        if setting.in_order is False:
            return Score(rate, 0.96, True, False)
        return Score(100, 0.94, True, False, ("slow_samples",))

    first = Setting("torch_loader", CORES, 2)
    search = Search(measure, lambda _: True, first, measure(first), CORES, TARGET, may_reorder=True)
    assert search.run()[0].in_order is in_order
