"""Reading and changing a torch DataLoader's settings: its samplers, its workers and its epoch.

The loader is changed in place and never rebuilt, since a subclass's constructor may take any
arguments.
"""

import os
import re
import signal
from collections.abc import Callable
from functools import partial
from inspect import getattr_static
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from harness.adapters.base import LoaderTraits
from harness.adapters.hugging_face_internals import stream_shuffles
from harness.loading.assembly import choose_device
from harness.loading.backends.config import OUT_OF_ORDER_WARNING, TorchConfig
from harness.loading.batch_tree import leaves_of_type
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError, UnsupportedError
from harness.system.placement import Placement
from harness.system.resources import limit_all_threads
from harness.system.signal_handlers import suppress_ours
from harness.system.torch_internals import set_loader_attributes

_MOST_SAMPLERS = 8
_KNOWN_MODULES = (
    "builtins", "torch.", "torchdata.", "accelerate.", "lightning", "pytorch_lightning.",
)  # fmt: skip
_TRIAL_BATCH_S = 60
# The attributes that hold a replica's number, and those that may hold the number of replicas.
_REPLICA_NAMES = (
    ("data_parallel_rank", ("data_parallel_size", "data_parallel_world_size")),
    ("dp_rank", ("dp_world_size", "dp_size", "dp_degree")),
)
_SHARD_NAMES = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
    ("shard_id", "num_shards"),
)
_REPEATS_SAMPLES = re.compile(r"RASampler|Repeat(ed)?Aug")  # DeiT's, torchvision's and timm's
_START_OFFSET = re.compile(r"(^|_)(start|skip|consumed|resume|offset|yielded|cursor|position)")


def samplers_of(loader: Any) -> list[Any]:
    """Return a DataLoader's outermost sampler, and then each one that it wraps."""
    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(samplers) < _MOST_SAMPLERS:
        wrapped = (getattr(samplers[-1], name, None) for name in ("batch_sampler", "sampler"))
        if (inner := next((each for each in wrapped if each is not None), None)) is None:
            break
        samplers.append(inner)
    return samplers


def is_known_sampler(sampler: Any) -> bool:
    """Say whether a sampler is from a library whose samplers we have read, and not a user's."""
    return type(sampler).__module__.startswith(_KNOWN_MODULES)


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
        "in_order": getattr(loader, "in_order", None),  # torch has it since 2.6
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
        with suppress_ours(TypeError):
            traits.size = len(dataset)
        _add_order(traits, samplers)
    elif _resamples_shards(dataset):
        traits.inexact_by = "replacement"
    # A Hugging Face stream keeps its rank and world size in `_distributed`.
    parts = [*samplers, dataset, getattr_static(dataset, "_distributed", None), loader]
    traits.replica = _replica_of(parts)
    traits.has_start_offset = any(
        _START_OFFSET.search(name) and _integer(sampler, name)
        for sampler in samplers
        for name in getattr(sampler, "__dict__", ())
    )
    return traits


def _replica_of(parts: list[Any]) -> tuple[int, int | None] | None:
    """Return the replica that a loader's parts say they read for, and the number of replicas."""
    for part in parts:
        for name, count_names in _REPLICA_NAMES:
            if (number := _integer(part, name)) is not None:
                return number, next(filter(None, (_integer(part, n) for n in count_names)), None)
    for part in parts:
        for name, count_name in _SHARD_NAMES:
            number, count = _integer(part, name), _integer(part, count_name)
            # A world size of 1 is the usual default, which a job that forgot to split also has.
            if number is not None and count and (count > 1 or count_name == "num_replicas"):
                return number, count
    return None


