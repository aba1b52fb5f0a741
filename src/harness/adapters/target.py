"""The user's object that `data.target` names, and the part of it that `data.pick` chooses."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.utils.data import default_collate

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import is_array
from harness.adapters.config import CustomConfig
from harness.adapters.inner_loaders import InnerLoaders
from harness.adapters.probe import Probing
from harness.loading.batch_tree import named_fields
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError
from harness.system.placement import Placement
from harness.system.user_code import find, user_code, without_our_arguments

# A function whose one parameter has such a name takes all its settings in it.
_SETTINGS_NAMES = ("args", "cfg", "conf", "config", "flags", "hparams", "opt", "options", "params")
_MOST_LISTED = 12
_MOST_RETURNED = 4  # values in a tuple that is a function's results, and not a list of batches
_LOADER_WORDS = ("Loader", "Dataset", "DataModule", "Pipeline", "Prefetch", "Trainer")


@dataclass(frozen=True)
class Target:
    """A user's object, with all that an adapter needs in order to run it."""

    value: Any
    config: LoaderConfig
    data: CustomConfig
    placement: Placement
    probing: Probing
    inner: InnerLoaders  # observes the DataLoaders that the object runs
    make_again: Callable[[], Any]  # for an iterator that is spent after one epoch
    choose_adapter: Callable[["Target"], LoaderAdapter]
    function: Callable[[], Any] | None = None  # that returned the value, with its arguments
    gives_batches: bool = False  # it is known to be a loader, even if it looks like a dataset

    def adapt_loader(self, loader: Any) -> LoaderAdapter:
        """Return the adapter of a loader that was taken out of this object, or built around it."""
        return self.choose_adapter(replace(self, value=loader, function=None, gives_batches=True))

    def package_of_base(self, class_name: str) -> str | None:
        """Return the package of the object's base class of this name, if it has one.

        This recognises a library's objects without the time that importing it would take.
        """
        bases = (base for base in type(self.value).__mro__[::-1] if base.__name__ == class_name)
        return next((base.__module__.partition(".")[0] for base in bases), None)


class Settings(dict[str, Any]):
    """A dict whose keys are attributes too, so that it can stand in for argparse's `args`."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__({key: _with_attributes(value) for key, value in values.items()})

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"data.args has no `{name}` here. Add it with +data.args.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def _with_attributes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_attributes, value))
    return Settings(value) if isinstance(value, dict) else value


def find_target(config: CustomConfig, rank: int, world_size: int) -> tuple[Any, bool]:
    """Return the object that `data.target` names, and whether it is a function to call.

    A function comes with its arguments bound. Call it through `call_target`.
    """
    with reusing_process_group():
        target = find("data.target", str(config.target), afresh=True)
    if not is_function(target):
        if config.args:
            raise InputError(f"data.args needs a callable, and {config.target} is none.")
        return target, False
    parameters = inspect.signature(target).parameters
    place = {"rank": rank, "world_size": world_size}
    arguments = {name: value for name, value in place.items() if name in parameters}
    others = [parameter for name, parameter in parameters.items() if name not in place]
    takes_settings = len(others) == 1 and others[0].name in _SETTINGS_NAMES
    takes_settings = takes_settings and others[0].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD
    if takes_settings and config.args and others[0].name not in config.args:
        arguments[others[0].name] = _with_attributes(config.args)
    else:
        arguments |= Settings(config.args)
    try:
        inspect.signature(target, follow_wrapped=False).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"{config.target} takes ({', '.join(parameters)}): {error}. "
            "Pass each argument as +data.args.NAME=VALUE."
        ) from None
    return partial(target, **arguments), True


def is_function(value: Any) -> bool:
    """Say whether a value is there to be called, unlike a dataset or a model that also can be."""
    holds_data = any(hasattr(value, name) for name in ("__iter__", "__getitem__", "forward"))
    return inspect.isclass(value) or (callable(value) and not holds_data)


def call_target(function: Callable[[], Any], config: CustomConfig) -> Any:
    with reusing_process_group(), without_our_arguments(str(config.target)), user_code():
        return function()


def collate_function(config: CustomConfig) -> Callable[[Any], Any]:
    """Return the function that `data.collate` names, or else torch's default."""
    collate: Any = find("data.collate", config.collate) if config.collate else default_collate
    if not callable(collate):
        raise InputError(f"data.collate={config.collate} is not callable. Name a function.")
    return collate  # type: ignore[no-any-return]


