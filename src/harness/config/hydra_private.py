"""Every use of Hydra's private parts, which any release of Hydra may change."""

from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.types import RunMode
from omegaconf import DictConfig

# The launcher's settings that every executor takes. submitit wants the others with a prefix.
_COMMON_SETTINGS = "hydra_plugins.hydra_submitit_launcher.config:BaseQueueConf"


def load_config(folder: Path, overrides: list[str]) -> DictConfig:
    """Compose the config.yaml in this folder, Hydra's own node included.

    Hydra's public `compose` goes through a global that a host program may be using.
    """
    loader = ConfigLoaderImpl(create_config_search_path(str(folder)))
    return loader.load_configuration("config", overrides, RunMode.RUN, from_shell=False)


def expand_sweep(overrides: list[Override]) -> list[list[str]]:
    """Return the overrides of each job of a sweep, in the order of Hydra's default sweeper."""
    (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return jobs


def slurm_executor(settings: dict[str, Any]) -> Any:
    """Return submitit's executor for settings that are spelled as under `hydra.launcher`."""
    import submitit

    general = {field.name for field in fields(resolve_name(_COMMON_SETTINGS))}
    named = {key if key in general else f"slurm_{key}": value for key, value in settings.items()}
    executor = submitit.AutoExecutor(
        named.pop("submitit_folder"),
        cluster="slurm",
        slurm_max_num_timeout=named.pop("slurm_max_num_timeout"),
    )
    executor.update_parameters(**named)
    return executor


def submit_through(
    launcher: Any, settings: dict[str, Any], overrides: list[str], number: int
) -> str:
    """Submit one job of Hydra's Slurm launcher, and return its id at once.

    The launcher's public `launch` can only submit a job and wait for it.
    """
    sweep = launcher.config.hydra.sweep
    Path(sweep.dir).mkdir(parents=True, exist_ok=True)
    if "mode" in sweep:  # the folder's permissions, in octal
        Path(sweep.dir).chmod(int(str(sweep.mode), 8))
    arguments = overrides, "hydra.sweep.dir", number, str(number), Singleton.get_state()
    return str(slurm_executor(settings).submit(launcher, *arguments).job_id)
