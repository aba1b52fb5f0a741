"""The adapter of a torch DataLoader."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from harness.adapters.base import LoaderAdapter, LoaderTraits
from harness.adapters.iterable import END, IterableAdapter
from harness.adapters.probe import Probe, install_probe_hook
from harness.adapters.target import Target
from harness.loading.plan import Ids
from harness.system import usage
from harness.system.torch_internals import (
    index_sampler,
    set_loader_attributes,
    stop_persistent_workers,
)
from harness.system.user_code import user_code


def adapt(target: Target) -> LoaderAdapter | None:
    if not isinstance(target.value, DataLoader):
        return None
    # A subclass with an `__iter__` of its own would be handed our records in place of batches.
    iterates_as_usual = type(target.value).__iter__.__module__.startswith(("torch.", "torchdata."))
    return DataLoaderAdapter(target) if iterates_as_usual else None


class DataLoaderAdapter(IterableAdapter):
    """Runs a DataLoader unchanged, except for a probe around its collate function."""

    _may_be_spent = False

    def __init__(self, target: Target, as_is: bool = True) -> None:
        super().__init__(target, as_is)
        loader = self.loader
        install_probe_hook()
        loader.collate_fn = Probe(loader.collate_fn, target.inspect_samples, target.data.id_key)
        self.queue_depth = max(1, loader.num_workers * (loader.prefetch_factor or 0))
        with user_code():
            self.traits = replace(_traits(loader), has_set_epoch=self.traits.has_set_epoch)
            if not self.traits.is_stream:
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

    def sampler_indices(self, epoch: int) -> Iterator[Ids] | None:
        if self.traits.is_stream or self.steps is None:
            return None
        with user_code():
            self._set_epoch(epoch)
            return iter([np.array(step, np.int64, ndmin=1) for step in index_sampler(self.loader)])

    def read_sample(self, index: int) -> Any:
        return self.loader.dataset[index]

    def read_everything_in_one_worker(self) -> None:
        workers = min(1, self.loader.num_workers)
        set_loader_attributes(self.loader, num_workers=workers, drop_last=False)

    def close(self) -> None:
        stop_persistent_workers(self.loader)
        super().close()

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        if not self.loader.num_workers:  # the probe times it
            return next(batches, END)
        with usage.stage("main_transfer"):
            return next(batches, END)


def _outer_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _batch_size(loader: Any) -> int | None:
    return getattr(_outer_sampler(loader), "batch_size", None)


def _traits(loader: Any) -> LoaderTraits:
    """Work out from a DataLoader's dataset and samplers what its epochs should hold."""
    outer = _outer_sampler(loader)
    is_stream = isinstance(loader.dataset, IterableDataset)
    traits = LoaderTraits(is_stream=is_stream, workers=loader.num_workers)
    if getattr(outer, "drop_last", False):
        last_batches = max(1, loader.num_workers) if is_stream else 1  # each worker has its own
        traits.droppable = (_batch_size(loader) or 1) * last_batches
    if is_stream:
        return traits
    with suppress(TypeError):
        traits.size = len(loader.dataset)
    sampler = getattr(outer, "sampler", outer)
    if isinstance(sampler, DistributedSampler):
        traits.is_sharded = True
        traits.shuffles = sampler.shuffle
        traits.droppable += sampler.drop_last
        sampler = getattr(sampler.dataset, "_sampler", None)  # the one that Lightning wraps
    elif isinstance(sampler, SequentialSampler):
        traits.shuffles = False
    elif "Random" in type(sampler).__name__:
        traits.shuffles = True
    if isinstance(sampler, SubsetRandomSampler | list | range):
        with suppress(TypeError, ValueError):
            traits.indices = np.unique(np.array(getattr(sampler, "indices", sampler), np.int64))
            traits.shuffles = isinstance(sampler, SubsetRandomSampler)
    draws = getattr(sampler, "num_samples", traits.size)
    is_random = isinstance(sampler, RandomSampler | WeightedRandomSampler)
    if getattr(sampler, "replacement", False) or (is_random and draws != traits.size):
        traits.inexact_by = "replacement"
    return traits
