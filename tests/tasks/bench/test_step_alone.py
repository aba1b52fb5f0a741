"""Timing the training step without the loader."""

import pytest

from harness.tasks.bench.caveats import caveats
from harness.tasks.bench.step_alone import step_slowdown
from tests.support.ranks import LOADERS, bench, custom

SLOW = LOADERS.with_name("slow_loaders.py")


@pytest.mark.parametrize(
    ("in_window_s", "alone_s", "slowdown"),
    [
        ([0.16, 0.16], [0.1] * 8, 1.6),
        ([0.09], [0.1] * 8, 1),
        ([0.11], [0.05, 0.15] * 4, 1),  # within the noise
        ([], [0.1], None),
        ([0.1], [], None),
    ],
)
def test_only_a_clear_slowdown_counts(in_window_s, alone_s, slowdown):
    assert step_slowdown(in_window_s, alone_s) == pytest.approx(slowdown)


def trial_with(step, ranks=1):
    options = f"measure.step={SLOW}:{step}", "measure.epochs=1"
    return bench(*custom(f"{SLOW}:loader", *options, workers=0, size=12), ranks=ranks).trial


def test_a_step_that_the_loader_slows_is_not_well_fed():
    trial = trial_with("slowed_step")
    assert trial.ranks[0].step_slowdown > 2
    assert trial.utilization < 0.5


def test_a_step_may_change_its_batch_and_use_collectives():
    trial = trial_with("collective_step", ranks=2)
    assert all(rank.step_slowdown >= 1 for rank in trial.ranks)


def test_a_step_that_cannot_be_called_again_keeps_its_time_in_the_window():
    trial = trial_with("step_for_one_epoch")
    assert (trial.ranks[0].step_slowdown, trial.utilization > 0) == (None, True)
    assert any("could not be timed alone" in text for text in caveats([trial]).warnings)
