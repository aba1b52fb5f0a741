"""Choosing and opening the adapter for whatever the settings name."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from harness.adapters.base import LoaderAdapter
from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.config import CustomConfig
from harness.adapters.map_dataset import is_map_style
from harness.adapters.target import Target, target_factory
from harness.loading.assembly import assemble
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError, UnsupportedError
from harness.system.placement import Placement
from harness.system.progress import Progress

# Modules of this package, the most particular first. Each has a function
# `adapt(target: Target) -> LoaderAdapter | None`, and the first that knows the target takes it.
ADAPTER_MODULES = (
    "lightning",
    "torchdata_nodes",
    "dali",
    "data_loader",
    "iterable_dataset",
    "map_dataset",
    "iterable",
)


def open_adapter(
    config: LoaderConfig,
    placement: Placement,
    progress: Progress,
    group: Any = None,
    inspect_samples: bool = False,
    refresh: bool = False,
) -> LoaderAdapter:
    """Open this rank's loader.

    `group` is the ranks' process group. `inspect_samples` hashes each sample of a user's loader,
    which is too slow for a timed window. `refresh` checks a cached index against the files.
    """
    data = config.data
    if not isinstance(data, CustomConfig):
        workload = config.open_workload(progress, refresh)
        return BuiltinAdapter(assemble(config, workload, placement, group), config)
    make = target_factory(data, placement.rank, placement.world_size)
    target = Target(make(), config, data, placement, inspect_samples, make, _choose_adapter)
    if (data.limit is not None or data.on_error != "fail") and not is_map_style(target.value):
        raise UnsupportedError(
            f"data.limit and data.on_error need a dataset with indices, and {data.target} is a "
            f"{type(target.value).__name__}. Leave them out."
        )
    return _choose_adapter(target)


def _choose_adapter(target: Target) -> LoaderAdapter:
    for name in ADAPTER_MODULES:
        adapter: LoaderAdapter | None = import_module(f"{__package__}.{name}").adapt(target)
        if adapter is not None:
            return adapter
    message = (
        f"data.target={target.data.target} gives a {type(target.value).__name__}, which is no "
        "dataset, loader, DALI pipeline, LightningDataModule or iterable of batches."
    )
    if isinstance(target.value, Mapping):
        message += f" Pick one of its {', '.join(map(str, target.value))[:200]}."
    raise InputError(message)
