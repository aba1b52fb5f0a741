"""A target that gives several things, of which `data.pick` chooses one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import is_array
from harness.adapters.target import Target
from harness.loading.batch_tree import named_fields
from harness.system.errors import InputError

_MOST_LISTED = 12
_MOST_RETURNED = 4  # values in a tuple that is a function's results, and not a list of batches
_LOADER_WORDS = ("Loader", "Dataset", "DataModule", "Pipeline", "Prefetch", "Trainer")


def adapt(target: Target) -> LoaderAdapter | None:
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
