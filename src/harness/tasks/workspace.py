"""`task=workspace`: save the W&B workspace for comparing runs."""

from pathlib import Path

from harness.config.schema import Config
from harness.loading.component import ComponentConfig
from harness.report.terminal import console, plain
from harness.report.wandb.client import choose_mode
from harness.report.wandb.publish import publish_workspace
from harness.system.errors import HarnessError, InputError


def workspace(task: ComponentConfig, config: Config, folder: Path) -> None:
    _, obstacle = choose_mode("online")
    if obstacle:
        raise InputError(f"A workspace is saved on W&B's server, but {obstacle}.")
    try:
        url = publish_workspace(config.wandb)
    except HarnessError as error:
        raise HarnessError(
            f"W&B did not save the workspace: {error}. Check wandb.entity, and that "
            f"wandb.project={config.wandb.project} has a run."
        ) from None
    console().print(plain(f"Workspace: {url}"))
