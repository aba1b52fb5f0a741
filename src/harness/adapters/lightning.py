"""The adapter of a LightningDataModule: the training loader that a Trainer would make of it."""

import importlib
import os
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
from harness.adapters.epochs import epoch_setters
from harness.adapters.iterable import IterableAdapter
from harness.adapters.target import Target
from harness.system.errors import UnsupportedError
from harness.system.placement import Placement
from harness.system.torch_internals import set_loader_attributes
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    if not (package := target.package_of_base("LightningDataModule")):
        return None
    with user_code():
        loader = _training_loader(target.value, package, target.placement)
    adapter = target.adapt_loader(loader)
    if isinstance(adapter, IterableAdapter) and not target.data.set_epoch:
        # The Trainer tells samplers the epoch, but never a dataset.
        dataset = getattr(loader, "dataset", None)
        adapter.call_set_epoch_on([part for part in epoch_setters(loader) if part is not dataset])
    return adapter


class _Trainer(SimpleNamespace):
    """A stand-in that knows this rank's place, and asks a default Trainer for all else."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "package" not in vars(self):
            raise AttributeError(name)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = importlib.import_module(self.package).Trainer
        return getattr(trainer(accelerator="cpu", devices=1, **quiet), name)


def _training_loader(module: Any, package: str, placement: Placement) -> Any:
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
    loader = module.train_dataloader()
    if isinstance(loader, dict | list | tuple):
        raise UnsupportedError(
            "This data module trains on several loaders. Make data.target a function that "
            "gives one of them."
        )
    if not isinstance(loader, DataLoader):
        return loader
    fabric = "lightning.fabric" if package == "lightning" else "lightning_fabric"
    if int(os.environ.get("PL_SEED_WORKERS", 0)) and loader.worker_init_fn is None:
        seeding = importlib.import_module(f"{fabric}.utilities.seed")
        loader.worker_init_fn = partial(seeding.pl_worker_init_function, rank=rank)
    is_split = isinstance(loader.sampler, DistributedSampler)
    if world_size > 1 and not is_split and not isinstance(loader.dataset, IterableDataset):
        _distribute(loader, fabric, placement)
    return loader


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
