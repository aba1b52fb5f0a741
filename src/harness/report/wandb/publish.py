"""Sending a result, a ranking or the workspace to W&B."""

from pathlib import Path
from typing import Any

from harness.config.settings import WandbConfig
from harness.report.comparison import Comparison
from harness.report.shareable import shareable_comparison
from harness.report.spreadsheet import ranking_rows
from harness.report.wandb.agent import agent_variables
from harness.report.wandb.child import run_in_child
from harness.report.wandb.server import choose_mode
from harness.results.details import WandbRun
from harness.results.reading import read_result
from harness.results.result import RESULT_FILE
from harness.system.errors import HarnessError
from harness.system.notes import Notes

_MODES_TO_TRY = {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}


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
