"""Sending a finished result to W&B. Whatever goes wrong costs a warning, and never the result."""

import os
from pathlib import Path

from harness.config.settings import WandbConfig
from harness.report.wandb import child, server
from harness.system.errors import HarnessError
from harness.system.notes import Notes


def publish(config: WandbConfig, folder: Path) -> Notes:
    """Log the result in this folder, online if wanted and possible, else offline beside it."""
    mode = _mode(config)
    notes = Notes({"wandb": {"mode": "disabled"}})
    if mode == "online" and (obstacle := server.why_offline()):
        notes.warnings.append(f"W&B was not used online: {obstacle}.")
        mode = "offline"
    for attempt in {"online": ["online", "offline"], "offline": ["offline"]}.get(mode, []):
        request = vars(config) | {"mode": attempt, "folder": str(folder)}
        # Artifacts are staged in the run's folder, so that it can be synced from another machine.
        env = {"WANDB_MODE": attempt, "WANDB_DATA_DIR": str(folder / "wandb")}
        try:
            notes.details["wandb"] = child.call("log_run", request, env)
            break
        except (HarnessError, OSError) as error:
            notes.warnings.append(f"Logging to W&B {attempt} failed: {error}.")
            notes.details["wandb"] = {"mode": "failed"}
    return notes


def _mode(config: WandbConfig) -> str:
    if config.mode != "auto":
        return config.mode
    if (chosen := os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return chosen
    return "online" if server.has_key() else "offline"
