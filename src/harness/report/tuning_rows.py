"""The summary's rows on what the tuner found, and on what a job's rebuilt loader left waiting."""

from harness.loading.backends.config import OUT_OF_ORDER_WARNING
from harness.report.formatting import command_line, counted, figure, times, watch_command
from harness.results.details import TuneDetails, TuneTrial
from harness.results.result import Result
from harness.results.settings import flatten, keys_of
from harness.system.resources import thread_limit_code

_NOTABLE_GAIN = 1.25  # of one trial over another; less may well be noise
_NOTABLE_WAIT = 0.1  # of a loop's time


def picked_loader(result: Result) -> list[str]:
    """Say which of a script's loaders was measured."""
    return [result.details.picked] if result.details.picked else []


def tuning_gain(result: Result) -> list[str]:
    """Say what the chosen setting gains over the start, and whether it reaches the target."""
    tune = result.details.tune
    if tune is None:
        return []
    lines = _tuning_verdict(tune)
    if _keeps_given(tune) and (faster := _unconfirmed(tune)):
        lines = faster
    elif _keeps_given(tune):
        lines.append("Keep your settings.")
    elif tune.reason is None:
        lines.append("Your own settings failed or repeat samples, so use the one below.")
    return lines + _missed_target(tune, result.metrics.utilization)


def _unconfirmed(tune: TuneDetails) -> list[str]:
    """Name a setting that was far faster in the search, if no time was left to confirm it."""
    ran = [trial for trial in tune.trials if trial.outcome == "ok" and trial.samples_per_s]
    if tune.rounds or not ran or ran[0].role != "start":
        return []
    best = max(ran, key=lambda trial: trial.samples_per_s or 0)
    if (ratio := (best.samples_per_s or 0) / (ran[0].samples_per_s or 1)) < _NOTABLE_GAIN:
        return []
    return [
        f"Undecided: one trial had {times(ratio)} the starting rate, with {best.setting}",
        "Time ran out before that could be confirmed. To settle it, raise tune.budget_s.",
    ]


def _keeps_given(tune: TuneDetails) -> bool:
    """Say whether the user's own setting works, and nothing was chosen over it."""
    starts = (trial for trial in tune.trials if trial.role == "start")
    return tune.reason is None and all(
        trial.setting == "as given" and trial.outcome == "ok" for trial in starts
    )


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
        return [f"Undecided. The best rival had {rate}.", *_rival(tune)]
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


def _missed_target(tune: TuneDetails, utilization: float | None) -> list[str]:
    """Say that the chosen setting falls short, and why a trial that did not was passed over."""
    target = tune.target
    if not target or utilization is None or utilization >= target:
        return []
    goal = f"{100 * target:g}%"
    reached = [trial for trial in tune.trials if (trial.utilization or 0) >= target]
    if not reached:
        return [f"No setting was shown to feed the step {goal} of the time."]
    best = max(reached, key=lambda trial: (trial.outcome == "ok", trial.utilization or 0))
    subject = "Your settings feed" if _keeps_given(tune) else "The setting below feeds"
    shown = min(utilization, target - 0.001)  # or rounding could make it look like the target
    return [
        f"{subject} the step {shown:.1%} of the time, short of {goal}.",
        f"One trial reached {best.utilization:.1%} ({best.setting}), but {_why_not(tune, best)}",
    ]


def _why_not(tune: TuneDetails, trial: TuneTrial) -> str:
    """Complete a sentence on why a trial that fed the step does not settle the matter."""
    if trial.outcome != "ok":
        return f"it was rejected: {trial.outcome.splitlines()[0]}"
    for fresh in tune.trials:
        if fresh.role == "confirmation" and fresh.setting == trial.setting:
            if fresh.outcome != "ok" and tune.finished:
                return f"its fresh runs failed: {fresh.outcome.splitlines()[0]}"
            if fresh.utilization is not None and fresh.utilization < (tune.target or 0):
                return f"its fresh runs reached {fresh.utilization:.1%}."
    if not tune.finished:
        return "time ran out before fresh runs could confirm that."
    return "its rate was not shown to be better."


def tuned_setting(result: Result) -> list[str]:
    """Give the chosen setting as overrides and as Python code, if it is not the user's own."""
    tune = result.details.tune
    if tune is None or _keeps_given(tune):
        return []
    lines = [tune.overrides]
    if tune.dataloader:
        arguments = ", ".join(f"{key}={value}" for key, value in tune.dataloader.items())
        lines.append(f"DataLoader(..., {arguments})")
        if tune.dataloader.get("num_workers"):
            lines += _thread_limits(result, tune)
    settings = flatten(result.config)
    if settings.get("data.command"):
        # The backend is the default one. A watch takes no `ranks`, since the command starts them.
        words = [word for word in tune.overrides.split() if word != "backend=torch_loader"]
        if (pick := settings.get("data.pick")) is not None:
            words.append(f"data.pick={pick}")
        lines.append(f"To train with it, unedited: {watch_command(result, words)}")
    if (tune.dataloader or {}).get("in_order") is False:
        lines.append(OUT_OF_ORDER_WARNING)
    return lines


def _thread_limits(result: Result, tune: TuneDetails) -> list[str]:
    """Give the code that limits a worker's threads, if the tuner or the command set a limit."""
    key = "backend.threads"
    threads = (result.details.best or {}).get(key)
    if not threads or (threads == tune.start.get(key) and key not in keys_of(result.overrides)):
        return []
    code = (f"    {line}" for line in thread_limit_code(threads))
    return ["and at the end of its worker_init_fn(worker_id):", *code]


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


def still_waiting(result: Result) -> list[str]:
    """Name each loader that `data.rebuild` left as it was and that keeps its loop waiting."""
    watch, lines = result.details.watch, []
    for loader in watch.loaders if watch else ():
        share = loader.own_wait_share if loader.shares_loop_with else loader.wait_share
        if not loader.was_passed_over or share is None or share < _NOTABLE_WAIT:
            continue
        # A later job's loaders are numbered on from the first job's, which the tuner can't know.
        words = ["task=tune", f"data.pick={loader.place if loader.job else loader.number}"]
        if loader.step_ms:
            words.append(f"measure.step_ms={float(f'{loader.step_ms:.3g}'):g}")
        lines += [
            f"Loader {loader.number} ({loader.dataset} at {loader.place}) still waits "
            f"{share:.0%} of its {figure(loader.seconds)} s, since data.rebuild changes only one "
            "loader.",
            f"Change its settings in the script. To find them: {command_line(result, words)}",
        ]
    return lines
