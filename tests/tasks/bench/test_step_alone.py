"""Timing the training step without the loader."""

import pytest

from harness.evidence.timing import LoaderSettings
from harness.tasks.bench.meter import step_slowdown
from harness.verdicts.speed import conclude
from tests.support.ranks import LOADERS, bench, custom

SLOW = LOADERS.with_name("slow_loaders.py")


@pytest.mark.parametrize(
    ("in_window_s", "alone_s", "slowdown"),
    [
        (0.16, [0.1] * 8, 1.6),
        (0.09, [0.1] * 8, 1),
        (0.11, [0.05, 0.15] * 4, 1),  # within the noise
        (None, [0.1], None),
        (0.1, [], None),
    ],
)
def test_only_a_clear_slowdown_counts(in_window_s, alone_s, slowdown):
    assert step_slowdown(in_window_s, alone_s) == pytest.approx(slowdown)


def trial_with(step, ranks=1):
    options = f"measure.step={SLOW}:{step}", "measure.epochs=1"
    return bench(*custom(f"{SLOW}:loader", *options, workers=0, size=12), ranks=ranks).trial


def test_a_step_may_change_its_batch_and_use_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("STEP_CALLS", str(tmp_path))
    trial = trial_with("collective_step", ranks=2)
    calls = [len((tmp_path / str(rank)).read_text()) for rank in range(2)]
    assert calls[0] == calls[1] > trial.steps
    assert None not in [rank.step_slowdown for rank in trial.ranks]  # no call raised


def test_a_step_that_cannot_be_called_again_keeps_its_time_in_the_window():
    trial = trial_with("step_for_one_epoch")
    assert (trial.ranks[0].step_slowdown, trial.utilization > 0) == (None, True)
    assert any(
        "could not be timed alone" in text for text in conclude([trial], LoaderSettings()).caveats
    )
