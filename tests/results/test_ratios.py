import numpy as np
import pytest
from scipy import stats

from harness.results.ratios import Repeats, compare_rates

FAST, SLOW = [259, 200, 379], [51, 50, 46]


def ratio_of(first, second, **options):
    return compare_rates([first, second], reference=1, **options)[0]


@pytest.mark.parametrize("rounds", [None, [0, 1, 2]], ids=["unpaired", "paired"])
def test_two_settings_get_students_interval_on_the_logarithms(rounds):
    ratio = ratio_of(Repeats(FAST, rounds), Repeats(SLOW, rounds))
    test = stats.ttest_rel if rounds else stats.ttest_ind
    low, high = np.exp(test(np.log(FAST), np.log(SLOW)).confidence_interval())
    assert ratio.value == pytest.approx(np.mean(FAST) / np.mean(SLOW))
    assert ratio.high / ratio.low == pytest.approx(high / low)
    assert (ratio.verdict, ratio.inverse().verdict) == ("faster", "slower")
    assert ratio.paired == bool(rounds)


@pytest.mark.parametrize(
    ("rates", "reference", "verdict"),
    [
        ([38.9, 39.1], [38, 95.4], "undecided"),
        ([99, 100, 101], [100, 101, 102], "same"),
        ([97.9, 98, 98.1], [99.9, 100, 100.1], "same"),
        ([93, 94, 95], [99, 100, 101], "slower"),
        ([80, 100, 120], [81, 101, 121], "undecided"),
        ([100, 100], [100, 100], "same"),
        ([10], [100], "undecided"),
    ],
)
def test_the_verdict(rates, reference, verdict):
    assert ratio_of(Repeats(rates), Repeats(reference)).verdict == verdict


def test_pairing_sees_through_a_drift_that_hides_a_gap():
    machine, rounds = np.array([1, 0.8, 0.6]), [0, 1, 2]
    slow, fast = machine * [89, 90, 91], machine * 100
    assert ratio_of(Repeats(slow), Repeats(fast)).verdict == "undecided"
    assert ratio_of(Repeats(slow, rounds), Repeats(fast, rounds)).verdict == "slower"


def test_a_job_that_stopped_early_gains_nothing_from_a_machine_that_slowed_down_later():
    stopped = Repeats([80, 81, 79], [0, 1, 2])
    went_on = Repeats([100, 100, 100, 50, 50, 50], range(6))
    first, best = compare_rates([stopped, went_on])
    assert (best.value, first.verdict) == (1, "slower")
    assert first.value == pytest.approx(0.8, abs=0.05)


def test_settings_that_share_no_round_are_compared_unpaired():
    ratio = ratio_of(Repeats(FAST, [0, 1, 2]), Repeats(SLOW, [3, 4, 5]))
    assert ratio == ratio_of(Repeats(FAST), Repeats(SLOW))
