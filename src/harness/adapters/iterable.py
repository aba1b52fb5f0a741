"""Any iterable of batches, run as it is."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from harness.adapters.base import BatchRecord, LoaderAdapter, LoaderTraits
from harness.adapters.batch_contents import count_samples, names_at
from harness.adapters.config import CustomConfig
from harness.adapters.probe import Marked
from harness.loading.batchers.sampled import to_device
from harness.loading.plan import Ids
from harness.system import usage
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.user_code import user_code

_ASSUMED_DEPTH = 16
END = object()


class IterableAdapter(LoaderAdapter):
    """`again` makes a new one, for an iterator that is spent after one epoch."""

    def __init__(
        self,
        loader: Any,
        config: CustomConfig,
        device: torch.device,
        again: Callable[[], Any] | None = None,
    ) -> None:
        self.loader, self._config, self._device, self._again = loader, config, device, again
        self._began = False
        self.epoch_setters = epoch_setters(loader) if config.set_epoch else []
        has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.stateful, self.dataset = loader if has_state else None, None
        self.queue_depth = _ASSUMED_DEPTH
        self.steps: int | None = None
        self.traits = LoaderTraits(is_stream=True, opaque=True)
        self.traits.takes_epoch = any(map(_shuffles_by_epoch, epoch_setters(loader)))
        if (wrapped := _wrapped(loader)) is not None:
            self.traits.splits = isinstance(wrapped.sampler, DistributedSampler)
        self.notes = Notes({"loader": type(loader).__name__, "as_is": True, "device": device.type})
        if config.set_epoch and not self.epoch_setters:
            raise InputError(
                "data.set_epoch=true, but neither the loader, its sampler nor its dataset has a "
                "set_epoch. Leave it out."
            )

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        with user_code():
            self.announce(number)
            batches = self._iterator()
        record = self._next(batches)
        if record is None and self._began and self._again and self.stateful is None:
            with user_code():
                self.loader = self._again()
                batches = self._iterator()
            record = self._next(batches)
        self._began = True
        while record is not None:
            yield record
            del record
            record = self._next(batches)

    def announce(self, epoch: int) -> None:
        for own in self.epoch_setters:
            own.set_epoch(epoch)

    def _iterator(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self.loader)
        return batches

    def _take(self, batches: Iterator[Any]) -> Any:
        with usage.working("loader"):
            return next(batches, END)

    def _next(self, batches: Iterator[Any]) -> BatchRecord | None:
        with user_code():
            batch, marks = self._take(batches), None
        if batch is END:
            return None
        if isinstance(batch, Marked):
            batch, marks = batch
        names = (
            names_at(batch, self._config.id_key)
            if self._config.id_key and batch is not None
            else None
        )
        if names is not None:
            samples = len(names)
        elif marks is not None and marks.samples is not None:
            samples = marks.samples
        else:
            samples = count_samples(batch)
            self.notes.details["counted_by"] = "the batch's first axis"
        batch = to_device(batch, self._device)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        used = usage.drain() | (marks.usage if marks else {})
        return BatchRecord(
            batch, samples, used | {"cost": samples, "samples_read": samples}, None, names, marks
        )

    def planned(self, epoch: int, start: int = 0) -> Iterator[Ids] | None:
        return None

    def close(self) -> None:
        self.loader = self.stateful = None


def epoch_setters(loader: Any) -> list[Any]:
    """The loader, if it passes the epoch on itself; else each part of it that takes one."""
    if hasattr(loader, "set_epoch"):
        return [loader]
    loader = loader if (wrapped := _wrapped(loader)) is None else wrapped
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = [getattr(loader, name, None) for name in ("sampler", "dataset", "root")]
    parts += [batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(own): own for own in parts if hasattr(own, "set_epoch")}.values())


def _wrapped(loader: Any) -> Any:
    """The DataLoader inside a prefetcher or its like."""
    attributes = () if isinstance(loader, DataLoader) else getattr(loader, "__dict__", {}).values()
    return next((own for own in attributes if isinstance(own, DataLoader)), None)


def _shuffles_by_epoch(part: Any) -> bool:
    """Libraries' classes have a set_epoch whether they shuffle or not."""
    if not type(part).__module__.startswith(("datasets.", "torchdata.")):
        return bool(getattr(part, "shuffle", True))
    step = getattr(part, "_ex_iterable", None)
    while step is not None and "Shuffled" not in type(step).__name__:
        step = getattr(step, "ex_iterable", None)
    return step is not None