def _integer(part: Any, name: str) -> int | None:
    """Return an integer attribute, without running a property or any other code of the user's."""
    value = getattr_static(part, name, None)
    return int(value) if isinstance(value, Integral) else None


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
        with suppress_ours(TypeError, ValueError):
            traits.indices = np.unique(np.array(getattr(sampler, "indices", sampler), np.int64))
            traits.shuffles = isinstance(sampler, SubsetRandomSampler)
    draws = getattr(sampler, "num_samples", traits.size)
    is_random = isinstance(sampler, RandomSampler | WeightedRandomSampler)
    if getattr(sampler, "replacement", False) or (is_random and draws != traits.size):
        traits.inexact_by = "replacement"
    for each in samplers:
        repeats = _integer(each, "num_repeats") or _integer(each, "repetitions") or 1
        if repeats > 1 or _REPEATS_SAMPLES.search(type(each).__name__):
            traits.inexact_by = "repeats"
        elif getattr_static(each, "group_ids", None) is not None:  # torchvision's and detectron2's
            traits.inexact_by = traits.inexact_by or "groups"


def _resamples_shards(stream: Any, depth: int = 4) -> bool:
    """Say whether a stream begins with WebDataset's or open_clip's resampled shards."""
    if type(stream).__name__.startswith("ResampledShard"):
        return True
    stages = getattr_static(stream, "pipeline", None)
    inner = (
        stages[0] if type(stages) is list and stages else getattr_static(stream, "dataset", None)
    )
    return depth > 0 and inner is not None and _resamples_shards(inner, depth - 1)


def keep_last_batch(loader: Any) -> None:
    """Turn `drop_last` off, in the loader and in its batch samplers."""
    set_loader_attributes(loader, drop_last=False)
    for sampler in samplers_of(loader):
        is_batching = not isinstance(sampler, DistributedSampler)
        if is_batching and getattr(sampler, "__dict__", {}).get("drop_last"):
            sampler.drop_last = False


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
    threads: int | None
    in_order: bool | None


def worker_settings(config: LoaderConfig) -> WorkerSettings:
    backend = torch_backend(config)
    return WorkerSettings(*(getattr(backend, name) for name in WorkerSettings._fields))


def apply_backend(loader: Any, config: LoaderConfig, placement: Placement) -> list[str]:
    has_gpu = choose_device(config, placement).type == "cuda"
    return apply_settings(loader, worker_settings(config), has_gpu)


def apply_settings(loader: Any, settings: WorkerSettings, has_gpu: bool) -> list[str]:
    """Give a DataLoader the settings that are not None, and return warnings for the user."""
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
    if settings.threads and not has_threads:
        loader.worker_init_fn = partial(_start_worker, settings.threads, loader.worker_init_fn)
    if settings.in_order is not None:
        warnings += _set_in_order(loader, settings.in_order)
    return warnings


def _set_in_order(loader: Any, in_order: bool) -> list[str]:
    """Set whether batches keep the sampler's order, and return warnings for the user."""
    if not hasattr(loader, "in_order"):
        too_old = "backend.in_order=false needs torch 2.6 or later, so the batches stay in order."
        return [] if in_order else [too_old]
    is_new = loader.in_order and not in_order
    set_loader_attributes(loader, in_order=in_order)
    return [OUT_OF_ORDER_WARNING] if is_new and loader.num_workers > 1 else []


def needs_cuda(loader: Any) -> bool:
    """Say whether making a batch uses CUDA, so that it can be neither forked nor pinned.

    A forked child makes one, which leaves the script's dataset and generators as they are.
    """
    dataset = loader.dataset
    is_stream = isinstance(dataset, IterableDataset)
    held = [type(value) for value in getattr(dataset, "__dict__", {}).values()]
    # The child would use up the start of an open file or a queue.
    if is_stream and any(hasattr(cls, name) for cls in held for name in ("fileno", "get_nowait")):
        return _holds_cuda_tensors(vars(dataset))
    child = os.fork()
    if not child:
        uses_cuda = False
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_TRIAL_BATCH_S)
            sample = next(iter(dataset)) if is_stream else dataset[0]
            uses_cuda = _holds_cuda_tensors(sample)
            batch = loader.collate_fn(sample if loader.batch_sampler is None else [sample])
            uses_cuda |= _holds_cuda_tensors(batch)
        except Exception as error:  # such as "Cannot re-initialize CUDA in forked subprocess"
            uses_cuda |= "CUDA" in str(error)
        finally:
            os._exit(uses_cuda)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def _holds_cuda_tensors(value: Any) -> bool:
    return any(tensor.is_cuda for tensor in leaves_of_type(torch.Tensor, value))


