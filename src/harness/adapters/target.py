"""The user's object that `data.target` names."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.utils.data import default_collate

from harness.adapters.base import LoaderAdapter
from harness.adapters.config import CustomConfig
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError
from harness.system.placement import Placement
from harness.system.user_code import find, user_code


@dataclass(frozen=True)
class Target:
    """A user's object, with all that an adapter needs in order to run it."""

    value: Any
    config: LoaderConfig
    data: CustomConfig
    placement: Placement
    inspect_samples: bool  # hash every sample and watch the workers, which only an audit can afford
    make_again: Callable[[], Any]  # for an iterator that is spent after one epoch
    choose_adapter: Callable[["Target"], LoaderAdapter]
    gives_batches: bool = False  # it is known to be a loader, even if it looks like a dataset

    def adapt_loader(self, loader: Any) -> LoaderAdapter:
        """Return the adapter of a loader that was taken out of this object, or built around it."""
        return self.choose_adapter(replace(self, value=loader, gives_batches=True))

    def package_of_base(self, class_name: str) -> str | None:
        """Return the package of the object's base class of this name, if it has one.

        This recognises a library's objects without the time that importing it would take.
        """
        bases = (base for base in type(self.value).__mro__[::-1] if base.__name__ == class_name)
        return next((base.__module__.partition(".")[0] for base in bases), None)


def target_factory(config: CustomConfig, rank: int, world_size: int) -> Callable[[], Any]:
    """Return a function that gives the target's value, calling a callable target each time."""
    with _reusing_process_group():
        target = find("data.target", str(config.target), afresh=True)
    holds_data = hasattr(target, "__iter__") or hasattr(target, "__getitem__")
    if not callable(target) or (holds_data and not inspect.isclass(target)):
        if config.args:
            raise InputError(f"data.args needs a callable, and {config.target} is none.")
        return lambda: target
    parameters = inspect.signature(target).parameters
    place = {"rank": rank, "world_size": world_size}
    arguments = {name: value for name, value in place.items() if name in parameters} | config.args
    try:
        inspect.signature(target, follow_wrapped=False).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"data.target={config.target} takes ({', '.join(parameters)}): {error}. "
            "Pass each argument as +data.args.NAME=VALUE."
        ) from None
    return partial(_call, target, arguments)


def collate_function(config: CustomConfig) -> Callable[[Any], Any]:
    """Return the function that `data.collate` names, or else torch's default."""
    collate: Any = find("data.collate", config.collate) if config.collate else default_collate
    if not callable(collate):
        raise InputError(f"data.collate={config.collate} is not callable. Name a function.")
    return collate  # type: ignore[no-any-return]


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    with _reusing_process_group(), user_code():
        return function(**arguments)


def _reusing_process_group() -> Any:
    """Let code that starts the process group itself find the trial's group already there."""
    start = dist.init_process_group

    def start_once(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            start(*args, **kwargs)

    return patch.object(dist, "init_process_group", start_once)