def reusing_process_group() -> Any:
    """Let code that starts the process group itself find the trial's group already there."""
    start = dist.init_process_group

    def start_once(*args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            start(*args, **kwargs)

    return patch.object(dist, "init_process_group", start_once)


def refuse_several(target: Target) -> LoaderAdapter | None:
    """Refuse a target that gives several things, since none has been chosen."""
    if _holds_loaders(target.value, may_hold_batches=target.data.per_batch is not None):
        choices = _listed(target.value)
        raise InputError(f"{target.data.target} gives several things. Choose one: {choices}.")
    return None


def adapt_picked(target: Target) -> LoaderAdapter:
    value, pick = target.value, str(target.data.pick)
    return target.choose_adapter(
        replace(
            target,
            value=picked(value, pick),
            data=replace(target.data, pick=None),
            make_again=lambda: picked(target.make_again(), pick),
            function=None,
        )
    )


def picked(value: Any, pick: str) -> Any:
    """Return the part of a value at an index or key, or at several that dots join."""
    choices = _choices(value)
    if pick in choices:
        return choices[pick]
    is_index = isinstance(value, list | tuple) and pick.removeprefix("-").isdecimal()
    if is_index and -len(value) <= int(pick) < len(value):
        return value[int(pick)]
    first, _, rest = pick.partition(".")
    if rest and first in choices:
        return picked(choices[first], rest)
    if not choices or _is_loader(value):
        raise InputError(
            f"data.pick={pick}, but there is only a {type(value).__name__} to choose. Leave it out."
        )
    raise InputError(f"data.pick={pick} is not among the choices: {_listed(value)}.")


def loader_names(value: Any) -> list[str]:
    """Return the `data.pick` of each item in lists and dicts, however they are nested."""
    if not isinstance(value, list | tuple | Mapping):
        return [""]
    return [
        f"{key}.{rest}".rstrip(".")
        for key, item in _choices(value).items()
        for rest in loader_names(item)
    ]


def _choices(value: Any) -> dict[str, Any]:
    fields = named_fields(value)
    if fields is None and isinstance(value, list | tuple):
        fields = dict(enumerate(value))
    return {str(key): item for key, item in (fields or {}).items()}


def _listed(value: Any) -> str:
    choices = _choices(value)
    listed = [
        f"data.pick={key} ({type(item).__name__})"
        for key, item in islice(choices.items(), _MOST_LISTED)
    ]
    more = f", and {len(choices) - _MOST_LISTED:,} more" if len(choices) > _MOST_LISTED else ""
    return ", ".join(listed) + more


def _holds_loaders(value: Any, may_hold_batches: bool, depth: int = 0) -> bool:
    """Say whether this is a collection of loaders or datasets, and not one of batches."""
    is_collection = isinstance(value, list | tuple | Mapping)
    if not is_collection and (depth or hasattr(value, "__iter__") or hasattr(value, "__getitem__")):
        return False
    items = list(islice(_choices(value).values(), _MOST_LISTED))
    if any(map(_is_loader, items)):
        return True
    is_results = isinstance(value, Mapping) or (
        isinstance(value, tuple) and len(value) <= _MOST_RETURNED
    )
    if is_results and not depth and not may_hold_batches and all(map(_is_list_of_batches, items)):
        return bool(items)
    return not depth and any(_holds_loaders(item, may_hold_batches, 1) for item in items)


def _is_loader(value: Any) -> bool:
    if isinstance(value, Iterator):
        return True
    if is_array(value) or isinstance(value, Sequence | Mapping | set):
        return False
    if any(word in base.__name__ for base in type(value).__mro__ for word in _LOADER_WORDS):
        return True
    # A batch of a custom class has both methods or neither.
    return hasattr(value, "__iter__") != hasattr(value, "__getitem__")


def _is_list_of_batches(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], list | tuple | Mapping) or len(value) > _MOST_RETURNED
