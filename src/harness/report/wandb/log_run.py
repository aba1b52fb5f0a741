"""The script that logs a result, or a ranking, as one W&B run, in a child process."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import wandb

from harness.report.shareable import shareable
from harness.report.wandb import publish
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE


def log_run(
    scratch: Path,
    folder: str,
    mode: Any,
    project: str,
    entity: str | None,
    group: str | None,
    ranking: dict[str, Any] | None = None,
) -> dict[str, str]:
    """Log a sweep's ranking, or else the result in this folder. Return a `WandbRun`'s fields.

    `scratch` is a temporary folder, which becomes the working directory.
    """
    settings = wandb.Settings(
        # Left on, these would store this process's arguments, output and load as the run's.
        console="off",
        x_disable_meta=True,
        symlink=False,  # `latest-run` and `debug.log` may be those of the user's own run
        x_disable_stats=True,
        x_save_requirements=False,
        disable_git=True,
        save_code=False,
        sagemaker_disable=True,  # it would add the training job's arguments to the config
        init_timeout=15,
    )
    folder = os.path.abspath(folder)
    # The client reads the project's W&B settings from the working directory, which we want. Once a
    # run starts it would also upload any config-defaults.yaml there, so we leave before that.
    wandb.setup()
    os.chdir(scratch)
    start = partial(
        wandb.init, mode=mode, dir=folder, project=project, entity=entity, settings=settings
    )
    if ranking:
        run, exit_code = _log_ranking(start, group, **ranking), 0
    else:
        run, exit_code = _log_result(start, group, Path(folder, RESULT_FILE))
    answer = {"mode": mode, "id": run.id, "folder": str(Path(run.dir).parent)}
    if mode == "online":
        answer["url"] = run.url or ""
    run.finish(exit_code=exit_code)
    wandb.teardown()
    return answer


def _log_result(start: Callable[..., Any], group: str | None, path: Path) -> tuple[Any, int]:
    """Return the run that holds this result, and the result's exit status."""
    result = shareable(read_result(path))
    if not group and result.details.sweep:
        group = result.details.sweep.name
    run = start(
        name=publish.run_name(result),
        group=group or None,
        job_type=result.config.get("task", {}).get("name"),
        tags=[result.status],
        config=result.config,
    )
    run.define_metric("timeline/*", step_metric=publish.TIME_AXIS, summary="none")
    for row in publish.history(result):
        run.log(row)
    for name, rows in publish.tables(result).items():
        run.log({name: _table(rows)})
    run.summary.update(publish.summary(result))
    artifact = wandb.Artifact(f"result-{run.id}", type="result")
    result.write(Path.cwd())
    artifact.add_file(RESULT_FILE)
    run.log_artifact(artifact)
    return run, result.exit_code


def _log_ranking(
    start: Callable[..., Any],
    group: str | None,
    sweep: str,
    answers: list[str],
    rows: list[dict[str, Any]],
) -> Any:
    run = start(name=f"ranking of {sweep}", group=group or sweep, job_type="ranking")
    run.log({publish.RANKING_TABLE: _table(rows)})
    run.summary["answer"] = "\n".join(answers)
    return run


def _table(rows: list[dict[str, Any]]) -> wandb.Table:
    values = [list(row.values()) for row in rows]
    return wandb.Table(list(rows[0]), values, allow_mixed_types=True)


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps(log_run(Path(sys.argv[2]).parent, **request)))
