"""The confirmation's rule, its rounds and its wording, on fixed and seeded figures."""

import numpy as np
import pytest

from harness.report.tuning_rows import tuning_gain
from harness.results.details import TuneDetails, TuneTrial
from harness.results.migrations import migrate
from harness.results.ratios import Ratio
from harness.results.result import Result
from harness.tasks.tune.confirmation import Confirmation, Contender, decide
from harness.tasks.tune.search import Score, Setting
from tests.verdicts.fixed_figures import fixed_trial

TRIAL = fixed_trial()


@pytest.mark.parametrize(
    ("ratio", "winner_feeds", "start_feeds", "is_cheaper", "expected"),
    [
        (Ratio(1.2, 1.1, 1.3), False, False, False, ("faster", True)),
        (Ratio(1.8, 0.8, 4.0), False, False, False, ("faster", False)),
        (Ratio(1.8), False, False, False, ("faster", False)),
        (Ratio(1.03, 0.9, 1.2), False, False, False, (None, False)),
        (Ratio(1.02, 1.01, 1.03), False, False, False, (None, False)),
        (Ratio(0.99, 0.97, 1.01), True, True, True, ("cheaper", True)),
        (Ratio(0.99, 0.9, 1.1), True, True, True, ("cheaper", False)),
        (Ratio(0.99, 0.97, 1.01), False, True, True, (None, False)),
        (Ratio(1.02, 1.0, 1.04), True, True, False, (None, False)),
        (Ratio(1.02, 1.0, 1.04), True, False, False, ("feeds", True)),
        # Looking well fed, or being cheap, does not make up for a lower rate.
        (Ratio(0.65, 0.6, 0.7), True, False, True, (None, False)),
        (Ratio(0.65, 0.3, 1.4), True, True, True, (None, False)),
        (Ratio(0.96, 0.93, 0.99), True, True, True, (None, False)),
        (Ratio(1.5, 1.4, 1.6), False, True, False, ("faster", True)),
    ],
)
def test_the_rate_decides_first(ratio, winner_feeds, start_feeds, is_cheaper, expected):
    assert decide(ratio, winner_feeds, start_feeds, is_cheaper) == expected


class NoisyRunner:
    """Runs trials of 10 s with 10% noise, on a machine that slows by 2% with each."""

    last_trial_s = 10

    def __init__(self, gain, seed, budget_s):
        self.gain, self.left_s, self.speed = gain, budget_s, 100
        self.random = np.random.default_rng(seed)

    def time_left(self):
        return self.left_s

    def new_result(self, setting, role):
        return Result()

    def run(self, setting, result, within_s):
        self.left_s -= self.last_trial_s
        self.speed *= 0.98
        result.trials.append(TRIAL.model_copy())
        rate = self.speed * (self.gain if setting else 1) * self.random.lognormal(0, 0.1)
        return Score(rate, None, False, False)


def confirmed(gain, seed, budget_s=300):
    winner = Contender(Setting("torch_loader", 2, 2))
    confirmation = Confirmation(winner, Contender(None), target=None, is_cheaper=False)
    confirmation.run(NoisyRunner(gain, seed, budget_s), most_rounds=8)
    return confirmation


@pytest.mark.parametrize(
    ("gain", "budget_s", "least", "most"),
    [(1, 300, 0, 0.05), (1.3, 300, 0.88, 1), (2, 300, 0.99, 1), (2, 60, 0.9, 1)],
)
def test_how_often_a_gain_is_confirmed(gain, budget_s, least, most):
    share = np.mean([confirmed(gain, seed, budget_s).decision.is_confirmed for seed in range(200)])
    assert least <= share <= most


def test_rounds_are_added_only_while_undecided_and_while_there_is_time():
    clear, equal, hurried = confirmed(10, 0), confirmed(1, 0), confirmed(1, 0, budget_s=90)
    assert (clear.rounds, clear.lacked_time) == (3, False)
    assert (equal.rounds, equal.lacked_time) == (8, False)
    assert (hurried.rounds, hurried.lacked_time) == (4, True)
    assert [trial.round for trial in clear.start.result.trials] == [0, 1, 2]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"gain": True, "reason": "faster", "speedup_low": 1.5, "speedup_high": 2.2},
            "Faster: 1.80× the starting rate (95% interval 1.50–2.2×, 3 fresh pairs of runs).",
        ),
        ({"reason": "faster", "verdict": "undecided"}, "the gain is not confirmed"),
        ({"reason": "faster", "verdict": "undecided", "finished": False}, "raise tune.budget_s"),
        ({"speedup": 0.7, "verdict": "slower"}, "It is slower."),
        ({"speedup": 1.01, "verdict": "undecided"}, "Keep your settings."),
        ({"speedup": 1, "reason": "cheaper", "verdict": "undecided"}, "is undecided"),
        # Results of earlier releases have no reason or verdict.
        ({"gain": True}, "Faster: 1.80×"),
        ({"gain": True, "speedup": 1}, "A cheaper setting feeds the step"),
    ],
)
def test_the_summary_says_how_sure_the_gain_is(fields, words):
    usual = {"gain": False, "finished": True, "speedup": 1.8, "rounds": 3, "start": {}}
    usual |= {"target": None, "overrides": "", "dataloader": None, "trials": [], "report": ""}
    result = Result()
    result.details.tune = TuneDetails(**usual | fields)
    migrate(result)
    assert words in " ".join(tuning_gain(result))


@pytest.mark.parametrize(
    ("rivals", "finished", "words"),
    [
        ([("search", 0.9, "ok")], True, "No setting was shown to feed the step 95%"),
        ([("search", 0.979, "ok")], False, "97.9% (x=1), but time ran out"),
        ([("search", 0.979, "duplicated: Twice.")], True, "rejected: duplicated"),
        ([("search", 0.979, "ok"), ("confirmation", 0.9, "ok")], True, "runs reached 90.0%"),
        ([("search", 0.979, "ok"), ("confirmation", None, "It died.")], True, "failed: It died."),
        ([("confirmation", 0.979, "ok")], True, "not shown to be better"),
    ],
)
def test_a_missed_target_agrees_with_the_trials(rivals, finished, words):
    unused = {"samples_per_s": None, "peak_pss_mb": None, "setting": "x=1"}
    trials = [TuneTrial(role=r, utilization=u, outcome=o, **unused) for r, u, o in rivals]
    usual = {"gain": False, "speedup": None, "rounds": 0, "start": {}, "overrides": ""}
    result = Result()
    result.metrics.utilization = 0.5
    result.details.tune = TuneDetails(
        finished=finished, target=0.95, trials=trials, dataloader=None, report="", **usual
    )
    text = " ".join(tuning_gain(result))
    assert words in text
    assert ("No setting" in text) == ("No setting" in words)
