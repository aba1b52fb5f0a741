"""Choosing and opening the adapter for whatever the settings name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from harness.adapters import libraries
from harness.adapters.base import LoaderAdapter
from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.config import CustomConfig
from harness.adapters.data_loader import adapt_data_loader, adapt_plain_dataset
from harness.adapters.hugging_face_internals import forget_accelerates_ranks
from harness.adapters.inner_loaders import InnerLoaders
from harness.adapters.iterable import adapt_batch_function, adapt_iterable
from harness.adapters.lightning import adapt_lightning, lightning_package
from harness.adapters.loader_settings import apply_backend
from harness.adapters.map_dataset import MapDatasetAdapter, adapt_map_dataset
from harness.adapters.probe import Probing
from harness.adapters.script import taken_loader
from harness.adapters.target import Target, adapt_picked, call_target, find_target, refuse_several
from harness.loading.assembly import assemble
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.system.trace import in_trial

# The most particular first. Each returns None for a target that it does not know.
ADAPTERS: tuple[Callable[[Target], LoaderAdapter | None], ...] = (
    adapt_lightning,
    libraries.adapt_hugging_face,
    libraries.adapt_torchdata_node,
    libraries.adapt_dali,
    libraries.adapt_grain,
    libraries.adapt_litdata,
    libraries.adapt_webdataset,
    refuse_several,
    adapt_batch_function,
    adapt_data_loader,
    adapt_plain_dataset,
    adapt_map_dataset,
    adapt_iterable,
)


def open_adapter(
    config: LoaderConfig,
    placement: Placement,
    progress: Progress,
    group: Any = None,
    inspect_samples: bool = False,
    refresh: bool = False,
    sample_seed: int | None = None,
) -> LoaderAdapter:
    """Open this rank's loader.

    `group` is the ranks' process group. `refresh` checks a cached index against the files.
    `inspect_samples` and `sample_seed` are for a user's loader, and `Probing` explains them.
    """
    data = config.data
    if not isinstance(data, CustomConfig):
        workload = config.open_workload(progress, refresh)
        return BuiltinAdapter(assemble(config, workload, placement, group), config)
    probing = Probing(inspect_samples, data.id_key is not None, sample_seed)
    inner = InnerLoaders(probing)
    if data.rebuild:
        inner.before_iterating.append(
            lambda loader: inner.warnings.extend(apply_backend(loader, config, placement))
        )
    if not in_trial():  # this is a user's training job, whose libraries are left alone
        return _open_target(config, data, placement, probing, inner)
    if not taken_loader():
        forget_accelerates_ranks()
    with inner:  # a prefetcher may start its DataLoader as soon as it is built
        return _open_target(config, data, placement, probing, inner)


def open_dataset(config: LoaderConfig, placement: Placement, dataset: Any) -> BuiltinAdapter:
    """Run a map-style dataset object with the built-in loader."""
    data, probing = config.data, Probing()
    assert isinstance(data, CustomConfig)
    inner = InnerLoaders(probing)
    return MapDatasetAdapter(
        Target(dataset, config, data, placement, probing, inner, lambda: dataset, _choose_adapter)
    )


def _open_target(
    config: LoaderConfig,
    data: CustomConfig,
    placement: Placement,
    probing: Probing,
    inner: InnerLoaders,
) -> LoaderAdapter:
    if data.command is not None:
        script = taken_loader()
        assert script, "only a trial inside the script's own process can open its loader"
        is_default, sets_epoch = data.pick is None, data.set_epoch or script.sets_epoch
        data = replace(data, target=data.command, pick=None, set_epoch=sets_epoch)
        loader = script.restored(inner)
        adapter = _choose_adapter(
            Target(loader, config, data, placement, probing, inner, lambda: loader, _choose_adapter)
        )
        adapter.notes.details["picked"] = str(script.numbered)
        if is_default and script.has_others:
            adapter.notes.warnings.append(
                "The script has several loaders, and this is the first that it iterates with "
                "gradients on. task=watch lists them all, and data.pick chooses another."
            )
        return adapter
    found, is_function = find_target(data, placement.rank, placement.world_size)
    make: Callable[[], Any] = partial(call_target, found, data) if is_function else lambda: found
    function = found if is_function else None
    target = Target(
        make(), config, data, placement, probing, inner, make, _choose_adapter, function
    )
    return _choose_adapter(target)


def _choose_adapter(target: Target) -> LoaderAdapter:
    if target.data.pick is not None and not lightning_package(target):
        return adapt_picked(target)
    for adapt in ADAPTERS:
        if (adapter := adapt(target)) is not None:
            return adapter
    raise InputError(
        f"{target.data.target} gives a {type(target.value).__name__}, which is no dataset, loader, "
        "DALI pipeline, Lightning module or iterable of batches."
    )
