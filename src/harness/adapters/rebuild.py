"""Giving a torch DataLoader the settings of `backend=torch_loader`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harness.loading.assembly import choose_device, workers_of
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


def apply_backend(loader: Any, config: LoaderConfig, placement: Placement) -> None:
    """Change a DataLoader in place, since a subclass's constructor may take any arguments."""
    backend, workers = torch_backend(config), workers_of(config, placement)
    set_workers(loader, workers)
    set_loader_attributes(
        loader,
        prefetch_factor=backend.prefetch if workers else None,
        persistent_workers=backend.persistent and workers > 0,
        pin_memory=backend.pin_memory and choose_device(config, placement).type == "cuda",
        timeout=loader.timeout if workers else 0,
    )
    has_threads = getattr(loader.worker_init_fn, "func", None) is _start_worker
    if backend.threads > 1 and not has_threads:
        loader.worker_init_fn = partial(_start_worker, backend.threads, loader.worker_init_fn)


def set_workers(loader: Any, workers: int) -> None:
    set_loader_attributes(loader, num_workers=workers)
    if hasattr(loader.dataset, "set_num_workers"):  # litdata divides its samples by this number
        loader.dataset.set_num_workers(workers)


def _start_worker(threads: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    torch.set_num_threads(threads)
    if users_init:
        users_init(worker)
