"""Every use of a private part of torch, so that a change in torch is mended in one place."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from harness.system.placement import Placement

__all__ = ["pin_memory"]


def stop_workers(iterator: Any) -> None:
    """Stop the workers of a DataLoader's iterator, if it has any. There is no public way."""
    if shutdown := getattr(iterator, "_shutdown_workers", None):
        shutdown()


def wrap_dropping(iterator: Any, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Have `wrapper` stop the iterator's workers, if it has any, when the script lets go of it."""
    if isinstance(iterator, _MultiProcessingDataLoaderIter):
        _hook_dropping()
        vars(iterator)["_harness_drop"] = wrapper


@cache
def _hook_dropping() -> None:
    base: Any = _MultiProcessingDataLoaderIter
    drop = base.__del__

    def hooked(iterator: Any) -> None:
        if wrapper := iterator.__dict__.get("_harness_drop"):
            wrapper(lambda: drop(iterator))
        else:
            drop(iterator)

    base.__del__ = hooked


def held_iterators(loader: Any) -> list[str]:
    """Return the attributes in which a DataLoader's subclass keeps an iterator of its own."""
    return [
        name
        for name, value in vars(loader).items()
        if isinstance(value, _BaseDataLoaderIter) and name != "_iterator"
    ]


def index_sampler(loader: Any) -> Iterable[Any]:
    """Return the sampler that gives a DataLoader the indices of each batch."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def set_loader_attributes(loader: Any, **attributes: Any) -> None:
    """Change a DataLoader in place, past its guard against changes after construction."""
    vars(loader).update(attributes)


def wrap_fetchers(wrapper: Callable[[Any, Any, bool, Callable[[Any, Any], Any]], Any]) -> None:
    """Send the making of every DataLoader batch in this process through `wrapper`.

    It is given the fetcher, the sampler's index, whether the dataset is map-style, and torch's
    `fetch(fetcher, index)`. A fetcher has `dataset`, `collate_fn` and `auto_collation`.
    """

    def wrap(fetcher_class: Any, is_map_style: bool) -> None:
        original = fetcher_class.fetch
        fetcher_class.fetch = lambda fetcher, index: wrapper(fetcher, index, is_map_style, original)

    wrap(fetch._MapDatasetFetcher, True)
    wrap(fetch._IterableDatasetFetcher, False)


class IteratorHooks(NamedTuple):
    """The functions that `hook_iterators` calls."""

    # Takes a loader whose constructor is running.
    build: Callable[[Any], None]
    # Takes the dataset, the sampler or the batch sampler that such a loader is given.
    add_part: Callable[[Any], None]
    # Takes a loader and the function that makes its iterator, and returns that iterator.
    start: Callable[[Any, Callable[[], Any]], Any]
    # Takes a loader and its new iterator, and may return another collate function for that.
    collate: Callable[[Any, Any], Callable[[Any], Any] | None]
    # Takes a loader that begins an epoch, and may return a function to wrap each `next` of it.
    new_epoch: Callable[[Any], Callable[[Callable[[], Any]], Any] | None]


def hook_iterators(hooks: IteratorHooks) -> None:
    """Hook every DataLoader and its iterators, those of present and future subclasses included."""
    _hook_starting(DataLoader, hooks.start)
    init_subclass = inspect.getattr_static(DataLoader, "__init_subclass__")  # not yet bound

    def hook_subclass(cls: type, **options: Any) -> None:
        init_subclass.__get__(None, cls)(**options)
        _hook_starting(cls, hooks.start)

    DataLoader.__init_subclass__ = classmethod(hook_subclass)  # type: ignore[assignment, arg-type, method-assign]

    # Not `__init__`: Lightning inspects that, and StatefulDataLoader never calls its base class's.
    set_attribute = DataLoader.__setattr__

    @wraps(set_attribute)
    def hooked_set_attribute(loader: Any, name: str, value: Any) -> None:
        if name == "dataset":
            hooks.build(loader)
        if name in ("dataset", "sampler", "batch_sampler"):
            hooks.add_part(value)
        set_attribute(loader, name, value)

    DataLoader.__setattr__ = hooked_set_attribute  # type: ignore[method-assign, assignment]

    base: Any = _BaseDataLoaderIter
    init, reset, take = base.__init__, base._reset, base.__next__

    def hooked_init(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        init(iterator, loader, *args, **kwargs)
        if _hands_batches_on_untouched(iterator):
            iterator._collate_fn = hooks.collate(loader, iterator) or iterator._collate_fn
        iterator._harness_take = hooks.new_epoch(loader)

    def hooked_reset(iterator: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter and getattr(iterator, "_harness_take", None):
            iterator._harness_take = hooks.new_epoch(loader) or iterator._harness_take
        reset(iterator, loader, first_iter)

    @wraps(take)
    def hooked_next(iterator: Any) -> Any:
        wrapper = iterator.__dict__.get("_harness_take")
        return wrapper(partial(take, iterator)) if wrapper else take(iterator)

    base.__init__, base._reset, base.__next__ = hooked_init, hooked_reset, hooked_next


def _hook_starting(cls: Any, start: Callable[[Any, Callable[[], Any]], Any]) -> None:
    def hook(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def hooked(loader: Any, /, *args: Any, **kwargs: Any) -> Any:
            return start(loader, partial(method, loader, *args, **kwargs))

        return hooked

    # A StatefulDataLoader also makes its iterator when it is asked for its state.
    for name in ("__iter__", "_get_iterator"):
        if callable(method := vars(cls).get(name)):
            setattr(cls, name, hook(method))
    for subclass in cls.__subclasses__():
        _hook_starting(subclass, start)


def _hands_batches_on_untouched(iterator: Any) -> bool:
    """Say whether only torch's code handles an iterator's batches before its `next` returns."""
    names = ("__next__", "_next_data", "_process_data", "_get_data", "_try_get_data")
    return all(_is_torchs(getattr(type(iterator), name, None)) for name in names)


def iterates_as_usual(loader: Any) -> bool:
    """Say whether a DataLoader's batches come straight from torch's or torchdata's iterator."""
    methods = (getattr(type(loader), name, None) for name in ("__iter__", "_get_iterator"))
    return all(map(_is_torchs, methods))


def _is_torchs(method: Any) -> bool:
    return method is None or method.__module__.startswith(("torch.", "torchdata."))


def never_compile(package: str) -> None:
    """Make `torch.compile` leave a package's functions alone, as it does the DataLoader's own."""
    from torch._dynamo import trace_rules  # slow, unless the job has imported it

    trace_rules.add(package)


def fake_backend() -> str:
    """Return the name of a process group backend whose collectives exchange nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 (registers the backend)

    return "fake"


@contextmanager
def fake_process_group(rank: int, world_size: int, cores: int) -> Iterator[Placement]:
    """Set torch's process group and torchrun's variables as they would be on this rank.

    With several ranks, collectives return at once and exchange nothing.
    """
    place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    env = {name: str(value) for name, value in place.items()}
    if sys.platform == "linux":  # a lone rank's group must not listen beyond this machine
        env["GLOO_SOCKET_IFNAME"] = "lo"
    with patch.dict(os.environ, env):
        backend = fake_backend() if world_size > 1 else "gloo"
        dist.init_process_group(backend, rank=rank, world_size=world_size, store=dist.HashStore())
        try:
            yield Placement(rank, world_size, 0, 1, cores)
        finally:
            dist.destroy_process_group()


def gpus_with_context() -> list[int] | None:
    """Return the GPUs on which this process has a CUDA context, or None if torch can't say."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return list(filter(has_context, range(torch.cuda.device_count()))) if has_context else None
