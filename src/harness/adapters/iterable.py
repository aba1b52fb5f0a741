"""The adapter of any iterable of batches, or of a function that returns one batch for each call.

The adapters of DataLoaders and of other libraries' loaders build on it.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle
from typing import Any

import numpy as np
import torch

from harness.adapters.base import LoaderAdapter, LoaderTraits, UserDataset, WorkerSetup
from harness.adapters.batch_contents import ids_at, is_array
from harness.adapters.batch_size import are_alike, count_samples
from harness.adapters.inner_loaders import Arrival, InnerLoaders
from harness.adapters.loader_settings import (
    EpochSetting,
    keep_last_batch,
    queue_depth_of,
    set_workers,
    settings_of,
    torch_backend,
    traits_of,
)
from harness.adapters.target import Target, is_function
from harness.loading.assembly import choose_device
from harness.loading.batchers.base import to_device
from harness.loading.record import BatchRecord
from harness.system import usage
from harness.system.errors import InputError, UnsupportedError
from harness.system.notes import Notes
from harness.system.user_code import user_code

_ASSUMED_QUEUE_DEPTH = 16
_RECENT_BATCHES = 16
_COMPARED_BATCHES = 32  # looking into a batch takes too long to do for all
END = object()  # what `_next_batch` gives at the end of an epoch; None may be a batch
_MOST_FIELDS = 4  # a longer sequence of like arrays is a list of batches


def adapt_iterable(target: Target) -> LoaderAdapter | None:
    if not hasattr(target.value, "__iter__") or isinstance(target.value, str | bytes | Mapping):
        return None
    return IterableAdapter(target)


class InnerDataset(UserDataset):
    """The dataset of the first DataLoader that runs inside a user's loader."""

    def __init__(self, inner: InnerLoaders, data_loaders: list[Any]) -> None:
        self._inner = inner
        self._data_loaders = data_loaders  # the adapter fills this list when they start

    def read_sample(self, index: int) -> Any:
        return self._data_loaders[0].dataset[index]

    def worker_setup(self) -> WorkerSetup | None:
        if len(self._data_loaders) != 1:
            return None
        loader = self._data_loaders[0]
        return WorkerSetup(loader.dataset, loader.multiprocessing_context, loader.worker_init_fn)

    def read_everything_in_one_worker(self) -> None:
        def simplify(loader: Any) -> None:
            set_workers(loader, min(1, loader.num_workers))
            keep_last_batch(loader)

        self._inner.before_iterating.append(simplify)


