"""Taking over a training script's process at the first iteration of one of its DataLoaders.

The script never gets control back. Unwinding it would run its `finally` blocks, which may close
the loader's files or save an untrained model. Every trial then uses that one loader object, which
is first put back as the script had built it.
"""

import itertools
import linecache
import random
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial, reduce, wraps
from inspect import getattr_static
from types import FrameType, FunctionType
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from harness.adapters.loader_settings import epoch_setters, samplers_of
from harness.adapters.numbering import BuiltLoader, LoaderNumbers, NumberedLoader
from harness.adapters.observing import (
    LoaderObserver,
    TakeBatch,
    hand_over,
    observe_new_loaders,
    outside_any_start,
    stop_observing,
)
from harness.system.torch_internals import held_iterators, stop_workers
from harness.system.user_code import is_library

_PART_NAMES = ("dataset", "sampler", "batch_sampler")  # whose values need not be torch's classes
_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict)
_CachedFunction = type(cache(int))
_MOST_ITEMS = 2_000_000  # a longer container is not restored, since its copy would be too large
_MOST_ENTERED = 1000  # a longer one is taken for records, which hold no state of their own
_MOST_OBJECTS = 200_000
_CYCLE_CALL = re.compile(r"([\w.]*cycle)\(\s*(?:iter\(|enumerate\()?([\w.]+)(\(?)")


@dataclass(frozen=True)
class ScriptLoader:
    """The loader at which a script was stopped."""

    loader: Any
    numbered: NumberedLoader
    has_others: bool  # the script has built other loaders too
    sets_epoch: bool  # the script tells its sampler or its dataset the epoch
    snapshot: "_Snapshot"
    built: list[BuiltLoader]  # this one, and then the others that the script holds
    sets_epoch_elsewhere: bool  # it names a set_epoch, which is on no part of the loader
    is_cycled: bool  # the line that iterates it gives it to itertools.cycle
    takes_one_batch: bool  # that line has next(iter(...)), which may be a look or the loop itself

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
    on_found: Callable[[], None],
    on_taken: Callable[[], NoReturn],
) -> None:
    """Call `on_taken` in place of the first iteration of the loader that `pick` means.

    Earlier loaders run as usual. At each, `on_passed` is given those seen so far.
    `on_found` comes before the loader's state is recorded.
    """
    observe_new_loaders(_Finder(LoaderNumbers(pick), on_passed, on_found, on_taken))