def set_workers(loader: Any, workers: int) -> None:
    set_loader_attributes(loader, num_workers=workers)
    if hasattr(loader.dataset, "set_num_workers"):  # litdata divides its samples by this number
        loader.dataset.set_num_workers(workers)


def _start_worker(threads: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    if users_init:
        users_init(worker)
    limit_all_threads(threads)  # last, since the user's function may raise the limits


class EpochSetting:
    """Calls `set_epoch` as a training loop would, if `is_wanted`.

    It is called on the loader, or else on its parts and those of the DataLoaders inside it.
    """

    def __init__(self, loader: Any, is_wanted: bool) -> None:
        self.is_called = False
        self.may_shuffle = False  # some part takes the epoch, and likely shuffles with it
        self._is_wanted = self._is_required = is_wanted
        self._skips_datasets = False
        self._takes_epoch_itself = hasattr(loader, "set_epoch")
        self._epoch = 0
        self._told: list[Any] = []  # in this epoch
        self._outer_setters = epoch_setters(loader)

    def act_as_lightning(self) -> None:
        """Tell the samplers the epoch, as Lightning's Trainer does, but never a dataset."""
        if not self._is_wanted:
            self._is_wanted = self._skips_datasets = True

    def begin(self, epoch: int) -> None:
        """Call `set_epoch` on each part that the last epoch used."""
        earlier, self._epoch, self._told = self._told, epoch, []
        self._tell([*self._outer_setters, *earlier])

    def add_loader(self, loader: Any) -> None:
        """Call `set_epoch` on the parts of a DataLoader that is about to be iterated."""
        if not self._takes_epoch_itself:
            self._tell(epoch_setters(loader))

    def check(self, world_size: int) -> list[str]:
        """Return a warning, or raise, if `data.set_epoch=true` has found nothing to call."""
        if not self._is_required or self.is_called:
            return []
        message = (
            "data.set_epoch=true, but neither the loader, its sampler nor its dataset has a "
            "set_epoch."
        )
        if world_size == 1:  # many loaders get a DistributedSampler only on several ranks
            return [message]
        raise InputError(f"{message} Leave it out.")

    def close(self) -> None:
        self._told, self._outer_setters = [], []

    def _tell(self, setters: list[Any]) -> None:
        for setter in setters:
            if any(setter is told for told in self._told):
                continue
            self.may_shuffle |= shuffles_by_epoch(setter)
            if self._is_wanted and not (self._skips_datasets and isinstance(setter, Dataset)):
                setter.set_epoch(self._epoch)
                self.is_called = True
                self._told.append(setter)


def epoch_setters(loader: Any) -> list[Any]:
    """Return the loader if it has a `set_epoch`, and otherwise each part of it that has one."""
    if hasattr(loader, "set_epoch"):
        return [loader]
    parts = [getattr(loader, name, None) for name in ("sampler", "dataset", "root")]
    if isinstance(loader, DataLoader):
        parts += samplers_of(loader)
    return list({id(part): part for part in parts if hasattr(part, "set_epoch")}.values())


def epoch_numbers(loader: Any) -> list[int]:
    """Return the integers that the `set_epoch` methods of a loader's parts may have stored."""
    numbers = []
    for setter in epoch_setters(loader):
        code = getattr(getattr_static(setter, "set_epoch", None), "__code__", None)
        stored = (_integer(setter, name) for name in ("epoch", *getattr(code, "co_names", ())))
        numbers += [number for number in stored if number is not None]
    return numbers


def shuffles_by_epoch(setter: Any) -> bool:
    """Say whether an object that has a `set_epoch` is likely to shuffle with it."""
    # These libraries' classes have a set_epoch whether they shuffle or not.
    if type(setter).__module__.startswith(("datasets.", "torchdata.", "accelerate.")):
        return stream_shuffles(setter)
    return bool(getattr(setter, "shuffle", True))
