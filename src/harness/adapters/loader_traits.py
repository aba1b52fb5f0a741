"""What a torch DataLoader's dataset and samplers say about its epochs."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from harness.adapters.base import LoaderTraits
from harness.system.torch_internals import set_loader_attributes

_DEEPEST = 8


def samplers_of(loader: Any) -> list[Any]:
    """Return a DataLoader's outermost sampler, and then each one that it wraps."""
    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(samplers) < _DEEPEST:
        wrapped = (getattr(samplers[-1], name, None) for name in ("batch_sampler", "sampler"))
        if (inner := next((each for each in wrapped if each is not None), None)) is None:
            break
        samplers.append(inner)
    return samplers


def batch_size_of(loader: Any) -> Any:
    return getattr(samplers_of(loader)[0], "batch_size", None)


def queue_depth_of(loader: Any) -> int:
    """Return how many batches the loader may read ahead."""
    return max(1, int(loader.num_workers) * int(loader.prefetch_factor or 0))


def settings_of(loader: Any) -> dict[str, Any]:
    """Return the loader's settings, under their names in a result's details."""
    return {
        "workers": loader.num_workers,
        "prefetch": loader.prefetch_factor,
        "persistent": loader.persistent_workers,
        "pin_memory": loader.pin_memory,
        "batch_size": batch_size_of(loader),
        "is_stream": isinstance(loader.dataset, IterableDataset),
    }


def traits_of(loader: Any) -> LoaderTraits:
    """Work out what the loader's epochs should hold."""
    samplers, dataset = samplers_of(loader), loader.dataset
    is_stream = isinstance(dataset, IterableDataset)
    traits = LoaderTraits(is_stream=is_stream, workers=loader.num_workers)
    batching = [each for each in samplers if not isinstance(each, DistributedSampler)]
    # A stream may drop its own last batch, as litdata's does on several ranks.
    if any(getattr(each, "drop_last", False) for each in [*batching, *[dataset] * is_stream]):
        last_batches = max(1, loader.num_workers) if is_stream else 1  # each worker has its own
        traits.droppable = (batch_size_of(loader) or 1) * last_batches
    # accelerate splits a loader with a sampler or a dataset that knows the number of processes.
    for part in (*samplers, dataset):
        if type(part).__name__ in ("BatchSamplerShard", "IterableDatasetShard"):
            traits.is_sharded = True
            traits.pads_last_batch = getattr(part, "even_batches", True) and not part.drop_last
    if not is_stream:
        with suppress(TypeError):
            traits.size = len(dataset)
        _add_order(traits, samplers)
    return traits


def _add_order(traits: LoaderTraits, samplers: list[Any]) -> None:
    """Add what the innermost sampler says of the indices and their order."""
    sampler = next((s for s in samplers if isinstance(s, DistributedSampler)), samplers[-1])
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


def keep_last_batch(loader: Any) -> None:
    """Turn `drop_last` off, in the loader and in its batch samplers."""
    set_loader_attributes(loader, drop_last=False)
    for sampler in samplers_of(loader):
        is_batching = not isinstance(sampler, DistributedSampler)
        if is_batching and getattr(sampler, "__dict__", {}).get("drop_last"):
            sampler.drop_last = False
