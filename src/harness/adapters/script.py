"""Taking over a training script's process at the first iteration of one of its DataLoaders.

The script never gets control back. Unwinding it would run its `finally` blocks, which may close
the loader's files or save an untrained model. Every trial then uses that one loader object, which
is first put back as the script had built it.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from harness.adapters.loader_settings import samplers_of
from harness.adapters.observing import (
    LoaderNumbers,
    LoaderObserver,
    NumberedLoader,
    TakeBatch,
    hand_over,
    observe_new_loaders,
    outside_any_start,
    stop_observing,
)
from harness.system.torch_internals import held_iterators, stop_workers

_PART_NAMES = ("dataset", "sampler", "batch_sampler")  # whose values need not be torch's classes
_MOST_ITEMS = 10_000  # a longer list or dict is taken for data, and not for state


@dataclass(frozen=True)
class ScriptLoader:
    """The loader at which a script was stopped."""

    loader: Any
    numbered: NumberedLoader
    sets_epoch: bool  # the script tells its sampler the epoch
    snapshot: "_Snapshot"

    def restored(self, observer: LoaderObserver) -> Any:
        """Return the loader as the script built it, with this observer for its next iterators."""
        self.snapshot.restore()
        for loader in self.snapshot.data_loaders:
            hand_over(loader, observer)
            # Such as timm's MultiEpochsDataLoader, which keeps one iterator for all its epochs.
            for name in held_iterators(loader):
                vars(loader)[name] = DataLoader.__iter__(loader)
        return self.loader


_taken: ScriptLoader | None = None


def taken_loader() -> ScriptLoader | None:
    """Return the loader at which this process was taken over, if it is a script's."""
    return _taken


def take_over_at(
    pick: str | None,
    on_passed: Callable[[list[NumberedLoader]], None],
    on_taken: Callable[[], NoReturn],
) -> None:
    """Call `on_taken` in place of the first iteration of the loader that `pick` means.

    Earlier loaders run as usual. At each, `on_passed` is given those seen so far.
    """
    observe_new_loaders(_Finder(LoaderNumbers(pick), on_passed, on_taken))


class _Finder(LoaderObserver):
    def __init__(
        self,
        numbers: LoaderNumbers,
        on_passed: Callable[[list[NumberedLoader]], None],
        on_taken: Callable[[], NoReturn],
    ) -> None:
        self._numbers, self._on_passed, self._on_taken = numbers, on_passed, on_taken
        self._told_epoch: list[Any] = []  # samplers
        self._patches, set_epoch = ExitStack(), DistributedSampler.set_epoch

        def note_epoch(sampler: Any, epoch: int) -> None:
            self._told_epoch.append(sampler)
            set_epoch(sampler, epoch)

        self._patches.enter_context(patch.object(DistributedSampler, "set_epoch", note_epoch))

    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        numbered = self._numbers.find(loader)
        if not self._numbers.is_picked(numbered):
            self._on_passed(self._numbers.loaders)
            return make_iterator()
        if not _is_being_built(loader):
            self._take(loader, numbered)
        iterate = type(loader).__iter__  # let its constructor finish first

        def take_or_iterate(instance: Any) -> Any:
            return self._take(loader, numbered) if instance is loader else iterate(instance)

        self._patches.enter_context(patch.object(type(loader), "__iter__", take_or_iterate))
        return make_iterator()

    def _take(self, loader: Any, numbered: NumberedLoader) -> NoReturn:
        global _taken
        self._patches.close()
        observe_new_loaders(None)
        stop_observing(self)
        samplers = [sampler for sampler in samplers_of(loader) if hasattr(sampler, "set_epoch")]
        sets_epoch = any(sampler is told for sampler in samplers for told in self._told_epoch)
        # Lightning calls set_epoch only after it has begun to iterate.
        sets_epoch |= bool(samplers) and _is_in_lightnings_loop()
        for name in held_iterators(loader):
            stop_workers(vars(loader)[name])
        outermost = _outermost(loader)
        _taken = ScriptLoader(outermost, numbered, sets_epoch, _Snapshot(outermost))
        with outside_any_start():
            self._on_taken()

    def probe_for(self, loader: Any, iterator: Any) -> None:
        return None

    def new_epoch(self, loader: Any) -> TakeBatch:
        return lambda next_batch: next_batch()


class _Snapshot:
    """The attributes of a loader, its datasets and its samplers, to be put back between trials.

    Without this, a trial with no workers would leave a warm cache or an open file in the dataset,
    and the next trial's workers would inherit it. The objects are restored in place and not
    copied, since a `worker_init_fn` may refer to them.
    """

    def __init__(self, loader: Any) -> None:
        self.data_loaders: list[Any] = []
        self._restorers: list[Callable[[], Any]] = []
        self._seen: set[int] = set()
        self._add(loader, is_part=True)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def _add(self, value: Any, is_part: bool = False) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if type(value) in (list, dict, set):
            if len(value) <= _MOST_ITEMS:
                self._restorers.append(partial(_refill, value, value.copy()))
                for item in value.values() if type(value) is dict else value:
                    if isinstance(item, Dataset | Sampler):
                        self._add(item)
        elif isinstance(value, torch.Generator | np.random.RandomState):
            state: Any = value.get_state()
            self._restorers.append(partial(value.set_state, state))
        elif isinstance(value, np.random.Generator):
            bits = value.bit_generator
            self._restorers.append(partial(setattr, bits, "state", bits.state))
        elif type(value) is random.Random:
            self._restorers.append(partial(value.setstate, value.getstate()))
        elif is_part or isinstance(value, DataLoader | Dataset | Sampler):
            if issubclass(type(value), DataLoader):
                self.data_loaders.append(value)
            if attributes := getattr(value, "__dict__", None):
                self._restorers.append(partial(_refill, attributes, attributes.copy()))
                for name, attribute in attributes.items():
                    self._add(attribute, name in _PART_NAMES)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_being_built(loader: Any) -> bool:
    return any(
        frame.f_code.co_name == "__init__"
        and frame.f_locals.get(frame.f_code.co_varnames[0]) is loader
        for frame in _callers()
    )


def _outermost(loader: Any) -> Any:
    """Return accelerate's wrapper if that is what iterates the loader, since it splits the data."""
    for frame in _callers():
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            if frame.f_code.co_name == "__iter__" and hasattr(wrapper, "base_dataloader"):
                return wrapper
    return loader


def _is_in_lightnings_loop() -> bool:
    return any(str(f.f_globals.get("__name__")).endswith(".loops.fit_loop") for f in _callers())
