"""The search, on modelled loaders."""

import pytest

from harness.tasks.tune.search import Search, is_confirmed
from harness.tasks.tune.setting import Score, Setting

CORES = 8


def search(wait_ms, cpu_ms, start=CORES, step_rate=None, most=999, is_sound=lambda _: True, dali=1):
    tried = []

    def measure(setting):
        tried.append(setting)
        if setting.workers > most:
            return None
        ceiling = 1000 * CORES / cpu_ms
        rate = min(1000 * max(1, setting.workers) / (wait_ms + cpu_ms), ceiling)
        saturated, rate = rate > 0.85 * ceiling, rate * (1 if setting.is_torch else dali)
        if step_rate is None:
            return Score(rate, None, saturated, False)
        rate = min(rate, step_rate) if setting.workers else 1 / (1 / rate + 1 / step_rate)
        return Score(rate, rate / step_rate, saturated, False)

    first = Setting("torch_loader", start, 3)
    target, backends = step_rate and 0.95, ["torch_loader", "dali_cpu"]
    best = Search(measure, is_sound, first, {first: measure(first)}, CORES, target, backends).run()[
        0
    ]
    assert len(tried) == len(set(tried)) <= 12
    return best


def test_a_loader_that_waits_goes_past_the_cores():
    assert search(wait_ms=70, cpu_ms=10).workers == 64


def test_a_loader_that_computes_stops_at_the_cores():
    assert search(wait_ms=0, cpu_ms=10, start=0) == Setting("torch_loader", CORES, 3)


def test_a_faster_backend_wins():
    assert search(wait_ms=0, cpu_ms=10, dali=1.5).backend == "dali_cpu"


@pytest.mark.parametrize("start", [0, 1, 8, 40])
def test_a_step_gets_the_fewest_workers_that_feed_it(start):
    assert search(wait_ms=9, cpu_ms=1, start=start, step_rate=500).workers == 5


def test_it_goes_as_far_as_trials_survive_and_stay_sound():
    assert search(wait_ms=99, cpu_ms=1, most=27).workers == 24
    assert search(wait_ms=99, cpu_ms=1, start=1, is_sound=lambda own: own.workers < 2).workers == 1


@pytest.mark.parametrize(
    ("winner", "start", "confirmed"),
    [
        ([120, 125, 130], [100, 105, 110], True),
        ([120, 104, 130], [100, 105, 110], False),
        ([102, 103, 104], [100, 100, 101], False),
        ([115], [100], False),
        ([], [], False),
    ],
)
def test_only_a_clear_gain_is_confirmed(winner, start, confirmed):
    scores = ([Score(rate, None, False, False) for rate in own] for own in (winner, start))
    assert is_confirmed(*scores, None, False) == confirmed