class _Finder(LoaderObserver):
    def __init__(
        self,
        numbers: LoaderNumbers,
        on_passed: Callable[[list[NumberedLoader]], None],
        on_found: Callable[[], None],
        on_taken: Callable[[], NoReturn],
    ) -> None:
        self._on_found = on_found
        self._numbers, self._on_passed, self._on_taken = numbers, on_passed, on_taken
        self._told_epoch: list[Any] = []  # samplers and datasets
        self._patches, self._patched = ExitStack(), set[type]()
        self._note_set_epoch(DistributedSampler)

    def add_part(self, part: Any) -> None:
        self._note_set_epoch(type(part))
        self._note_set_epoch(type(getattr_static(part, "sampler", None)))

    def _note_set_epoch(self, cls: type) -> None:
        """Note each object of this class whose `set_epoch` the script calls from now on."""
        owner = next((base for base in cls.__mro__ if "set_epoch" in vars(base)), cls)
        set_epoch = vars(owner).get("set_epoch")
        if owner in self._patched or not isinstance(set_epoch, FunctionType):
            return

        @wraps(set_epoch)
        def note_epoch(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._told_epoch.append(part)
            return set_epoch(part, *args, **kwargs)

        self._patched.add(owner)
        self._patches.enter_context(patch.object(owner, "set_epoch", note_epoch))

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
        self._on_found()
        self._patches.close()
        observe_new_loaders(None)
        stop_observing(self)
        samplers = [sampler for sampler in samplers_of(loader) if hasattr(sampler, "set_epoch")]
        # A script that tells only its dataset has forgotten its sampler, and that must show.
        parts = samplers or [loader.dataset]
        sets_epoch = any(part is told for part in parts for told in self._told_epoch)
        # Lightning calls set_epoch only after it has begun to iterate.
        sets_epoch |= bool(samplers) and _is_in_lightnings_loop()
        for name in held_iterators(loader):
            stop_workers(vars(loader)[name])
        outermost = _outermost(loader)
        _rewind(outermost)
        has_others = len(self._numbers.loaders) > 1 or self._numbers.has_unused_loader()
        frames = [frame for frame in _callers() if not is_library(frame.f_code.co_filename)]
        names_set_epoch = any("set_epoch" in frame.f_code.co_names for frame in frames)
        _taken = ScriptLoader(
            outermost,
            numbered,
            has_others,
            sets_epoch,
            _Snapshot(outermost),
            self._numbers.built_with(loader),
            sets_epoch_elsewhere=names_set_epoch and not epoch_setters(outermost),
            is_cycled=bool(frames) and _gives_to_cycle(frames[0], outermost),
            takes_one_batch=bool(frames) and "next(iter(" in _line_of(frames[0]),
        )
        with outside_any_start():
            self._on_taken()

    def probe_for(self, loader: Any, iterator: Any) -> None:
        return None

    def new_epoch(self, loader: Any) -> TakeBatch:
        return lambda next_batch: next_batch()


class _Snapshot:
    """The state of a loader and of the user's objects behind it, to be put back between trials.

    Without this, a trial with no workers would leave a warm cache or an open file in the dataset,
    and the next trial's workers would inherit it. It covers datasets, samplers, instances of the
    user's own classes, and those classes with their modules' globals. All are restored in place
    and not copied, since a `worker_init_fn` may refer to them.
    """

    def __init__(self, loader: Any) -> None:
        self.data_loaders: list[Any] = []
        self._restorers: list[Callable[[], Any]] = []
        self._pending, seen = deque([(loader, True)]), set[int]()
        while self._pending and len(seen) < _MOST_OBJECTS:
            value, is_part = self._pending.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                self._add(value, is_part)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def _add(self, value: Any, is_part: bool) -> None:
        kind, remember = type(value), self._restorers.append
        if kind in _CONTAINERS:
            if len(value) <= _MOST_ITEMS:
                remember(partial(_refill, value, value.copy()))
            if len(value) <= _MOST_ENTERED:
                items = value.values() if isinstance(value, dict) else value
                self._pending += ((item, False) for item in list(items))
        elif kind in (torch.Generator, np.random.RandomState):
            remember(partial(value.set_state, value.get_state()))
        elif kind is np.random.Generator:
            remember(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif kind is random.Random:
            remember(partial(value.setstate, value.getstate()))
        elif kind is _CachedFunction:
            if not value.cache_info().currsize and _is_users(value):
                remember(value.cache_clear)
        elif issubclass(kind, type):
            if _is_users(value):
                self._add_class(value)
        elif is_part or _is_users(kind) or issubclass(kind, DataLoader | Dataset | Sampler):
            if issubclass(kind, DataLoader):
                self.data_loaders.append(value)
            self._pending += ((base, False) for base in kind.__mro__)
            if attributes := getattr(value, "__dict__", None):
                remember(partial(_rebind, attributes, attributes.copy()))
                self._pending += ((each, name in _PART_NAMES) for name, each in attributes.items())

    def _add_class(self, cls: type) -> None:
        for name, value in vars(cls).items():
            if value is None and not name.startswith("__"):  # such as a handle, not yet opened
                self._restorers.append(partial(setattr, cls, name, None))
            self._pending.append((value, False))
        names = vars(sys.modules[cls.__module__])
        unset = {name: None for name, value in names.items() if value is None}
        self._restorers.append(partial(names.update, unset))
        own = [value for name, value in names.items() if not name.startswith("__")]
        self._pending += ((value, False) for value in own)


def _is_users(definition: Any) -> bool:
    """Say whether a class or function is defined in the user's code, and not in a library."""
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return file is not None and not is_library(file)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _rebind(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Restore an object's attributes. None is ever missing, since a thread may be using it."""
    for name in attributes.keys() - earlier.keys():
        del attributes[name]
    attributes.update(earlier)


def _rewind(loader: Any) -> None:
    """Forget where a resumed script meant to go on, so that each trial gets whole epochs."""
    for part in (loader, getattr(loader, "base_dataloader", None), *samplers_of(loader)):
        attributes = getattr(part, "__dict__", {})
        if "next_iter_state" in attributes:  # torchdata's
            attributes["next_iter_state"] = None
        if "skip_batches" in attributes:  # accelerate's
            attributes["skip_batches"] = 0


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _line_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]


def _gives_to_cycle(frame: FrameType, loader: Any) -> bool:
    """Say whether a frame's present line calls itertools.cycle on this loader, or on a new one."""
    names = {**frame.f_globals, **frame.f_locals}

    def value_of(dotted: str) -> Any:
        first, *attributes = dotted.split(".")
        with suppress(KeyError, AttributeError):
            return reduce(getattr_static, attributes, names[first])
        return None

    return any(
        value_of(function) is itertools.cycle and (is_call or value_of(argument) is loader)
        for function, argument, is_call in _CYCLE_CALL.findall(_line_of(frame))
    )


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
