"""The adapter of a function that returns one batch for each call, as nanoGPT's `get_batch`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import are_alike, is_array
from harness.adapters.iterable import IterableAdapter
from harness.adapters.target import Target, is_function
from harness.system.errors import InputError

_MOST_FIELDS = 4  # a longer sequence of like arrays is a list of batches


def adapt(target: Target) -> LoaderAdapter | None:
    value, data = target.value, target.data
    if data.per_batch is None and not target.gives_batches:
        _refuse_if_ambiguous(target)
    if not data.per_batch:
        return None
    if is_function(value):
        function = value
    elif target.function and (is_array(value) or not _is_dataset_or_loader(value)):
        function = target.function
    else:
        return None
    adapter = IterableAdapter(replace(target, value=BatchFunction(function)))
    adapter.traits.is_endless = adapter.notes.details["is_endless"] = True
    adapter.queue_depth = 1
    return adapter


class BatchFunction:
    """An endless loader that calls a function for each batch."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._function()


def _refuse_if_ambiguous(target: Target) -> None:
    value, name = target.value, target.data.target
    if is_function(value):
        raise InputError(
            f"{name} gives a function. If each call of it returns one batch, pass "
            "data.per_batch=true."
        )
    if target.function is None or not _looks_like_one_batch(value):
        return
    message = (
        f"{name} returned a {type(value).__name__} that looks like one batch. If each call "
        "returns the next batch, pass data.per_batch=true."
    )
    if not isinstance(value, Mapping):
        message += " If it is a list of batches, pass data.per_batch=false."
    raise InputError(message)


def _looks_like_one_batch(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(is_array, value.values()))
    if not isinstance(value, list | tuple) or not any(map(is_array, value[:_MOST_FIELDS])):
        return False
    is_short = 2 <= len(value) <= (_MOST_FIELDS if isinstance(value, tuple) else 3)
    return is_short or not are_alike(value)


def _is_dataset_or_loader(value: Any) -> bool:
    if isinstance(value, list | tuple | Mapping) or hasattr(type(value), "num_graphs"):
        return False
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")