class IterableAdapter(LoaderAdapter):
    """Runs a user's loader, and learns about it from its batches and the DataLoaders inside it.

    Those DataLoaders show themselves only by running, so `traits`, `notes` and `queue_depth` are
    complete only after the first batch. `as_is` is False for a loader that the harness built
    around a user's dataset.
    """

    _may_be_spent = True  # an empty later epoch may mean an iterator that can be read only once
    _inner_batches_are_disjoint = False  # its DataLoaders give different samples, and not pairs

    def __init__(self, target: Target, as_is: bool = True) -> None:
        self.loader = loader = target.value
        self._target, self._inner = target, target.inner
        self._device = choose_device(target.config, target.placement)
        self._has_run = False
        self._left_to_compare = _COMPARED_BATCHES
        self._data_loaders: list[Any] = []  # that ran for the first batch
        self.dataset = InnerDataset(self._inner, self._data_loaders)
        self._inner_epoch: object = None  # from which this epoch's first batch came
        self._recent_sizes: deque[int | None] = deque(maxlen=_RECENT_BATCHES)  # of inner batches
        self.queue_depth = _ASSUMED_QUEUE_DEPTH
        self.traits = LoaderTraits(is_stream=True, is_opaque=True)
        details = {"loader": type(loader).__name__, "as_is": as_is, "device": self._device.type}
        self.notes = Notes(details)
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            self.stateful = loader
        if target.data.limit is not None or target.data.on_error != "fail":
            raise UnsupportedError(
                "data.limit and data.on_error need a dataset of single samples with indices, and "
                f"{target.data.target} gives a {type(loader).__name__}. Leave them out."
            )
        if as_is:
            self._check_settings()
        self.epoch_setting = EpochSetting(loader, target.data.set_epoch)
        self._inner.before_iterating.append(self.epoch_setting.add_loader)

    def _check_settings(self) -> None:
        """Object to the settings that a ready loader would ignore."""
        config, data = self._target.config, self._target.data
        if data.collate:
            raise InputError("data.collate is for a dataset. A ready loader keeps its own.")
        if data.rebuild:
            torch_backend(config)
        elif config.backend.workers is not None or config.backend.name != "torch_loader":
            self.notes.warnings.append(
                "Your loader ran as it is: backend, sampler and batch_size don't apply to it. "
                "data.rebuild=true gives a DataLoader the backend's settings."
            )

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        self._inner.take_arrivals()  # they were read while the target was built, or never used
        self._inner.started.clear()
        self._inner_epoch = None
        with user_code(), self._inner:
            self.epoch_setting.begin(number)
            batches = self._iterator()
        record = self._next_record(batches)
        if record is None and self._has_run and self._may_be_spent and self.stateful is None:
            with user_code(), self._inner:
                self.loader = self._target.make_again()
                batches = self._iterator()
            record = self._next_record(batches)
        self._has_run = True
        while record is not None:
            self.traits.sets_epoch = self.epoch_setting.is_called
            if isinstance(self.loader, cycle):
                self.traits.is_cycled = self.traits.is_endless = self.traits.is_stream = True
            yield record
            del record  # or its batch would live on while the next one is made
            record = self._next_record(batches)

    def close(self) -> None:
        self._inner.close()
        self.loader = self.stateful = None
        self._data_loaders.clear()
        self.epoch_setting.close()
        self._target = replace(self._target, value=None)

    def _iterator(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        with usage.stage("main_transform") if self._data_loaders else usage.working("loader"):
            return next(batches, END)

    def _next_record(self, batches: Iterator[Any]) -> BatchRecord | None:
        with user_code(), self._inner:
            batch = self._next_batch(batches)
        if batch is END:
            return None
        arrivals = self._inner.take_arrivals()
        origins = self._origins(batch, arrivals)
        if not self._has_run:
            origins = self._look_inside(arrivals, origins)
        record = self._record_of(origins)
        record.batch = batch
        self._count_samples(record, arrivals, origins)
        record.batch = to_device(batch, self._device)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        record.counters = _total_counters(arrivals)
        record.counters["cost"] = record.counters["samples_read"] = record.samples
        if self._target.probing.inspects_samples and not (
            arrivals and record is arrivals[-1].record
        ):
            record.inner = [arrival.record for arrival in arrivals]
        return record

    def _origins(self, batch: Any, arrivals: list[Arrival]) -> list[Arrival]:
        """Return the DataLoaders' batches that this batch is made of, if that can be shown."""
        return self._inner.provenance.find(batch) if self._inner.provenance else []

    def _look_inside(self, arrivals: list[Arrival], origins: list[Arrival]) -> list[Arrival]:
        """Learn from the first batch which DataLoaders run. Return its origins among them."""
        loaders = list(self._inner.started | {arrival.loader: None for arrival in arrivals})
        origins = [origin for origin in origins if origin.loader in loaders]
        if not origins:  # it does not pass their batches on, so there is nothing to look for
            self._inner.provenance = None
        if loaders and not self._data_loaders:
            usage.drain()  # the batch was timed as a whole, but the probes have timed its parts
            self._describe(loaders, passes_batches_on=bool(origins))
            self.traits.shows_workers = bool(arrivals)  # some iterators can't take a probe
            self.queue_depth += 2  # a wrapper often holds a batch or two itself
        elif self._target.data.rebuild and not loaders:
            raise UnsupportedError(
                f"Only a torch DataLoader can be rebuilt, and this {type(self.loader).__name__} "
                "runs none. Sweep its own settings instead, as in --multirun "
                "+data.args.threads=2,4."
            )
        with user_code():
            for loader in loaders:  # it may have been started while the target was built
                self.epoch_setting.add_loader(loader)
        self.traits.has_set_epoch = self.epoch_setting.may_shuffle
        self.notes.warnings += self.epoch_setting.check(self._target.placement.world_size)
        return origins

    def _describe(self, loaders: Sequence[Any], passes_batches_on: bool) -> None:
        """Fill in the traits and details from the DataLoaders that make the batches."""
        self._data_loaders[:] = loaders
        self.queue_depth = max(map(queue_depth_of, loaders))
        self.traits.workers = max(loader.num_workers for loader in loaders)
        self.traits.shows_workers = True
        details = settings_of(loaders[0])
        if len(loaders) == 1 and passes_batches_on:
            with user_code():
                inner = traits_of(loaders[0])
            inner.pads_last_batch |= self.traits.pads_last_batch
            self.traits = replace(inner, shows_workers=True, parts=self.traits.parts)
        else:
            details["batch_size"] = None
            details["is_stream"] = any(settings_of(loader)["is_stream"] for loader in loaders)
        if len(loaders) > 1:
            details["workers"] = sum(loader.num_workers for loader in loaders)
            details["data_loaders"] = len(loaders)
        self.notes.details |= details | {"samples": self.traits.size}
        self.notes.warnings += self._inner.warnings

    def _record_of(self, origins: list[Arrival]) -> BatchRecord:
        self._follow(origins)
        return _joined(origins, has_indices=not self.traits.is_opaque)

    def _follow(self, origins: list[Arrival]) -> None:
        """Correct the traits when a wrapper goes on to another epoch or dataset within ours."""
        for origin in origins:
            self._inner_epoch = self._inner_epoch or origin.epoch
            if origin.epoch is self._inner_epoch or self.traits.is_opaque:
                continue
            self.traits.is_stream = True  # it may well go round for ever
            if origin.loader.dataset is not self._data_loaders[0].dataset:
                self.traits.size = self.traits.indices = None  # they were the first one's
                self.traits.is_opaque = True
                self.notes.details["samples"] = None

    def _count_samples(
        self, record: BatchRecord, arrivals: list[Arrival], origins: list[Arrival]
    ) -> None:
        """Count by the user's ids, else by what the probes saw, else by the batch's shape."""
        for arrival in arrivals:
            self._recent_sizes.append(arrival.record.collated)
        id_key = self._target.data.id_key
        if id_key and record.batch is not None:
            record.user_ids = ids_at(record.batch, id_key)
            record.samples = len(record.user_ids)
        elif record.collated is not None:
            record.samples = record.collated
            if len(origins) == 1:  # a batch that joins several has no one number of rows
                self._compare_with_batch(record)
            if self._target.data.per_batch:
                record.samples, record.collated = count_samples(record.batch), None
            elif (
                not self._inner_batches_are_disjoint and origins[0].loader is not origins[-1].loader
            ):
                self.notes.details["counted_by"] = "adding up the batches of its DataLoaders"
        else:
            record.samples = self._guess_samples(record.batch)

    def _compare_with_batch(self, record: BatchRecord) -> None:
        """Mark the count as a guess if the collate function seems to unpack or drop samples."""
        if not self._left_to_compare:
            return
        self._left_to_compare -= 1
        given, rows = record.samples, count_samples(record.batch)
        # Packing gives far fewer rows than samples, and putting time first gives more.
        if (rows > 1 and set(self._recent_sizes) == {1}) or given / 2 < rows < given:
            self._left_to_compare = 0
            message = f"The collate function made a batch of {rows} rows from a list of {given}."
            if self._target.data.per_batch:
                message += " The audit goes by what it is given, unless you pass data.id_key."
            else:
                self.notes.details["counted_by"] = "what its collate function is given"
                message += " If the rows are the samples, pass data.id_key or data.per_batch=true."
            self.notes.warnings.append(message)

    def _guess_samples(self, batch: Any) -> int:
        samples = count_samples(batch)
        if samples not in self._recent_sizes or len(self._data_loaders) > 1:
            self.notes.details["counted_by"] = "the batch's first axis"
        return samples


def _joined(origins: Sequence[Arrival], has_indices: bool) -> BatchRecord:
    """Return a record of what the probes saw of these batches together."""
    records = [origin.record for origin in origins]
    if not records:
        return BatchRecord(None)
    first = records[0]
    joined = BatchRecord(None, probed=True, worker=first.worker, collated=first.collated)
    joined.content_hashes, joined.label_hashes = first.content_hashes, first.label_hashes
    joined.indices, joined.reports = first.indices, first.reports
    if len(records) > 1:
        sizes = [record.collated for record in records if record.collated is not None]
        joined.collated = sum(sizes) if len(sizes) == len(records) else None
        indices = [record.indices for record in records if record.indices is not None]
        joined.indices = list(chain(*indices)) if len(indices) == len(records) else None
        for name in ("content_hashes", "label_hashes"):
            values = [getattr(record, name) for record in records]
            is_known = all(value is not None for value in values)
            setattr(joined, name, np.concatenate(values) if is_known else None)
    if not has_indices:  # they mean something only within one dataset
        joined.indices = None
    return joined


def _total_counters(arrivals: Sequence[Arrival]) -> dict[str, int]:
    """Return what this process and the workers have used since the last batch."""
    total = usage.drain()
    for arrival in arrivals:
        for name, amount in arrival.record.counters.items():
            total[name] = total.get(name, 0) + amount
    return total


def adapt_batch_function(target: Target) -> LoaderAdapter | None:
    """Adapt a function that returns one batch for each call, as nanoGPT's `get_batch`."""
    value, data = target.value, target.data
    if data.per_batch is None and not target.gives_batches:
        _refuse_if_ambiguous(target)
    if not data.per_batch:
        return None
    if is_function(value):
        function = value
    elif target.function and (is_array(value) or not _is_dataset_or_loader(value)):
        function = target.function
    else:
        return None
    adapter = IterableAdapter(replace(target, value=BatchFunction(function)))
    adapter.traits.is_endless = adapter.notes.details["is_endless"] = True
    adapter.queue_depth = 1
    return adapter


class BatchFunction:
    """An endless loader that calls a function for each batch."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._function()


def _refuse_if_ambiguous(target: Target) -> None:
    value, name = target.value, target.data.target
    if is_function(value):
        raise InputError(
            f"{name} gives a function. If each call of it returns one batch, pass "
            "data.per_batch=true."
        )
    if target.function is None or not _looks_like_one_batch(value):
        return
    message = (
        f"{name} returned a {type(value).__name__} that looks like one batch. If each call "
        "returns the next batch, pass data.per_batch=true."
    )
    if not isinstance(value, Mapping):
        message += " If it is a list of batches, pass data.per_batch=false."
    raise InputError(message)


def _looks_like_one_batch(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(is_array, value.values()))
    if not isinstance(value, list | tuple) or not any(map(is_array, value[:_MOST_FIELDS])):
        return False
    is_short = 2 <= len(value) <= (_MOST_FIELDS if isinstance(value, tuple) else 3)
    return is_short or not are_alike(value)


def _is_dataset_or_loader(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping) or hasattr(type(value), "num_graphs"):
        return False
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")
