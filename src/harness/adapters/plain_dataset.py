"""The adapter of a dataset that the harness puts into a plain DataLoader.

That is a stream, or any dataset whose items are already batches. The built-in loader runs the
other datasets, through map_dataset.py.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import apparent_batch_size
from harness.adapters.data_loader import DataLoaderAdapter
from harness.adapters.map_dataset import is_map_style
from harness.adapters.rebuild import apply_backend, torch_backend
from harness.adapters.target import Target, collate_function
from harness.loading.assembly import workers_of
from harness.loading.backends.workers import start_method
from harness.system.errors import InputError, UnsupportedError


def adapt(target: Target) -> LoaderAdapter | None:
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
