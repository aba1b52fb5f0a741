"""Hooks that find torch's DataLoaders wherever they run.

Every DataLoader makes its batches through one of torch's iterators, whether it is bare, subclassed
or wrapped. Hooks on those give each iterator a probe, and take the probe's record off each batch
before anyone else sees it. So the loader itself, and all code around it, stay as they are.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from harness.adapters.numbering import note_building
from harness.adapters.probe import Probe, install_probe_hook, is_making_batch
from harness.system.torch_internals import IteratorHooks, hook_iterators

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

    def add_part(self, part: Any) -> None:
        """Note the dataset or a sampler of a loader that is being built."""
        return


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


def _add_part(part: Any) -> None:
    if _observer_of_new_loaders is not None:
        _observer_of_new_loaders.add_part(part)


def _probe_for(loader: Any, iterator: Any) -> Probe | None:
    observer = _observer_of(loader)
    return observer.probe_for(loader, iterator) if observer else None


def _new_epoch(loader: Any) -> TakeBatch | None:
    observer = _observer_of(loader)
    return observer.new_epoch(loader) if observer else None


@cache
def _install_hooks() -> None:
    install_probe_hook()
    hook_iterators(IteratorHooks(note_building, _add_part, _start, _probe_for, _new_epoch))
