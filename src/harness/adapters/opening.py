"""Opening what the settings name, whatever it turns out to be."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from harness.adapters.base import LoaderAdapter
from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.config import CustomConfig
from harness.adapters.dali import DaliAdapter
from harness.adapters.data_loader import DataLoaderAdapter, can_probe, reconfigure
from harness.adapters.iterable import IterableAdapter, epoch_setters
from harness.adapters.lightning import training_loader
from harness.adapters.map_dataset import DatasetWorkload, collate_of
from harness.adapters.target import target_maker
from harness.loading.assembly import assemble, choose_device, workers_of
from harness.loading.backends.config import TorchConfig
from harness.loading.backends.workers import start_method
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError, UnsupportedError
from harness.system.placement import Placement
from harness.system.progress import Progress
from harness.system.user_code import user_code


def open_adapter(
    config: LoaderConfig,
    placement: Placement,
    progress: Progress,
    group: Any = None,
    deep: bool = False,
    refresh: bool = False,
) -> LoaderAdapter:
    """`deep` looks at every sample of a user's, as only the audit may."""
    data = config.data
    if not isinstance(data, CustomConfig):
        workload = config.open_workload(progress, refresh)
        return BuiltinAdapter(assemble(config, workload, placement, group), config)
    make = target_maker(data, placement.rank, placement.world_size)
    found = make()
    if _is_map_style(found):
        if config.sampler.name == "native":
            raise UnsupportedError("A dataset has no order of its own. Use sampler=distributed.")
        return BuiltinAdapter(
            assemble(config, DatasetWorkload(data, found, config.seed, deep), placement), config
        )
    if data.limit is not None or data.on_error != "fail":
        raise UnsupportedError(
            f"data.limit and data.on_error need a dataset with indices, and {data.target} is a "
            f"{type(found).__name__}. Leave them out."
        )
    if isinstance(found, IterableDataset):
        return _streamed(found, data, config, placement, deep)
    adapter = _ready(found, data, config, placement, deep, make)
    if not data.rebuild and (
        config.backend.workers is not None or config.backend.name != "torch_loader"
    ):
        adapter.notes.warnings.append(
            "Your loader ran as it is: backend, sampler and batch_size don't apply to it. "
            "data.rebuild=true gives a DataLoader the backend's settings."
        )
    return adapter


def _ready(
    found: Any,
    data: CustomConfig,
    config: LoaderConfig,
    placement: Placement,
    deep: bool,
    make: Any,
) -> IterableAdapter:
    if data.collate:
        raise InputError("data.collate is for a dataset. A ready loader keeps its own.")
    device, trainer = choose_device(config, placement), _base(found, "LightningDataModule")
    with user_code():
        if trainer:
            found = training_loader(found, trainer, placement)
        elif _base(found, "BaseNode") == "torchdata":
            from torchdata.nodes import Loader

            found = Loader(found)
    if data.rebuild:
        if not isinstance(found, DataLoader):
            raise UnsupportedError(
                f"Only a torch DataLoader can be rebuilt, and this is a {type(found).__name__}. "
                "Sweep its own settings instead, as in --multirun +data.args.threads=2,4."
            )
        reconfigure(found, _torch_backend(config), workers_of(config, placement), device)

    adapter: IterableAdapter
    if can_probe(found):
        adapter = DataLoaderAdapter(found, data, device, deep)
    elif (bare := _base(found, "Pipeline") == "nvidia") or _base(found, "_DaliBaseIterator"):
        adapter = DaliAdapter(found, data, device, bare)
    elif hasattr(found, "__iter__") and not isinstance(found, str | bytes | Mapping):
        adapter = IterableAdapter(found, data, device, make)
    else:
        splits = (
            f" Pick one of its {', '.join(map(str, found))[:200]}."
            if isinstance(found, Mapping)
            else ""
        )
        raise InputError(
            f"data.target={data.target} gives a {type(found).__name__}, which is no dataset, "
            f"loader, DALI pipeline, LightningDataModule or iterable of batches.{splits}"
        )
    if trainer and not data.set_epoch:  # the Trainer tells samplers, but never a dataset
        dataset = getattr(found, "dataset", None)
        adapter.epoch_setters = [own for own in epoch_setters(found) if own is not dataset]
    return adapter


def _streamed(
    dataset: Any, data: CustomConfig, config: LoaderConfig, placement: Placement, deep: bool
) -> LoaderAdapter:
    """An IterableDataset orders and splits itself, so only the backend is ours."""
    backend, workers = _torch_backend(config), workers_of(config, placement)
    if config.sampler.name not in ("chunked", "native"):
        raise UnsupportedError("An IterableDataset sets its own order. Leave sampler out.")
    kind: Any = DataLoader
    if hasattr(dataset, "state_dict"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        kind = StatefulDataLoader
    loader = kind(
        dataset,
        config.batch_size,
        num_workers=workers,
        collate_fn=collate_of(data),
        drop_last=config.drop_last,
        multiprocessing_context=start_method(backend.start_method) if workers else None,
    )
    device, takes_epoch = choose_device(config, placement), hasattr(dataset, "set_epoch")
    # A worker that lives on would never hear of the next epoch.
    reconfigure(
        loader, replace(backend, persistent=backend.persistent and not takes_epoch), workers, device
    )
    adapter = DataLoaderAdapter(loader, replace(data, set_epoch=takes_epoch), device, deep)
    adapter.notes.details["as_is"] = False
    return adapter


def _torch_backend(config: LoaderConfig) -> TorchConfig:
    if not isinstance(config.backend, TorchConfig):
        raise UnsupportedError(
            f"backend={config.backend.name} can drive only a dataset with indices. Use "
            "backend=torch_loader."
        )
    return config.backend


def _is_map_style(found: Any) -> bool:
    """A list is taken for a list of batches."""
    if isinstance(found, IterableDataset | list | tuple | str | bytes | Mapping):
        return False
    if _base(found, "LightningDataModule"):
        return False
    return hasattr(found, "__getitem__") and hasattr(found, "__len__")


def _base(found: Any, name: str) -> str | None:
    """The package of its base class of this name. Importing each library to ask would be slow."""
    bases = (base for base in reversed(type(found).__mro__) if base.__name__ == name)
    return next((base.__module__.partition(".")[0] for base in bases), None)
