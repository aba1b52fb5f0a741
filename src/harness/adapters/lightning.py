"""The adapter of a Lightning module or data module: the training loader that a Trainer runs."""

import importlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from harness.adapters.base import LoaderAdapter
from harness.adapters.iterable import END, IterableAdapter
from harness.adapters.target import Target, loader_names, picked
from harness.system.errors import UnsupportedError
from harness.system.placement import Placement
from harness.system.torch_internals import set_loader_attributes
from harness.system.user_code import user_code

_LIGHTNING_CLASSES = ("LightningDataModule", "LightningModule", "CombinedLoader")


def lightning_package(target: Target) -> str | None:
    """Return `lightning` or `pytorch_lightning`, if the target is one of that package's objects."""
    packages = map(target.package_of_base, _LIGHTNING_CLASSES)
    return next((name for name in packages if name in ("lightning", "pytorch_lightning")), None)


def adapt_lightning(target: Target) -> LoaderAdapter | None:
    if not (package := lightning_package(target)):
        return None
    module = "lightning.pytorch" if package == "lightning" else package
    combined_loader = importlib.import_module(f"{module}.utilities").CombinedLoader
    has_trainer = not isinstance(target.value, combined_loader)
    with user_code():
        loader = target.value
        if has_trainer:
            loader = _train_dataloader(loader, package, target.placement)
        if (pick := target.data.pick) is not None:
            loader = picked(
                loader.iterables if isinstance(loader, combined_loader) else loader, pick
            )
        if isinstance(loader, list | tuple | Mapping):
            loader = combined_loader(loader, "max_size_cycle")  # as the Trainer joins them
        is_combined = isinstance(loader, combined_loader)
        if has_trainer:
            for part in loader.flattened if is_combined else [loader]:
                _prepare_as_trainer(part, package, target.placement)
    target = replace(target, value=loader, data=replace(target.data, pick=None))
    adapter = CombinedLoaderAdapter(target) if is_combined else target.adapt_loader(loader)
    if has_trainer and isinstance(adapter, IterableAdapter):
        adapter.epoch_setting.act_as_lightning()
    return adapter


class CombinedLoaderAdapter(IterableAdapter):
    """Runs several loaders side by side. A step's samples are those of all of them."""

    _may_be_spent = False
    _inner_batches_are_disjoint = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.traits.parts = tuple(filter(None, loader_names(self.loader.iterables)))

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        step = super()._next_batch(batches)
        return step if step is END else step[0]  # the rest are the numbers of batch and loader


class _Trainer(SimpleNamespace):
    """A stand-in that knows this rank's place, and asks a default Trainer for all else."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "package" not in vars(self):
            raise AttributeError(name)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = importlib.import_module(self.package).Trainer
        return getattr(trainer(accelerator="cpu", devices=1, **quiet), name)


def _train_dataloader(module: Any, package: str, placement: Placement) -> Any:
    """Set the module up as a Trainer from `package` would, and return its training loader."""
    rank, world_size = placement.rank, placement.world_size
    # Data modules often ask their trainer where they are.
    module.trainer = _Trainer(
        package=package,
        global_rank=rank,
        local_rank=placement.local_rank,
        world_size=world_size,
        num_devices=placement.local_size,
        num_nodes=world_size // placement.local_size,
        is_global_zero=rank == 0,
        current_epoch=0,
    )
    if (placement.local_rank if module.prepare_data_per_node else rank) == 0:
        module.prepare_data()
    if dist.is_initialized():
        dist.barrier()
    module.setup(stage="fit")
    return module.train_dataloader()


def _prepare_as_trainer(loader: Any, package: str, placement: Placement) -> None:
    """Seed a DataLoader's workers and split it among the ranks, as a Trainer would."""
    if not isinstance(loader, DataLoader):
        return
    rank, world_size = placement.rank, placement.world_size
    fabric = "lightning.fabric" if package == "lightning" else "lightning_fabric"
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and loader.worker_init_fn is None:
        seeding = importlib.import_module(f"{fabric}.utilities.seed")
        loader.worker_init_fn = partial(seeding.pl_worker_init_function, rank=rank)
    is_split = isinstance(loader.sampler, DistributedSampler)
    if world_size > 1 and not is_split and not isinstance(loader.dataset, IterableDataset):
        _distribute(loader, fabric, placement)


def _distribute(loader: Any, fabric: str, placement: Placement) -> None:
    """Give the loader a distributed sampler. It shuffles, as the Trainer's always does."""
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
    options: dict[str, Any] = {
        "num_replicas": placement.world_size,
        "rank": placement.rank,
        "seed": seed,
    }
    sampler: Any
    if isinstance(loader.sampler, RandomSampler | SequentialSampler):
        sampler = DistributedSampler(loader.dataset, **options)
    else:
        wrapping = importlib.import_module(f"{fabric}.utilities.distributed")
        sampler = wrapping.DistributedSamplerWrapper(loader.sampler, **options)
    if loader.batch_sampler is not None:
        if not hasattr(loader.batch_sampler, "sampler"):
            raise UnsupportedError(
                "Lightning can't give this batch sampler a distributed sampler. Make data.target "
                "a function that gives the loader, as with use_distributed_sampler=False."
            )
        loader.batch_sampler.sampler = sampler
    set_loader_attributes(loader, sampler=sampler)
