"""Giving a torch DataLoader the settings of `backend=torch_loader`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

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
    """The settings of `backend=torch_loader` that a DataLoader can be given."""

    workers: int | None  # None: one for each of the rank's cores
    prefetch: int
    persistent: bool
    pin_memory: bool
    threads: int


def worker_settings(config: LoaderConfig) -> WorkerSettings:
    backend = torch_backend(config)
    return WorkerSettings(*(getattr(backend, name) for name in WorkerSettings._fields))


def apply_backend(loader: Any, config: LoaderConfig, placement: Placement) -> None:
    has_gpu = choose_device(config, placement).type == "cuda"
    apply_settings(loader, worker_settings(config), placement.cores, has_gpu)


def apply_settings(loader: Any, settings: WorkerSettings, cores: int, has_gpu: bool) -> None:
    """Change a DataLoader in place, since a subclass's constructor may take any arguments."""
    workers = cores if settings.workers is None else settings.workers
    set_workers(loader, workers)
    set_loader_attributes(
        loader,
        prefetch_factor=settings.prefetch if workers else None,
        persistent_workers=settings.persistent and workers > 0,
        pin_memory=settings.pin_memory and has_gpu,
        timeout=loader.timeout if workers else 0,
    )
    has_threads = getattr(loader.worker_init_fn, "func", None) is _start_worker
    if settings.threads > 1 and not has_threads:
        loader.worker_init_fn = partial(_start_worker, settings.threads, loader.worker_init_fn)


def set_workers(loader: Any, workers: int) -> None:
    set_loader_attributes(loader, num_workers=workers)
    if hasattr(loader.dataset, "set_num_workers"):  # litdata divides its samples by this number
        loader.dataset.set_num_workers(workers)


def _start_worker(threads: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    torch.set_num_threads(threads)
    if users_init:
        users_init(worker)
