"""The Python API."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from harness.adapters.base import LoaderAdapter
from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.map_dataset import is_map_style
from harness.adapters.opening import open_adapter, open_dataset
from harness.config.compose import compose_node, refuse_unread_keys, to_settings
from harness.loading.data.config import DataConfig
from harness.loading.loader import Loader
from harness.system.errors import InputError
from harness.system.placement import Placement, is_local_size_unknown, launcher_placement
from harness.system.progress import Progress


class _ClassList(NamedTuple):
    names: Sequence[str]
    is_chosen: bool  # by `data.classes`, and not found in the data


_class_lists: list[_ClassList] = []  # of the loaders that this process has opened


def open_loader(
    *overrides: str,
    dataset: Any = None,
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
) -> Loader:
    """Open the loader that `python -m harness` would measure with these overrides.

    `dataset` is a map-style dataset of yours, to load in place of a built-in workload.

    Rank and world size come from the arguments, else from `group` (a process group or a
    one-dimensional device mesh), else from torch's default group, else from torchrun or srun.
    Bad settings and bad data raise `harness.HarnessError`, and caveats go to `warnings.warn`.
    """
    for override in overrides:
        if not isinstance(override, str):
            raise InputError(
                f'open_loader takes overrides such as "batch_size=8", and not a '
                f"{type(override).__name__}. Pass a dataset as dataset=."
            )
    if dataset is not None:
        overrides = (*_overrides_for_dataset(dataset, overrides), *overrides)
    composed = compose_node(overrides)
    config = to_settings(composed)
    refuse_unread_keys(config, composed)
    config.check()
    config.data.check_for_training()
    has_own_ranks = world_size is not None or group is not None
    placement, group = _placement(rank, world_size, group)
    if dataset is not None:
        adapter: LoaderAdapter = open_dataset(config, placement, dataset)
    else:
        adapter = open_adapter(config, placement, Progress(), group, refresh=True)
    if not isinstance(adapter, BuiltinAdapter):
        adapter.close()
        raise InputError("data.target needs nothing of open_loader: iterate it yourself.")
    loader = adapter.loader
    if config.backend.workers is None and is_local_size_unknown():
        loader.notes.warnings.append(
            "LOCAL_WORLD_SIZE is not set, so this rank takes all the cores of its node. If ranks "
            "share a node, set that variable or backend.workers."
        )
    if not has_own_ranks:
        loader.before_epoch.append(partial(_require_same_world, placement.world_size))
    try:
        _require_same_class_numbers(loader, config.data)
        loader.start_warning()
    except BaseException:
        loader.close()
        raise
    return loader


def _require_same_world(world_size: int) -> None:
    """Refuse to go on if ranks were started since the loader was opened: they'd share samples."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() != world_size:
        raise InputError(
            f"This loader was opened for a world size of {world_size}, and the process group now "
            f"has {dist.get_world_size()} ranks. Open it after init_process_group (in Lightning, "
            "in train_dataloader), or pass rank= and world_size=."
        )


def _require_same_class_numbers(loader: Loader, data: DataConfig) -> None:
    """Refuse a loader that numbers the classes of an earlier one differently.

    A validation set that lacks one class would otherwise shift the labels of all later classes.
    """
    classes, is_chosen = loader.workload.classes, getattr(data, "classes", None) is not None
    for earlier in _class_lists:
        if is_chosen and earlier.is_chosen:
            continue
        moved = _renumbered_class(classes, earlier.names)
        if moved is None:
            continue
        message = (
            f"The class {moved!r} has the label {classes.index(moved)} here, and "
            f"{earlier.names.index(moved)} in a loader that this process opened before. Give both "
            "the same data.classes. If they are unrelated, give each its own."
        )
        if not is_chosen:
            raise InputError(message)
        loader.notes.warnings.append(message)
    if classes and _ClassList(classes, is_chosen) not in _class_lists:
        _class_lists.append(_ClassList(classes, is_chosen))


def _renumbered_class(first: Sequence[str], second: Sequence[str]) -> str | None:
    """Return a class that two lists number differently, if they share most of the shorter."""
    fewer, more = sorted((first, second), key=len)
    if all(a == b for a, b in zip(fewer, more, strict=False)):
        return None
    shared = set(fewer).intersection(more)
    if 2 * len(shared) <= len(fewer):
        return None
    return next((a for a, b in zip(fewer, more, strict=False) if a != b and a in shared), None)


def _overrides_for_dataset(dataset: Any, overrides: tuple[str, ...]) -> list[str]:
    kind = type(dataset).__name__
    if not is_map_style(dataset) and not isinstance(dataset, list | tuple):
        raise InputError(
            f"dataset= takes an object with __len__ and __getitem__, and a {kind} is none. Iterate "
            "a stream or a loader yourself."
        )
    for override in overrides:
        if override.startswith(("data=", "data.target=")) and override != "data=custom":
            raise InputError(f"dataset= is the data, so leave {override} out.")
    # The name stands for the dataset in messages and in states. Nothing is imported by it.
    named = f"data.target=dataset:{kind if kind.isidentifier() else 'Dataset'}"
    return [named] if "data=custom" in overrides else ["data=custom", named]


def _placement(rank: int | None, world_size: int | None, group: Any) -> tuple[Placement, Any]:
    """Return this rank's place, and the ranks' process group if they have one."""
    placement = launcher_placement()
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise InputError('group= takes the data-parallel part of a mesh, such as mesh["dp"].')
        group = group.get_group()
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None:
        placement = replace(
            placement, rank=dist.get_rank(group), world_size=dist.get_world_size(group)
        )
    rank = placement.rank if rank is None else rank
    world_size = placement.world_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise InputError(f"rank={rank} is not in a world of {world_size}: ranks count from 0.")
    if world_size == 1 or world_size != placement.world_size:
        group = None
    return replace(placement, rank=rank, world_size=world_size), group
