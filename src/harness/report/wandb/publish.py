"""Sending a result or the workspace to W&B, through a child process that has a deadline."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from harness.config.settings import WandbConfig
from harness.report.wandb import server
from harness.results.details import WandbRun
from harness.system.errors import HarnessError
from harness.system.notes import Notes
from harness.system.processes import ProcessGroup

_DEADLINE_S = 60
_MODES_TO_TRY = {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}
# An inherited id or service would merge every job into one W&B run.
_NOT_INHERITED = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SERVICE", "WANDB_SWEEP_ID")


def publish_result(config: WandbConfig, folder: Path) -> Notes:
    """Log the result in this folder as one run."""
    return _publish(config, folder, {})


def publish_ranking(
    config: WandbConfig, folder: Path, sweep: str, answers: list[str], rows: list[dict[str, Any]]
) -> Notes:
    """Log a sweep's answers and its table of runs as one run."""
    return _publish(config, folder, {"ranking": {"sweep": sweep, "answers": answers, "rows": rows}})


def _publish(config: WandbConfig, folder: Path, content: dict[str, Any]) -> Notes:
    """Log a run online if that is wanted and possible, and else offline in this folder.

    Whatever goes wrong costs a warning, and never the result.
    """
    warnings = []
    wanted = _wanted_mode(config)
    if wanted == "online" and (obstacle := server.why_offline()):
        warnings.append(f"W&B was not used online: {obstacle}.")
        wanted = "offline"

    run = WandbRun(mode="disabled")
    for mode in _MODES_TO_TRY[wanted]:
        request = vars(config) | {"mode": mode, "folder": str(folder)} | content
        # Artifacts are staged in the run's folder, so that it can be synced from another machine.
        env = {"WANDB_MODE": mode, "WANDB_DATA_DIR": str(folder / "wandb")}
        try:
            run = WandbRun(**_run_in_child("log_run", request, env))
            break
        except (HarnessError, OSError) as error:
            warnings.append(f"Logging to W&B {mode} failed: {error}.")
            run = WandbRun(mode="failed")
    return Notes({"wandb": run}, warnings)


def publish_workspace(config: WandbConfig) -> str:
    """Save the workspace for comparing runs on W&B's server, and return its address."""
    return str(_run_in_child("workspace", vars(config), {"WANDB_MODE": "online"}))


def _wanted_mode(config: WandbConfig) -> str:
    if config.mode != "auto":
        return config.mode
    from_environment = os.environ.get("WANDB_MODE", "")
    if from_environment in ("offline", "disabled"):
        return from_environment
    return "online" if server.has_key() else "offline"


def _run_in_child(module: str, request: dict[str, Any], env: dict[str, str]) -> Any:
    """Run a module of this package as a script, and return its answer.

    The script's arguments are two JSON files: the request, and where to leave its answer. If it
    leaves none, the last line of its output becomes the error.
    """
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | env
    env.setdefault("WANDB_ERROR_REPORTING", "false")
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as scratch:
        answer, log = Path(scratch, "answer"), Path(scratch, "log")
        Path(scratch, "request").write_text(json.dumps(request))
        arguments = [str(Path(scratch, "request")), str(answer)]
        group = ProcessGroup(f"harness.report.wandb.{module}", arguments, log, env)
        try:
            exit_code = group.wait(_DEADLINE_S)
        finally:
            group.end(())
        if answer.exists():
            return json.loads(answer.read_text())
        if exit_code is None:
            raise HarnessError(f"its client did not finish in {_DEADLINE_S} s")
        lines = log.read_text(errors="replace").strip().splitlines() or ["its client crashed"]
        raise HarnessError(lines[-1][:300].rstrip("."))
