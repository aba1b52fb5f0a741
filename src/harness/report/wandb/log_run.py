"""The script that logs one result as one W&B run, in a child process."""

import json
import sys
from pathlib import Path
from typing import Any

import wandb

from harness.report.wandb import content
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE


def log_run(
    folder: str, mode: Any, project: str, entity: str | None, group: str | None
) -> dict[str, str]:
    """Log the result in this folder, and return the fields of its `WandbRun`."""
    path = Path(folder, RESULT_FILE)
    result = read_result(path)
    if not group and result.details.sweep:
        group = result.details.sweep.name
    settings = wandb.Settings(
        # Left on, these would store this process's arguments, output and load as the run's.
        console="off",
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
        disable_git=True,
        save_code=False,
        init_timeout=15,
    )
    run = wandb.init(
        mode=mode,
        dir=folder,
        project=project,
        entity=entity,
        name=content.run_name(result),
        group=group or None,
        job_type=result.config.get("task", {}).get("name"),
        tags=[result.status],
        config=result.config,
        settings=settings,
    )
    run.define_metric("timeline/*", step_metric=content.TIME_AXIS, summary="none")
    for row in content.history(result):
        run.log(row)
    for name, rows in content.tables(result).items():
        run.log({name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows])})
    run.summary.update(content.summary(result))
    artifact = wandb.Artifact(f"result-{run.id}", type="result")
    artifact.add_file(str(path))
    run.log_artifact(artifact)
    answer = {"mode": mode, "id": run.id, "folder": str(Path(run.dir).parent)}
    if mode == "online":
        answer["url"] = run.url or ""
    run.finish(exit_code=result.exit_code)
    wandb.teardown()
    return answer


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(log_run(**json.loads(sys.argv[1]))))
