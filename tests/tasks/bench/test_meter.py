"""The meter against simulated loaders on a simulated clock, so that nothing here is timed."""

from dataclasses import dataclass

import pytest

from harness.config.settings import MeasureConfig
from harness.evidence.timing import LoaderSettings, RankTiming
from harness.results.result import Audit
from harness.tasks.bench import meter
from harness.verdicts.speed import conclude
from harness.verdicts.trial_figures import make_trial


class Clock:
    """Stands in for the `time` module."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(meter, "time", clock)
    return clock


@dataclass
class Simulated:
    """Makes a batch of 8 samples every `batch_s`, `burst` at a time, after `start_s`.

    `queued` batches are ready when the first is. It holds back `window` batches, as a shuffle
    buffer does, and lets them go at the end of the epoch.
    """

    clock: Clock
    batch_s: float
    steps: int = 10**6
    burst: int = 1
    queued: int = 0
    window: int = 0
    start_s: float = 0

    def __len__(self):
        return self.steps

    def __iter__(self):
        began = self.clock.now + self.start_s
        for step in range(self.steps):
            made = min(self.steps, -(-(step + 1 + self.window) // self.burst) * self.burst)
            self.clock.now = max(self.clock.now, began + max(0, made - self.queued) * self.batch_s)
            yield 8, {}


def measure(loader, depth, seconds=2, epochs=None, step_ms=0, sized=True):
    config = MeasureConfig(seconds, epochs, 1, None, step_ms, "warm")
    return meter.Meter(loader, config, lambda: depth, len(loader) if sized else None).run()


def trial_of(*measurements, depth=1, **known):
    ranks = [
        RankTiming(each.tally, rank, "", "cpu", 2, depth, 0, epochs=each.epochs, **known)
        for rank, each in enumerate(measurements)
    ]
    return make_trial(ranks, Audit())


def concluded(trials):
    return conclude(trials, LoaderSettings())


@pytest.mark.parametrize(
    ("shape", "depth"),
    [
        ({}, 2),
        ({"queued": 64, "start_s": 5}, 64),
        ({"burst": 16}, 32),
        ({"burst": 7, "queued": 14}, 14),
        ({"steps": 100, "window": 20}, 24),
        ({"steps": 9, "window": 6}, 8),
    ],
    ids=str,
)
@pytest.mark.parametrize("seconds", [0.5, 2, 3])
@pytest.mark.parametrize("sized", [True, False])
def test_the_rate_is_the_loaders_true_one(clock, shape, depth, seconds, sized):
    trial = trial_of(measure(Simulated(clock, 0.04, **shape), depth, seconds, sized=sized))
    assert trial.samples_per_s == pytest.approx(200, rel=0.005)
    assert trial.seconds >= seconds - 1e-9
    assert trial.utilization is None


def test_a_short_window_is_lengthened_or_flagged(clock):
    assert trial_of(measure(Simulated(clock, 0.04), 50, seconds=0.1)).steps >= 100
    slow = trial_of(measure(Simulated(clock, 2), 50, seconds=0.1), depth=50)
    assert "reads up to 50 ahead" in concluded([slow]).caveats[0]


@pytest.mark.parametrize(("step_ms", "utilization"), [(10, 0.25), (36, 0.9), (80, 1)])
def test_a_full_queue_does_not_flatter_utilization(clock, step_ms, utilization):
    trial = trial_of(measure(Simulated(clock, 0.04, queued=64), 64, step_ms=step_ms))
    assert trial.utilization == pytest.approx(utilization, rel=0.01)


def test_whole_epochs_include_their_start_but_utilization_does_not(clock):
    measurement = measure(Simulated(clock, 0.01, steps=10, start_s=3), 2, epochs=1, step_ms=100)
    trial = trial_of(measurement)
    assert (trial.epochs, trial.samples, measurement.epoch_steps) == (1, 80, 10)
    assert (trial.ranks[0].first_batch_s, trial.seconds) == pytest.approx((3.01, 4.01))
    assert trial.utilization == pytest.approx(1)


def test_turnover_is_reported_apart(clock):
    trial = trial_of(measure(Simulated(clock, 0.01, steps=10, start_s=1), 2, epochs=3))
    assert (trial.epochs, trial.turnover_s) == (3, pytest.approx(1.01))


def test_the_slowest_rank_sets_the_pace_and_is_named(clock):
    measurements = [measure(Simulated(clock, s, steps=10), 2, epochs=1) for s in (0.01, 0.1, 0.01)]
    trial = trial_of(*measurements)
    assert trial.samples_per_s == pytest.approx(240)
    assert concluded([trial]).straggler.rank == 1


def test_a_wide_spread_is_flagged(clock):
    trials = [trial_of(measure(Simulated(clock, s), 2)) for s in (0.1, 0.105, 0.13)]
    assert not concluded(trials[:2]).caveats
    assert "differ by" in concluded(trials).caveats[0]


def test_a_step_that_the_loader_slows_is_not_well_fed(clock):
    def train():
        clock.sleep(0.4)  # the loader is never waited for, but holds the step up
        return True

    config = MeasureConfig(2, None, 1, None, 0, "warm")
    measurement = meter.Meter(Simulated(clock, 0.01), config, lambda: 2, train=train).run()
    alone_s = meter.time_step_alone(lambda batch: clock.sleep(0.1), "a batch", bool)
    slowdown = meter.step_slowdown(measurement.mean_step_s, alone_s)
    assert slowdown == pytest.approx(4)
    assert trial_of(measurement, step_slowdown=slowdown).utilization == pytest.approx(0.25)
