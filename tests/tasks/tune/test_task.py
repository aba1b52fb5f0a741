"""The whole course of `task=tune`, on a modelled loader and a simulated clock."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.config.compose import compose
from harness.report.tuning_rows import tuned_setting, tuning_gain
from harness.results.details import Cause
from harness.results.result import Audit, Finding, Result
from harness.system.errors import HarnessError, UnsupportedError
from harness.system.notes import Notes
from harness.system.progress import Progress
from harness.tasks.audit.task import AuditReport
from harness.tasks.job import Job
from harness.tasks.tune import trials
from harness.tasks.tune.task import tune
from harness.trials.supervisor import RankResult
from harness.trials.supervisor_group import SupervisorGroup
from harness.verdicts.speed import conclude
from tests.support.command import run
from tests.verdicts.fixed_figures import fixed_trial

TRIAL_S = 10


class ModelledLoader:
    """A ready DataLoader on two cores, which answers the tuner's trials and audits.

    `rate` is given the workers, and how often that many have run. It may raise.
    """

    def __init__(self, rate, workers=0, is_stream=False, repeats_from=999, **details):
        self.rate = rate
        self.given_workers = workers
        self.repeats_from = repeats_from  # this many workers, or more, repeat samples
        self.details = {"loader": "DataLoader", "as_is": True, "device": "cpu", "prefetch": 2}
        self.details |= {"persistent": True, "pin_memory": False, "is_stream": is_stream}
        self.details |= {"batch_bytes": 1, "skipped_files": {}} | details
        self.timed_workers = []
        self.now = self.lost_cpu_s = 0
        self.has_state = False

    def workers(self, config):
        return config.backend.workers if config.data.rebuild else self.given_workers

    def run_trial(self, function, spec, **limits):
        self.now += TRIAL_S
        workers = self.workers(spec.loader)
        rate = self.rate(workers, self.timed_workers.count(workers))
        self.timed_workers.append(workers)
        trial = fixed_trial(rate, ms={"blocked": 1000 * max(1, workers) / rate}, cores_used=0.1)
        trial.ranks[0].lost_cpu_s = self.lost_cpu_s if workers else 0
        notes = Notes({"workers": workers} if self.details["loader"] == "DataLoader" else {})
        memory_bytes = (100 + 100 * workers) * 10**6
        return [RankResult((trial, notes | Notes(self.details)), memory_bytes, 0)]

    def audit(self, job, config, *options):
        audit = Audit(verdict="pass", delivered=48)
        if self.workers(config) >= self.repeats_from:
            finding = Finding(kind="duplicated", message="Twice.", count=48)
            audit = Audit(verdict="fail", delivered=96, findings=[finding])
        return AuditReport(audit, Notes({"has_state": self.has_state}), epochs_seen=1)


class HeldUpLoader(ModelledLoader):
    """Two workers, whose trials show some causes. The cure of each doubles the rate."""

    def __init__(self, *causes, **details):
        super().__init__(self._rate, workers=2, **{"in_order": True} | details)
        self.causes, self.uncured, self.backends = causes, [], []

    def run_trial(self, function, spec, **limits):
        backend = spec.loader.backend
        cures = {
            "too_many_threads": backend.threads == 1,
            "slow_samples": backend.in_order is False,
        }
        self.uncured = [cause for cause in self.causes if not cures[cause]]
        self.backends.append(backend)
        return super().run_trial(function, spec, **limits)

    def _rate(self, workers, runs):
        return 200 * min(2, max(1, workers)) / 2 ** len(self.uncured)

    def conclude(self, *arguments):
        causes = [Cause(cause=each, message="", gain=2, cure="") for each in self.uncured]
        return replace(conclude(*arguments), causes=causes)


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    def run(loader, *overrides):
        monkeypatch.setattr(Job, "run_trial", loader.run_trial)
        monkeypatch.setattr(Job, "script", lambda job: None)
        monkeypatch.setattr(trials, "audit_in_trial", loader.audit)
        monkeypatch.setattr(trials, "conclude", getattr(loader, "conclude", conclude))
        monkeypatch.setattr(trials, "time", SimpleNamespace(monotonic=lambda: loader.now))
        config = compose(["task=tune", "data=custom", f"data.target={__file__}:any", *overrides])
        result = Result(config=asdict(config))
        tune(config.task, Job(config, tmp_path, SupervisorGroup(1), Progress(), result))
        return result

    return run


def scaling_up_to(most_workers):
    def rate(workers, runs):
        if workers > most_workers:
            raise HarnessError("A worker died.")
        return 100 * max(1, workers)

    return rate


def outcomes(result):
    return [row.outcome for row in result.details.tune.trials]


def test_it_goes_on_after_a_crash_and_confirms_its_winner_in_turns(tuned):
    loader = ModelledLoader(scaling_up_to(2))
    result = tuned(loader)
    tune = result.details.tune
    assert result.details.best["backend.workers"] == 2
    assert (tune.gain, tune.finished, tune.rounds, tune.verdict) == (True, True, 3, "faster")
    assert (tune.speedup_low, tune.speedup, tune.speedup_high) == pytest.approx((2, 2, 2))
    assert "A worker died." in outcomes(result)
    assert loader.timed_workers[-6:] == [2, 0, 0, 2, 2, 0]
    assert (len(result.trials), result.metrics.samples_per_s.mean) == (3, 200)
    assert result.details.tune_trial is None


def test_a_lucky_trial_is_not_confirmed(tuned):
    result = tuned(ModelledLoader(lambda workers, runs: 150 if (workers, runs) == (2, 0) else 100))
    tune = result.details.tune
    assert (result.details.best["backend.workers"], tune.gain, tune.verdict) == (0, False, "same")


def test_a_script_gets_a_command_to_train_with_only_if_a_setting_changes(tuned):
    def advice(rate):
        result = tuned(ModelledLoader(rate))
        result.config["data"]["command"] = "python train.py"
        return tuned_setting(result)

    command = advice(scaling_up_to(2))[-1]
    assert "harness task=watch backend.workers=2 " in command
    assert command.endswith(" data.rebuild=true -- python train.py")
    assert advice(lambda workers, runs: 100) == []


def test_a_large_gain_that_stays_undecided_is_offered_as_such(tuned):
    def rate(workers, runs):
        return (400, 90)[runs % 2] if scaling_up_to(2)(workers, runs) > 100 else 100

    result = tuned(ModelledLoader(rate))
    tune = result.details.tune
    assert result.details.best["backend.workers"] == 2
    assert (tune.gain, tune.reason, tune.verdict, tune.rounds) == (False, "faster", "undecided", 8)


def test_a_winner_that_crashes_later_is_dropped(tuned):
    def rate(workers, runs):
        return scaling_up_to(0 if runs > 3 else 2)(workers, runs)

    result = tuned(ModelledLoader(rate))
    tune = result.details.tune
    assert (result.details.best["backend.workers"], tune.gain, tune.finished) == (0, False, True)


def test_a_far_faster_trial_is_named_even_if_no_time_was_left_to_confirm_it(tuned):
    result = tuned(ModelledLoader(scaling_up_to(2)))
    result.details.tune = result.details.tune.model_copy(update={"rounds": 0, "reason": None})
    words = " ".join(tuning_gain(result))
    assert "backend.workers=2" in words and "raise tune.budget_s" in words and "Keep" not in words


def test_a_start_that_crashes_is_replaced_by_one_worker(tuned):
    result = tuned(ModelledLoader(scaling_up_to(2), workers=8))
    assert result.details.tune.start["backend.workers"] == 1
    assert "Your settings failed, so tuning started from 1 worker." in result.warnings


def test_settings_that_failed_are_not_advised_even_if_nothing_beats_their_replacement(tuned):
    result = tuned(ModelledLoader(scaling_up_to(1), workers=8))
    assert result.details.tune.reason is None
    assert "Keep your settings." not in tuning_gain(result)
    assert "backend.workers=1 " in tuned_setting(result)[0]


def test_a_loader_that_always_crashes_ends_the_job(tuned, tmp_path):
    with pytest.raises(HarnessError, match="A worker died"):
        tuned(ModelledLoader(scaling_up_to(-1)))
    assert len(list(tmp_path.glob("trials/*/result.json"))) == 2


def test_a_loader_without_workers_is_refused(tuned):
    with pytest.raises(UnsupportedError, match="this generator runs none"):
        tuned(ModelledLoader(scaling_up_to(2), loader="generator"))


@pytest.mark.parametrize(("workers", "is_stream"), [(1, True), (4, True), (1, False)])
def test_workers_that_repeat_samples_gain_nothing(tuned, workers, is_stream):
    result = tuned(ModelledLoader(scaling_up_to(4), workers, is_stream, repeats_from=2))
    assert (result.details.best["backend.workers"], result.details.tune.gain) == (1, False)
    assert "duplicated: Twice." in outcomes(result)


def test_the_memory_limit_holds(tuned):
    result = tuned(ModelledLoader(scaling_up_to(64)), "tune.memory_mb=550")
    assert result.details.best["backend.workers"] == 4
    assert "It took 900 MB, over tune.memory_mb." in outcomes(result)


def test_a_short_budget_leaves_time_to_confirm(tuned):
    loader = ModelledLoader(scaling_up_to(256))
    result = tuned(loader, "tune.budget_s=100")
    assert loader.now <= 100
    assert (result.details.tune.gain, result.details.tune.finished) == (True, False)
    assert "Time ran out before tuning was over. Raise tune.budget_s." in result.warnings


def test_other_programs_are_warned_of_even_if_they_spared_the_chosen_setting(tuned):
    loader = ModelledLoader(lambda workers, runs: (150, 80)[runs > 0] if workers else 100)
    loader.lost_cpu_s = 1
    result = tuned(loader)
    assert result.details.best["backend.workers"] == 0
    assert any("Other programs took cores during" in warning for warning in result.warnings)
    assert tuning_gain(result)[1].startswith("It was backend=torch_loader backend.workers=")


def test_both_cures_are_found_and_the_advice_says_what_they_take(tuned):
    result = tuned(HeldUpLoader("too_many_threads", "slow_samples"))
    result.config["data"]["command"] = "python train.py"
    assert result.details.tune.speedup == pytest.approx(4)
    advice = "\n".join(tuned_setting(result))
    assert "pin_memory=False, in_order=False)" in advice
    assert "threadpoolctl.threadpool_limits(1)" in advice
    assert "backend.threads=1 backend.in_order=false data.rebuild=true -- python" in advice
    assert "A seeded run is not repeatable" in advice


def test_neither_cure_is_tried_without_its_cause(tuned):
    loader = HeldUpLoader()
    tuned(loader)
    assert not [each for each in loader.backends if each.threads == 1 or each.in_order is False]


def test_a_loader_with_a_state_keeps_its_order_and_its_other_gains(tuned):
    loader = HeldUpLoader("too_many_threads", "slow_samples")
    loader.has_state = True
    result = tuned(loader)
    assert result.details.best["backend.in_order"] is None
    assert result.details.best["backend.threads"] == 1
    assert any("has a state_dict" in outcome for outcome in outcomes(result))


@pytest.mark.parametrize(("details", "warns"), [({"in_order": None}, 1), ({"as_is": False}, 0)])
def test_only_a_users_dataloader_on_a_new_torch_is_reordered(tuned, details, warns):
    loader = HeldUpLoader("slow_samples", **details)
    result = tuned(loader)
    assert {backend.in_order for backend in loader.backends} == {None}
    assert sum("needs torch 2.6" in warning for warning in result.warnings) == warns


@pytest.mark.slow
def test_the_printed_command_trains_with_the_chosen_setting(tuned, tmp_path):
    result = tuned(ModelledLoader(scaling_up_to(2)))
    result.config["data"]["command"] = "python train.py"
    (line,) = (line for line in tuned_setting(result) if "unedited: harness " in line)
    overrides = line.partition("unedited: harness ")[2].partition(" -- ")[0].split()
    script = sys.executable, Path(__file__).parents[3] / "examples/train_script.py"
    watched = run(tmp_path / "watch", *overrides, "watch.steps=20", "--", *script).result
    assert watched["details"]["workers"] == result.details.best["backend.workers"] == 2
