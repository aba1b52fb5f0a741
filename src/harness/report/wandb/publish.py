"""Sending a result, a ranking or the workspace to W&B, and what each run holds there."""

from pathlib import Path
from typing import Any

from harness.config.settings import WandbConfig
from harness.report.comparison import Comparison
from harness.report.formatting import title_parts
from harness.report.shareable import shareable_comparison
from harness.report.table import ranking_rows
from harness.report.wandb.client import agent_variables, choose_mode, run_in_child
from harness.results.details import Details, WandbRun, WatchedLoader
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE, RankFigures, Result
from harness.system.errors import HarnessError
from harness.system.notes import Notes

_MODES_TO_TRY = {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}

TIME_AXIS = "timeline/seconds"
RANKS_TABLE = "ranks"
CAUSES_TABLE = "causes"
LINES_TABLE = "lines"
FINDINGS_TABLE = "findings"
RANKING_TABLE = "ranking"  # of a sweep
_NAME_LENGTH = 120


def publish_result(config: WandbConfig, folder: Path) -> Notes:
    """Log the result in this folder as one run, which under `wandb agent` is the agent's run."""
    agent = agent_variables()
    return _publish(config, folder, {}, agent if agent and _is_agents_run(folder) else {})


def _is_agents_run(folder: Path) -> bool:
    """Return whether this result may take the one run that an agent has made for the command.

    The jobs of a Hydra sweep would overwrite each other there, and a watched script logs to it.
    """
    result = read_result(folder / RESULT_FILE)
    return not result.details.sweep and result.config.get("task", {}).get("name") != "watch"


def publish_ranking(config: WandbConfig, folder: Path, sweep: str, comparison: Comparison) -> Notes:
    """Log a sweep's answers and its table of runs as one run."""
    shared = shareable_comparison(comparison)
    ranking = {"sweep": sweep, "answers": shared.answers, "rows": ranking_rows(shared)}
    return _publish(config, folder, {"ranking": ranking}, {})


def _publish(
    config: WandbConfig, folder: Path, content: dict[str, Any], agent: dict[str, str]
) -> Notes:
    """Log a run online if that is wanted and possible, and else offline in this folder.

    Whatever goes wrong costs a warning, and never the result.
    """
    wanted, obstacle = choose_mode(config.mode)
    warnings = [f"W&B was not used online: {obstacle}."] if obstacle else []

    run = WandbRun(mode="disabled")
    for mode in _MODES_TO_TRY[wanted]:
        request = vars(config) | {"mode": mode, "folder": str(folder)} | content
        # Artifacts are staged in the run's folder, so that it can be synced from another machine.
        env = {"WANDB_MODE": mode, "WANDB_DATA_DIR": str(folder / "wandb")}
        try:
            run = WandbRun(**run_in_child("log_run", request, env | agent))
            break
        except (HarnessError, OSError) as error:
            warnings.append(f"Logging to W&B {mode} failed: {error}.")
            run = WandbRun(mode="failed")
    return Notes({"wandb": run}, warnings)


def publish_workspace(config: WandbConfig) -> str:
    """Save the workspace for comparing runs on W&B's server, and return its address."""
    return str(run_in_child("workspace", vars(config), {"WANDB_MODE": "online"}))


def run_name(result: Result) -> str:
    """Name a W&B run by what ran, and by any other settings that its sweep varies."""
    sweep = result.details.sweep
    swept = sweep.label.split() if sweep else []
    others = [word for word in swept if not word.startswith(("data=", "sampler=", "backend="))]
    return " ".join(["/".join(title_parts(result)), *others])[:_NAME_LENGTH]


def summary(result: Result) -> dict[str, Any]:
    """Return the values that W&B shows as the columns of its table of runs."""
    details = result.details
    metrics = result.metrics.model_dump()
    rate = metrics.pop("samples_per_s")
    advice = details.diagnosis.advice if details.diagnosis else None
    values = {
        "status": result.status,
        "error": result.error,
        "exit_code": result.exit_code,
        "samples_per_s": rate["mean"],
        "samples_per_s_low": rate["low"],
        "samples_per_s_high": rate["high"],
        **metrics,
        "world_size": result.env.get("world_size"),
        "workers": details.workers,
        "decoder": details.decoder,
        "bottleneck": details.bottleneck,
        "advice": details.causes[0].message if details.causes else advice,
        "best": details.tune.overrides if details.tune else None,
        "sample_data": details.sample_data,
        "warnings": "\n".join(result.warnings),
        "audit/findings": "\n".join(finding.message for finding in result.audit.findings) or None,
        **{f"audit/{k}": v for k, v in result.audit.model_dump(exclude={"findings"}).items()},
    }
    return {key: value for key, value in values.items() if value is not None}


def history(result: Result) -> list[dict[str, float]]:
    """Return the timelines of the repeats, one after the other, as rows to log."""
    rows, offset = [], 0.0
    for trial in result.trials:
        timeline = trial.timeline
        slices = zip(timeline.seconds, timeline.samples_per_s, timeline.wait_ms, strict=True)
        for seconds, rate, wait in slices:
            rows.append(
                {
                    TIME_AXIS: offset + seconds,
                    "timeline/samples_per_s": rate,
                    "timeline/wait_ms": wait,
                    "timeline/repeat": trial.repeat,
                }
            )
        offset += trial.seconds
    return rows


def tables(result: Result) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each table of a shareable result, by name. Empty tables are left out."""
    ranks = [
        {"repeat": trial.repeat} | {key: getattr(rank, key) for key in RankFigures.model_fields}
        for trial in result.trials
        for rank in trial.ranks
    ]
    tune = result.details.tune
    tune_trials = [trial.model_dump() for trial in tune.trials] if tune else []
    findings = [
        _row(finding, "kind severity accepted count message fix")
        for finding in result.audit.findings
    ]
    named = {
        RANKS_TABLE: ranks,
        "tune_trials": tune_trials,
        CAUSES_TABLE: _of_loaders(result, "causes", "cause gain is_upper_bound place message code"),
        LINES_TABLE: _of_loaders(result, "lines", "file line function ms"),
        "transforms": _of_loaders(result, "transforms", "name ms size_in size_out"),
        FINDINGS_TABLE: findings,
    }
    return {name: rows for name, rows in named.items() if rows}


def _of_loaders(result: Result, key: str, columns: str) -> list[dict[str, Any]]:
    """Return a row for each entry of one list in the details, for the main loader and the others.

    `loader` is a watched loader's number, and None for any other task.
    """
    watch = result.details.watch
    loaders: dict[int | None, Details | WatchedLoader] = {}
    loaders[watch.main if watch else None] = result.details
    for loader in watch.loaders if watch else ():
        loaders.setdefault(loader.number, loader)
    return [
        {"loader": number} | _row(entry, columns)
        for number, loader in loaders.items()
        for entry in getattr(loader, key) or ()
    ]


def _row(entry: object, columns: str) -> dict[str, Any]:
    return {column: getattr(entry, column) for column in columns.split()}
