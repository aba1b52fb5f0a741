"""A torch DataLoader, run as it is, but for a probe in the place of its collate function."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from harness.adapters.base import LoaderTraits
from harness.adapters.config import CustomConfig
from harness.adapters.iterable import END, IterableAdapter
from harness.adapters.probe import Probe, watch_fetchers
from harness.loading.backends.config import TorchConfig
from harness.loading.plan import Ids
from harness.system import usage
from harness.system.user_code import user_code


def can_probe(loader: Any) -> bool:
    """A subclass with an `__iter__` of its own would meet our marks in its batches."""
    return isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(
        ("torch.", "torchdata.")
    )


def reconfigure(loader: Any, backend: TorchConfig, workers: int, device: torch.device) -> None:
    """In place, since a subclass's constructor may take anything."""
    vars(loader).update(
        num_workers=workers,
        prefetch_factor=backend.prefetch if workers else None,
        persistent_workers=backend.persistent and workers > 0,
        pin_memory=backend.pin_memory and device.type == "cuda",
        timeout=loader.timeout if workers else 0,
    )
    if backend.threads > 1:
        loader.worker_init_fn = partial(_with_threads, backend.threads, loader.worker_init_fn)


def _with_threads(threads: int, then: Callable[[int], None] | None, worker: int) -> None:
    torch.set_num_threads(threads)
    if then:
        then(worker)


class DataLoaderAdapter(IterableAdapter):
    def __init__(self, loader: Any, config: CustomConfig, device: torch.device, deep: bool) -> None:
        super().__init__(loader, config, device)
        watch_fetchers()
        loader.collate_fn = Probe(loader.collate_fn, deep, hashes=config.id_key is None)
        self.queue_depth = max(1, loader.num_workers * (loader.prefetch_factor or 0))
        with user_code():
            self.traits = replace(_traits(loader), takes_epoch=self.traits.takes_epoch)
            if not self.traits.is_stream:
                self.dataset = loader.dataset
                with suppress(TypeError):  # its sampler has no length
                    self.steps = len(loader)
        self.notes.details |= {
            "workers": loader.num_workers,
            "prefetch": loader.prefetch_factor,
            "persistent": loader.persistent_workers,
            "pin_memory": loader.pin_memory,
            "batch_size": _batch_size(loader),
            "samples": self.traits.size,
            "is_stream": self.traits.is_stream,
        }

    def _take(self, batches: Iterator[Any]) -> Any:
        if not self.loader.num_workers:  # the probe times it
            return next(batches, END)
        with usage.stage("main_transfer"):
            return next(batches, END)

    def planned(self, epoch: int, start: int = 0) -> Iterator[Ids] | None:
        """This draws from its sampler, so it is for a loader that won't also be run."""
        if self.traits.is_stream or self.steps is None:
            return None
        with user_code():
            self.announce(epoch)
            return iter([np.array(step, np.int64, ndmin=1) for step in self.loader._index_sampler])

    def close(self) -> None:
        # DataLoader has no public way to stop persistent workers.
        if shutdown := getattr(getattr(self.loader, "_iterator", None), "_shutdown_workers", None):
            shutdown()
        super().close()


def _batcher(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _batch_size(loader: Any) -> int | None:
    return getattr(_batcher(loader), "batch_size", None)


def _traits(loader: Any) -> LoaderTraits:
    batcher = _batcher(loader)
    is_stream = isinstance(loader.dataset, IterableDataset)
    traits = LoaderTraits(is_stream=is_stream, workers=loader.num_workers)
    if getattr(batcher, "drop_last", False):
        traits.droppable = (_batch_size(loader) or 1) * (
            max(1, loader.num_workers) if is_stream else 1
        )
    if is_stream:
        return traits
    with suppress(TypeError):
        traits.size = len(loader.dataset)
    sampler = getattr(batcher, "sampler", batcher)
    if isinstance(sampler, DistributedSampler):
        traits.splits = True
        traits.shuffles, traits.droppable = sampler.shuffle, traits.droppable + sampler.drop_last
        sampler = getattr(sampler.dataset, "_sampler", None)  # the one that Lightning wraps
    elif isinstance(sampler, SequentialSampler):
        traits.shuffles = False
    elif "Random" in type(sampler).__name__:
        traits.shuffles = True
    if isinstance(sampler, SubsetRandomSampler | list | range):
        with suppress(TypeError, ValueError):
            traits.members = np.unique(np.array(getattr(sampler, "indices", sampler), np.int64))
            traits.shuffles = isinstance(sampler, SubsetRandomSampler)
    draws = getattr(sampler, "num_samples", traits.size)
    is_random = isinstance(sampler, RandomSampler | WeightedRandomSampler)
    if getattr(sampler, "replacement", False) or (is_random and draws != traits.size):
        traits.leeway = "replacement"
    return traits
