"""The summary's lines on why a loader is slow, and on what the tuner found."""

from collections.abc import Callable

from harness.report.figures import counted, figure
from harness.results.record import Result

_HOTTEST = 6


def _bottleneck(result: Result) -> list[str]:
    own = result.details["diagnosis"]
    advice = [] if "tune" in result.details else [own["advice"]]  # the tuner has tried it
    return [f"{result.details['bottleneck']}: {own['evidence']}", *advice]


def _stages(result: Result) -> list[str]:
    times = result.details["diagnosis"]["stage_ms"].items()
    return [", ".join(f"{stage} {figure(ms)}" for stage, ms in times) + " ms a sample"] * bool(
        times
    )


def _feeds(result: Result) -> list[str]:
    if (utilization := result.metrics.utilization) is None:
        return []
    measure = result.config["measure"]
    step = measure.get("step") or f"a step of {measure['step_ms']:g} ms"
    cores = result.details.get("diagnosis", {}).get("cores_per_gpu")
    needs = f"; to keep up, the loader needs {figure(cores)} cores for each GPU" if cores else ""
    return [f"{step} {utilization:.1%} of the time{needs}"]


def _profile(result: Result) -> list[str]:
    return [
        f"{own['share']:4.0%} {own['function']}" for own in result.details["profile"][:_HOTTEST]
    ]


def _tuned(result: Result) -> list[str]:
    tune = result.details["tune"]
    runs = f"in {counted(tune['rounds'], 'fresh pair')} of runs"
    if not tune["gain"]:
        tried = (
            f" The best rival had {tune['speedup']:.2f}× its rate {runs}."
            if tune["speedup"]
            else ""
        )
        lines = [f"No real gain{'' if tune['finished'] else ' was shown in the time'}.{tried}"]
    elif tune["speedup"] < 1.05:
        lines = [f"A cheaper setting feeds the step as well, {runs}."]
    else:
        lines = [f"{tune['speedup']:.2f}× the rate that it started from, {runs}."]
    if tune["target"] and (result.metrics.utilization or 0) < tune["target"]:
        lines.append(f"No setting was shown to feed the step {tune['target']:.0%} of the time.")
    return lines


def _paste(result: Result) -> list[str]:
    tune = result.details["tune"]
    arguments = ", ".join(f"{key}={value}" for key, value in (tune["dataloader"] or {}).items())
    lines = [tune["overrides"], *[f"DataLoader(..., {arguments})"] * bool(arguments)]
    if (threads := result.details["best"].get("backend.threads", 1)) > 1:
        lines.append(f"and torch.set_num_threads({threads}) in its worker_init_fn")
    return lines


def _trials(result: Result) -> list[str]:
    tune = result.details["tune"]
    chosen, reasons = tune["overrides"].split(), {}
    for own in tune["trials"]:
        if own["outcome"] != "ok":
            changes = " ".join(word for word in own["setting"].split() if word not in chosen)
            reasons[own["outcome"].splitlines()[0]] = changes
    rejected = [f"not {changes}: {why}" for why, changes in reasons.items()]
    return [f"{len(tune['trials'])}, in {tune['report']}", *rejected]


ADVICE_ROWS: dict[str, Callable[[Result], list[str]]] = {
    "Feeds": _feeds,
    "Limit": _bottleneck,
    "Stages": _stages,
    "Hottest": _profile,
}
TUNE_ROWS: dict[str, Callable[[Result], list[str]]] = {
    "Tuned": _tuned,
    "Use": _paste,
    "Trials": _trials,
}
