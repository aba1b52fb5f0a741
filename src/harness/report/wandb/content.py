"""What a W&B run holds, all of it taken from the shareable form of a result."""

from typing import Any

from harness.report.formatting import title_parts
from harness.results.result import RankFigures, Result

TIME_AXIS = "timeline/seconds"
RANKS_TABLE = "ranks"
RANKING_TABLE = "ranking"  # of a sweep
_NAME_LENGTH = 120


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
        "advice": details.diagnosis.advice if details.diagnosis else None,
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
    """Return the rows of each table, by name. Empty tables are left out."""
    ranks = [
        {"repeat": trial.repeat} | {key: getattr(rank, key) for key in RankFigures.model_fields}
        for trial in result.trials
        for rank in trial.ranks
    ]
    tune = result.details.tune
    tune_trials = [trial.model_dump() for trial in tune.trials] if tune else []
    named = {RANKS_TABLE: ranks, "tune_trials": tune_trials}
    return {name: rows for name, rows in named.items() if rows}
