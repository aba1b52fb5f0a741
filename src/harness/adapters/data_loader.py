"""The adapter of a bare torch DataLoader: the user's own, or one built around their dataset.

A dataset is put into a DataLoader if it is a stream, or if its items are already batches. The
built-in loader runs the other datasets, through map_dataset.py.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import apparent_batch_size
from harness.adapters.inner_loaders import Arrival, InnerLoaders
from harness.adapters.iterable import END, InnerDataset, IterableAdapter
from harness.adapters.loader_settings import EpochSetting, apply_backend, torch_backend
from harness.adapters.map_dataset import is_map_style
from harness.adapters.target import Target, collate_function
from harness.loading.assembly import workers_of
from harness.loading.backends.workers import start_method
from harness.loading.plan import Ids
from harness.loading.record import BatchRecord
from harness.system.errors import InputError, UnsupportedError
from harness.system.torch_internals import index_sampler, iterates_as_usual
from harness.system.user_code import user_code


def adapt_data_loader(target: Target) -> LoaderAdapter | None:
    if not isinstance(target.value, DataLoader):
        return None
    # A subclass with an `__iter__` of its own is a wrapper around torch's iterator.
    return DataLoaderAdapter(target) if iterates_as_usual(target.value) else IterableAdapter(target)


class DataLoaderAdapter(IterableAdapter):
    """Runs a DataLoader whose batches come straight from torch, so all is known before it runs."""

    _may_be_spent = False

    def __init__(self, target: Target, as_is: bool = True) -> None:
        super().__init__(target, as_is)
        self._inner.provenance = None
        with user_code():
            for prepare in self._inner.before_iterating:
                prepare(self.loader)
            self._describe([self.loader], passes_batches_on=True)
            self.traits.has_set_epoch = self.epoch_setting.may_shuffle
            if not self.traits.is_stream:
                with suppress(TypeError):  # its sampler has no length
                    self.steps = len(self.loader)
        if self.steps is not None:
            self.dataset = _SampledDataset(self._inner, self._data_loaders, self.epoch_setting)

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        return next(batches, END)

    def _origins(self, batch: Any, arrivals: list[Arrival]) -> list[Arrival]:
        return arrivals[-1:]  # any before it were skipped, to resume

    def _record_of(self, origins: list[Arrival]) -> BatchRecord:
        return origins[0].record if origins else BatchRecord(None)


class _SampledDataset(InnerDataset):
    """The dataset of a bare DataLoader, whose sampler can be asked without reading a sample."""

    def __init__(self, inner: InnerLoaders, data_loaders: list[Any], epochs: EpochSetting) -> None:
        super().__init__(inner, data_loaders)
        self._epochs = epochs

    def sampler_indices(self, epoch: int) -> Iterator[Ids]:
        with user_code():
            self._epochs.begin(epoch)
            steps = index_sampler(self._data_loaders[0])
            return iter([np.array(step, np.int64, ndmin=1) for step in steps])


def adapt_plain_dataset(target: Target) -> LoaderAdapter | None:
    """Put a stream, or a dataset whose items are already batches, into a plain DataLoader."""
    dataset, data = target.value, target.data
    is_stream = isinstance(dataset, IterableDataset)
    if target.gives_batches or (is_stream and holds_data_loader(dataset)):
        return None
    if data.per_batch and (is_stream or is_map_style(dataset)):
        return adapt_batches(target)
    if not is_stream:
        return None
    collate = collate_function(data)
    if data.per_batch is None and data.collate is None:
        collate = _CollateUnlessBatched(collate)
    options = {"batch_size": target.config.batch_size, "drop_last": target.config.drop_last}
    return _StreamAdapter(in_data_loader(target, collate_fn=collate, **options), as_is=False)


def adapt_batches(target: Target) -> LoaderAdapter:
    """Return the adapter of a dataset whose items are batches, which are not batched again."""
    options: dict[str, Any] = {"batch_size": None}
    if target.data.collate:
        options["collate_fn"] = collate_function(target.data)
    if not isinstance(target.value, IterableDataset):
        place, seed = target.placement, target.config.seed
        options["sampler"] = DistributedSampler(
            target.value, place.world_size, place.rank, seed=seed
        )
    return DataLoaderAdapter(in_data_loader(target, **options), as_is=False)


def in_data_loader(target: Target, loader_class: Any = None, **options: Any) -> Target:
    """Return the target with its dataset in a DataLoader that has the backend's settings."""
    dataset, config = target.value, target.config
    backend, workers = torch_backend(config), workers_of(config, target.placement)
    if config.sampler.name not in ("chunked", "native"):
        raise UnsupportedError("This dataset sets its own order or batches. Leave sampler out.")
    if loader_class is None and hasattr(dataset, "state_dict"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader_class = StatefulDataLoader
    loader = (loader_class or DataLoader)(
        dataset,
        num_workers=workers,
        multiprocessing_context=start_method(backend.start_method) if workers else None,
        **options,
    )
    apply_backend(loader, config, target.placement)
    target.inner.before_iterating.clear()  # `data.rebuild` has nothing more to do
    set_epoch = hasattr(dataset, "set_epoch") or "sampler" in options
    return replace(target, value=loader, data=replace(target.data, set_epoch=set_epoch))


def holds_data_loader(dataset: Any) -> bool:
    """Say whether a stream draws on a DataLoader, as WebDataset's WebLoader does.

    It is then a loader itself. In a worker, it could not start workers of its own.
    """
    for attribute in getattr(dataset, "__dict__", {}).values():
        first = attribute[0] if isinstance(attribute, list | tuple) and attribute else attribute
        if isinstance(first, DataLoader):
            return True
    return False


class _LooksBatched(NamedTuple):
    """What a worker returns in place of a batch of items that seem to be batches themselves."""

    size: int


class _CollateUnlessBatched:
    """A collate function that first looks at one item. Only a worker may read the stream."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate, self._has_looked = collate, False

    def __call__(self, items: list[Any]) -> Any:
        if not self._has_looked and (size := apparent_batch_size(items[0])):
            return _LooksBatched(size)
        self._has_looked = True
        return self._collate(items)


class _StreamAdapter(DataLoaderAdapter):
    def _next_batch(self, batches: Iterator[Any]) -> Any:
        batch = super()._next_batch(batches)
        if isinstance(batch, _LooksBatched):
            raise InputError(
                f"Each item of {self._target.data.target} looks like a batch of {batch.size} "
                "samples. If it is one, pass data.per_batch=true. If it is a single sample, pass "
                "data.per_batch=false."
            )
        return batch
