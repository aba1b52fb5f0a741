"""What a W&B run holds, all of it taken from result.json."""

from typing import Any

from harness.results.record import RankFigures, Result
from harness.results.settings import title_parts

TIME_AXIS = "timeline/seconds"
RANKS_TABLE = "ranks"
_NAME_LENGTH = 120


def run_name(result: Result) -> str:
    parts = title_parts(result)
    swept = result.details.get("sweep", {}).get("label", "").split()
    rest = [word for word in swept if not word.startswith(("data=", "sampler=", "backend="))]
    return " ".join(["/".join(parts), *rest])[:_NAME_LENGTH]


def summary(result: Result) -> dict[str, Any]:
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
        "workers": result.details.get("workers"),
        "decoder": result.details.get("decoder"),
        "bottleneck": result.details.get("bottleneck"),
        "advice": result.details.get("diagnosis", {}).get("advice"),
        "best": result.details.get("tune", {}).get("overrides"),
        "sample_data": result.details.get("sample_data"),
        "warnings": "\n".join(result.warnings),
        "audit/findings": "\n".join(own.message for own in result.audit.findings) or None,
        **{f"audit/{k}": v for k, v in result.audit.model_dump(exclude={"findings"}).items()},
    }
    return {key: value for key, value in values.items() if value is not None}


def history(result: Result) -> list[dict[str, float]]:
    """The repeats' timed windows, one after the other."""
    rows, offset = [], 0.0
    for trial in result.trials:
        line = trial.timeline
        for seconds, rate, wait in zip(line.seconds, line.samples_per_s, line.wait_ms, strict=True):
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
    """The rows of each that has any."""
    ranks = [
        {"repeat": trial.repeat} | {key: getattr(rank, key) for key in RankFigures.model_fields}
        for trial in result.trials
        for rank in trial.ranks
    ]
    named = {RANKS_TABLE: ranks, "tune_trials": result.details.get("tune", {}).get("trials")}
    return {name: rows for name, rows in named.items() if rows}
