"""Every use of Hydra's private modules, which any release of Hydra may change."""

from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig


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
