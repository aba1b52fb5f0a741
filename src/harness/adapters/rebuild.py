"""Giving a torch DataLoader the settings of `backend=torch_loader`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from harness.loading.assembly import choose_device
from harness.loading.backends.config import TorchConfig
from harness.loading.config import LoaderConfig
from harness.system.errors import UnsupportedError
from harness.system.placement import Placement
from harness.system.torch_internals import set_loader_attributes


def torch_backend(config: LoaderConfig) -> TorchConfig:
    """Return the backend's settings, or refuse a backend other than torch's."""
    if not isinstance(config.backend, TorchConfig):
        raise UnsupportedError(
            f"backend={config.backend.name} can drive only a dataset with indices. Use "
            "backend=torch_loader."
        )
    return config.backend


class WorkerSettings(NamedTuple):
    """The settings to give a DataLoader. Where one is None, the DataLoader keeps its own."""

    workers: int | None
    prefetch: int | None
    persistent: bool | None
    pin_memory: bool | None
    threads: int


def worker_settings(config: LoaderConfig) -> WorkerSettings:
    backend = torch_backend(config)
    return WorkerSettings(*(getattr(backend, name) for name in WorkerSettings._fields))


def apply_backend(loader: Any, config: LoaderConfig, placement: Placement) -> list[str]:
    has_gpu = choose_device(config, placement).type == "cuda"
    return apply_settings(loader, worker_settings(config), has_gpu)


def apply_settings(loader: Any, settings: WorkerSettings, has_gpu: bool) -> list[str]:
    """Give a DataLoader the settings that are not None, and return warnings for the user.

    It is changed in place, since a subclass's constructor may take any arguments.
    """
    warnings, had_workers = [], loader.num_workers
    workers = had_workers if settings.workers is None else settings.workers
    persistent = loader.persistent_workers if settings.persistent is None else settings.persistent
    if persistent and workers and not loader.persistent_workers:
        persistent = not hasattr(loader.dataset, "set_epoch")
        warnings.append(
            "Persistent workers won't see what the script changes in its dataset between epochs."
            if persistent
            else "The workers were not kept alive, since they would miss set_epoch."
        )
    if isinstance(loader.dataset, IterableDataset) and max(1, had_workers) != max(1, workers):
        warnings.append(
            f"data.rebuild changed a stream's workers from {had_workers} to {workers}. Each worker "
            "runs the stream's __iter__, so an epoch may now be longer or shorter, or repeat "
            "samples. task=tune checks that."
        )
    set_workers(loader, workers)
    set_loader_attributes(
        loader,
        prefetch_factor=(settings.prefetch or loader.prefetch_factor or 2) if workers else None,
        persistent_workers=persistent and workers > 0,
        timeout=loader.timeout if workers else 0,
    )
    if settings.pin_memory is not None:
        set_loader_attributes(loader, pin_memory=settings.pin_memory and has_gpu)
    has_threads = getattr(loader.worker_init_fn, "func", None) is _start_worker
    if settings.threads > 1 and not has_threads:
        loader.worker_init_fn = partial(_start_worker, settings.threads, loader.worker_init_fn)
    return warnings


def set_workers(loader: Any, workers: int) -> None:
    set_loader_attributes(loader, num_workers=workers)
    if hasattr(loader.dataset, "set_num_workers"):  # litdata divides its samples by this number
        loader.dataset.set_num_workers(workers)


def _start_worker(threads: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    torch.set_num_threads(threads)
    if users_init:
        users_init(worker)
