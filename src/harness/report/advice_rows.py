"""The summary's rows on why a loader is slow, and on what the tuner found."""

from harness.report.formatting import counted, figure
from harness.results.result import Result
from harness.results.settings import flatten

_HOTTEST_SHOWN = 6


def step_fed(result: Result) -> list[str]:
    """Say how much of the time the training step had data, and how many cores it would take."""
    utilization = result.metrics.utilization
    if utilization is None:
        return []
    settings = flatten(result.config)
    step, step_ms = settings.get("measure.step"), settings.get("measure.step_ms")
    if not step:
        step = f"a step of {step_ms:g} ms" if isinstance(step_ms, int | float) else "the step"
    line = f"{step} {utilization:.1%} of the time"
    diagnosis = result.details.diagnosis
    if diagnosis and diagnosis.cores_per_gpu:
        cores = figure(diagnosis.cores_per_gpu)
        line += f"; to keep up, the loader needs {cores} cores for each GPU"
    return [line]


def bottleneck(result: Result) -> list[str]:
    details = result.details
    if details.diagnosis is None:
        return []
    lines = [f"{details.bottleneck}: {details.diagnosis.evidence}"]
    if details.tune is None:  # the tuner would already have tried the advice
        lines.append(details.diagnosis.advice)
    return lines


def stage_times(result: Result) -> list[str]:
    diagnosis = result.details.diagnosis
    if diagnosis is None or not diagnosis.stage_ms:
        return []
    times = ", ".join(f"{stage} {figure(ms)}" for stage, ms in diagnosis.stage_ms.items())
    return [f"{times} ms a sample"]


def hottest_functions(result: Result) -> list[str]:
    profile = result.details.profile or []
    return [f"{entry.share:4.0%} {entry.function}" for entry in profile[:_HOTTEST_SHOWN]]


def tuning_gain(result: Result) -> list[str]:
    """Say what the chosen setting gains over the start, and whether it reaches the target."""
    tune = result.details.tune
    if tune is None:
        return []
    runs = f"in {counted(tune.rounds, 'fresh pair')} of runs"
    if not tune.gain:
        verdict = "No real gain." if tune.finished else "No real gain was shown in the time."
        if tune.speedup:
            verdict += f" The best rival had {tune.speedup:.2f}× its rate {runs}."
    elif tune.speedup is None or tune.speedup < 1.05:
        verdict = f"A cheaper setting feeds the step as well, {runs}."
    else:
        verdict = f"{tune.speedup:.2f}× the rate that it started from, {runs}."
    lines = [verdict]
    if tune.target and (result.metrics.utilization or 0) < tune.target:
        lines.append(f"No setting was shown to feed the step {tune.target:.0%} of the time.")
    return lines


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
    return [f"{len(tune.trials)}, in {tune.report}", *rejected]
