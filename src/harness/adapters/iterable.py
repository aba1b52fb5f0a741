"""The adapter of any iterable of batches, on which those of particular libraries build."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from harness.adapters.base import LoaderAdapter, LoaderTraits
from harness.adapters.batch_contents import count_samples, ids_at
from harness.adapters.epochs import epoch_setters, shuffles_by_epoch, wrapped_loader
from harness.adapters.rebuild import apply_backend
from harness.adapters.target import Target
from harness.loading.assembly import choose_device
from harness.loading.batchers.sampled import to_device
from harness.loading.record import BatchRecord
from harness.system import usage
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.user_code import user_code

_ASSUMED_QUEUE_DEPTH = 16
END = object()  # what `_next_batch` gives at the end of an epoch; None may be a batch


def adapt(target: Target) -> LoaderAdapter | None:
    if not hasattr(target.value, "__iter__") or isinstance(target.value, str | bytes | Mapping):
        return None
    return IterableAdapter(target)


class IterableAdapter(LoaderAdapter):
    """Runs a user's loader, and learns what it can from the batches alone.

    `as_is` is False for a loader that the harness built around a user's dataset.
    """

    _may_be_spent = True  # an empty later epoch may mean an iterator that can be read only once

    def __init__(self, target: Target, as_is: bool = True) -> None:
        self.loader = loader = target.value
        self._target = target
        self._device = choose_device(target.config, target.placement)
        self._has_run = False
        self.queue_depth = _ASSUMED_QUEUE_DEPTH
        details = {"loader": type(loader).__name__, "as_is": as_is, "device": self._device.type}
        self.notes = Notes(details)
        if as_is:
            self._apply_settings()
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            self.stateful = loader

        setters = epoch_setters(loader)
        if target.data.set_epoch and not setters:
            raise InputError(
                "data.set_epoch=true, but neither the loader, its sampler nor its dataset has a "
                "set_epoch. Leave it out."
            )
        self.call_set_epoch_on(setters if target.data.set_epoch else [])
        self.traits = LoaderTraits(
            is_stream=True,
            is_opaque=True,
            is_sharded=isinstance(
                getattr(wrapped_loader(loader), "sampler", None), DistributedSampler
            ),
            has_set_epoch=any(map(shuffles_by_epoch, setters)),
        )

    def _apply_settings(self) -> None:
        """Apply `data.rebuild`, and object to the settings that a ready loader would ignore."""
        config, data = self._target.config, self._target.data
        if data.collate:
            raise InputError("data.collate is for a dataset. A ready loader keeps its own.")
        if data.rebuild:
            apply_backend(self.loader, config, self._target.placement)
        elif config.backend.workers is not None or config.backend.name != "torch_loader":
            self.notes.warnings.append(
                "Your loader ran as it is: backend, sampler and batch_size don't apply to it. "
                "data.rebuild=true gives a DataLoader the backend's settings."
            )

    def call_set_epoch_on(self, setters: list[Any]) -> None:
        """Choose the objects whose `set_epoch` is called before each epoch."""
        self._epoch_setters = setters
        self.sets_epoch = bool(setters)

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        with user_code():
            self._set_epoch(number)
            batches = self._iterator()
        record = self._next_record(batches)
        if record is None and self._has_run and self._may_be_spent and self.stateful is None:
            with user_code():
                self.loader = self._target.make_again()
                batches = self._iterator()
            record = self._next_record(batches)
        self._has_run = True
        while record is not None:
            yield record
            del record  # or its batch would live on while the next one is made
            record = self._next_record(batches)

    def close(self) -> None:
        self.loader = self.stateful = None
        self._target = replace(self._target, value=None)

    def _set_epoch(self, epoch: int) -> None:
        for setter in self._epoch_setters:
            setter.set_epoch(epoch)

    def _iterator(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _next_batch(self, batches: Iterator[Any]) -> Any:
        with usage.working("loader"):
            return next(batches, END)

    def _next_record(self, batches: Iterator[Any]) -> BatchRecord | None:
        with user_code():
            batch = self._next_batch(batches)
        if batch is END:
            return None
        record = batch if isinstance(batch, BatchRecord) else BatchRecord(batch)
        self._count_samples(record)
        record.batch = to_device(record.batch, self._device)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        counted = {"cost": record.samples, "samples_read": record.samples}
        record.counters = usage.drain() | record.counters | counted
        return record

    def _count_samples(self, record: BatchRecord) -> None:
        """Count by the user's ids, else by what the probe saw, else by the batch's shape."""
        id_key = self._target.data.id_key
        if id_key and record.batch is not None:
            record.user_ids = ids_at(record.batch, id_key)
            record.samples = len(record.user_ids)
        elif record.collated is not None:
            record.samples = record.collated
        else:
            record.samples = count_samples(record.batch)
            self.notes.details["counted_by"] = "the batch's first axis"
