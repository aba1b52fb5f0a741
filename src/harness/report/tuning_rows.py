"""The summary's rows on what the tuner found."""

import shlex

from harness.report.formatting import counted, script_text, times
from harness.results.details import TuneDetails
from harness.results.result import Result
from harness.results.settings import flatten


def tuning_gain(result: Result) -> list[str]:
    """Say what the chosen setting gains over the start, and whether it reaches the target."""
    tune = result.details.tune
    if tune is None:
        return []
    lines = _tuning_verdict(tune)
    if tune.target and (result.metrics.utilization or 0) < tune.target:
        lines.append(f"No setting was shown to feed the step {tune.target:.0%} of the time.")
    return lines


def _tuning_verdict(tune: TuneDetails) -> list[str]:
    no_gain = "No real gain." if tune.finished else "No real gain was shown in the time."
    if tune.speedup is None:
        return [no_gain]
    evidence = counted(tune.rounds, "fresh pair") + " of runs"
    if tune.speedup_low and tune.speedup_high:
        evidence = (
            f"95% interval {times(tune.speedup_low)[:-1]}–{times(tune.speedup_high)}, {evidence}"
        )
    rate = f"{times(tune.speedup)} the starting rate ({evidence})"
    reason = tune.reason

    if reason == "faster" and tune.gain:
        return [f"Faster: {rate}."]
    if reason == "faster":
        more = "tune.seconds or measure.max_repeats" if tune.finished else "tune.budget_s"
        return [
            f"Undecided: the setting below had {rate}.",
            f"It is the better bet, but the gain is not confirmed. To settle it, raise {more}.",
        ]
    judged = {"slower": " It is slower.", "same": " The two rates are the same."}
    verdict = judged.get(tune.verdict or "", "")
    if reason is None and tune.verdict == "undecided":
        return [f"Undecided, so keep your settings. The best rival had {rate}.", *_rival(tune)]
    if reason is None:
        return [f"{no_gain} The best rival had {rate}.{verdict}", *_rival(tune)]
    subject = "A cheaper setting" if reason == "cheaper" else "Unlike the start, this setting"
    if tune.verdict == "undecided":
        verdict = " It is as fast, or faster." if tune.gain else " Which is faster is undecided."
    return [f"{subject} feeds the step, at {rate}.{verdict}"]


def _rival(tune: TuneDetails) -> list[str]:
    """Name the setting that was tested against the start, and lost."""
    tested = (trial.setting for trial in tune.trials if trial.role == "confirmation")
    return [f"It was {each}" for each in tested if each not in ("as given", tune.overrides)]


def tuned_setting(result: Result) -> list[str]:
    """Give the chosen setting as overrides and as Python code, ready to paste."""
    tune = result.details.tune
    if tune is None:
        return []
    lines = [tune.overrides]
    if tune.dataloader:
        arguments = ", ".join(f"{key}={value}" for key, value in tune.dataloader.items())
        lines.append(f"DataLoader(..., {arguments})")
    threads = (result.details.best or {}).get("backend.threads", 1)
    if threads != 1:
        lines.append(f"and torch.set_num_threads({threads}) in its worker_init_fn")
    settings = flatten(result.config)
    keeps_given = tune.reason is None and all(
        trial.setting == "as given" and trial.outcome == "ok"
        for trial in tune.trials
        if trial.role == "start"
    )
    if settings.get("data.command") and not keeps_given:
        # The backend is the default one. A watch takes no `ranks`, since the command starts them.
        words = [word for word in tune.overrides.split() if word != "backend=torch_loader"]
        if (pick := settings.get("data.pick")) is not None:
            words.append(f"data.pick={pick}")
        command = shlex.join(["harness", "task=watch", *words])
        lines.append(f"To train with it, unedited: {command} -- {script_text(result)}")
    return lines


def tuning_trials(result: Result) -> list[str]:
    """Count the trials, and name one rejected setting for each reason."""
    tune = result.details.tune
    if tune is None:
        return []
    chosen = tune.overrides.split()
    changes_by_reason = {}
    for trial in tune.trials:
        if trial.outcome and trial.outcome != "ok":
            changes = [override for override in trial.setting.split() if override not in chosen]
            changes_by_reason[trial.outcome.splitlines()[0]] = " ".join(changes)
    rejected = [f"not {changes}: {reason}" for reason, changes in changes_by_reason.items()]
    return [f"{counted(len(tune.trials), 'result')}, in {tune.report}", *rejected]
