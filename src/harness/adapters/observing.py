"""Hooks that find torch's DataLoaders wherever they run, and the numbering of a script's loaders.

Every DataLoader makes its batches through one of torch's iterators, whether it is bare, subclassed
or wrapped. Hooks on those give each iterator a probe, and take the probe's record off each batch
before anyone else sees it. So the loader itself, and all code around it, stay as they are.
"""

import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import IterableDataset, get_worker_info

from harness.adapters.config import parse_pick
from harness.adapters.loader_settings import batch_size_of, samplers_of
from harness.adapters.probe import Probe, install_probe_hook, is_making_batch
from harness.system.torch_internals import IteratorHooks, hook_iterators
from harness.system.user_code import is_library

# Is given torch's function for the next batch, which returns a BatchRecord if there is a probe.
# It returns the plain batch.
TakeBatch: TypeAlias = Callable[[Callable[[], Any]], Any]


class LoaderObserver(ABC):
    """Callbacks for a DataLoader's start, probe and epochs."""

    @abstractmethod
    def start(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        """Return `make_iterator()`. Before that call, the loader's settings can be changed."""

    @abstractmethod
    def probe_for(self, loader: Any, iterator: Any) -> Probe | None:
        """Return the probe of a new iterator, which takes the place of its collate function."""

    @abstractmethod
    def new_epoch(self, loader: Any) -> TakeBatch:
        """Return the function through which the loader's next epoch is taken."""


class _Starting(threading.local):
    loader: Any = None  # that an observer is starting on this thread


_starting = _Starting()
_observer_by_loader: WeakKeyDictionary[Any, LoaderObserver] = WeakKeyDictionary()
_observer_of_new_loaders: LoaderObserver | None = None


def observe_new_loaders(observer: LoaderObserver | None) -> LoaderObserver | None:
    """Give this observer each DataLoader that is first iterated from now on, on any thread.

    A loader keeps its observer. This returns the one that it replaces.
    """
    global _observer_of_new_loaders
    _install_hooks()
    previous, _observer_of_new_loaders = _observer_of_new_loaders, observer
    return previous


def hand_over(loader: Any, observer: LoaderObserver) -> None:
    _observer_by_loader[loader] = observer


def stop_observing(observer: LoaderObserver) -> None:
    for loader, its_observer in list(_observer_by_loader.items()):
        if its_observer is observer:
            del _observer_by_loader[loader]


@contextmanager
def outside_any_start() -> Iterator[None]:
    """Let an observer that is inside a loader's `start` iterate that loader afresh."""
    outer, _starting.loader = _starting.loader, None
    try:
        yield
    finally:
        _starting.loader = outer


def _observer_of(loader: Any) -> LoaderObserver | None:
    # A loader inside a dataset is part of that dataset's work.
    is_nested = get_worker_info() is not None or is_making_batch()
    is_builtin = type(loader).__module__.startswith("harness.")
    if is_nested or is_builtin or type(loader).__hash__ is None:
        return None
    if _observer_of_new_loaders is not None:
        _observer_by_loader.setdefault(loader, _observer_of_new_loaders)
    return _observer_by_loader.get(loader)


def _start(loader: Any, make_iterator: Callable[[], Any]) -> Any:
    observer = _observer_of(loader)
    if observer is None or _starting.loader is loader:  # a subclass calls its base class
        return make_iterator()
    outer, _starting.loader = _starting.loader, loader
    try:
        return observer.start(loader, make_iterator)
    finally:
        _starting.loader = outer


def _probe_for(loader: Any, iterator: Any) -> Probe | None:
    observer = _observer_of(loader)
    return observer.probe_for(loader, iterator) if observer else None


def _new_epoch(loader: Any) -> TakeBatch | None:
    observer = _observer_of(loader)
    return observer.new_epoch(loader) if observer else None


@cache
def _install_hooks() -> None:
    install_probe_hook()
    hook_iterators(IteratorHooks(_start, _probe_for, _new_epoch))


@dataclass
class NumberedLoader:
    """One loader of a script. It may be several objects in turn, if the script builds it anew."""

    number: int  # for `data.pick`
    kind: str  # the classes of its dataset and samplers, and its batch size: alike on all ranks
    dataset: str  # the name of its class
    size: int | None
    place: str  # the file and line at which the script first iterated it
    is_evaluation: bool  # gradients were off then
    latest: weakref.ref[Any]  # of the DataLoader objects
    latest_dataset_id: int

    def __str__(self) -> str:
        size = "" if self.size is None else f" of {self.size:,} samples"
        return f"{self.dataset}{size}, at {self.place}"


class LoaderNumbers:
    """Gives each loader its number, and knows which one `pick` means.

    Without a `pick`, that is the first one which is iterated with gradients on.
    """

    def __init__(self, pick: str | None) -> None:
        self.loaders: list[NumberedLoader] = []
        self._pick = parse_pick(pick)

    def find(self, loader: Any) -> NumberedLoader:
        """Return the entry of a DataLoader that is about to be iterated."""
        for known in self.loaders:
            if known.latest() is loader:
                return known
        dataset = loader.dataset
        classes = "/".join(type(part).__name__ for part in (dataset, *samplers_of(loader)))
        kind, size = f"{classes}/{batch_size_of(loader)}", _size_of(dataset)
        for known in self.loaders:
            is_rebuilt = known.latest() is None or known.latest_dataset_id == id(dataset)
            if is_rebuilt and (known.kind, known.size) == (kind, size):
                known.latest, known.latest_dataset_id = weakref.ref(loader), id(dataset)
                return known
        numbered = NumberedLoader(
            number=len(self.loaders),
            kind=kind,
            dataset=type(dataset).__name__,
            size=size,
            place=_place_in_script(),
            is_evaluation=not torch.is_grad_enabled(),
            latest=weakref.ref(loader),
            latest_dataset_id=id(dataset),
        )
        self.loaders.append(numbered)
        return numbered

    def is_picked(self, numbered: NumberedLoader) -> bool:
        if self._pick is not None:
            return self._pick in (numbered.number, numbered.place)
        return numbered is next((each for each in self.loaders if not each.is_evaluation), None)


def _size_of(dataset: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None


def _place_in_script() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "a library"
