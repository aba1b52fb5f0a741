"""Looking into a batch of any make."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from harness.contracts.errors import InputError
from harness.contracts.plan import Ids
from harness.data.custom.fingerprints import as_array, fingerprint

_DEEPEST = 32
_MOST_FIELDS = 3  # a longer list of like things holds samples, and not fields


def columns(batch: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each part of it that may have an entry for each sample, by its key."""
    if (fields := _fields(batch, depth)) is None:
        if getattr(batch, "ndim", 0) or isinstance(batch, list | tuple):
            yield name, batch
    elif depth < _DEEPEST:
        for key, value in fields.items():
            yield from columns(value, f"{name}.{key}" if name else str(key), depth + 1)


def _fields(value: Any, depth: int) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if _holds_fields(value, depth) else None
    is_record = hasattr(value, "__dict__") and not hasattr(value, "shape")
    return vars(value) if is_record else None


def _holds_fields(items: list[Any] | tuple[Any, ...], depth: int) -> bool:
    """As in [images, labels], and unlike a list of strings, of records or of ragged tensors."""
    if not items or not all(
        getattr(own, "ndim", 0) or isinstance(own, Mapping | list | tuple) for own in items
    ):
        return False
    if all(isinstance(own, Mapping) and own.keys() == items[0].keys() for own in items):
        return False
    kinds = {(type(own), getattr(own, "dtype", None), getattr(own, "ndim", None)) for own in items}
    if len(kinds) > 1:
        return True
    if len(set(map(_length, items))) > 1:
        return False
    return isinstance(items, tuple) or (not depth and 1 < len(items) <= _MOST_FIELDS)


def _length(column: Any) -> int:
    return int(column.size(0)) if isinstance(column, torch.Tensor) else len(column)


def count_samples(batch: Any) -> int:
    """The commonest length among its columns; 1 if it has none."""
    lengths = Counter(_length(column) for _, column in columns(batch))
    return lengths.most_common(1)[0][0] if lengths else 1


def row_fingerprints(batch: Any, samples: int) -> Ids:
    own = [_plain(column) for _, column in columns(batch) if _length(column) == samples]
    rows = zip(*own, strict=True) if own else [batch] * samples
    return np.fromiter(map(fingerprint, rows), np.int64)


def whole_numbers(batch: Any, samples: int) -> dict[str, Ids]:
    """Columns that may be ids or labels: each sample's first value, where those are integers."""
    found = {}
    for name, column in columns(batch):
        if samples and _length(column) == samples and not getattr(column, "is_nested", False):
            if isinstance(column, torch.Tensor | np.ndarray) and 0 not in column.shape:
                corner: Any = (slice(None), *[0] * (column.ndim - 1))
                firsts = np.asarray(_plain(column[corner]))
            elif isinstance(column[0], int):
                firsts = np.asarray(column)
            else:
                continue
            if firsts.dtype.kind in "iu" or (
                firsts.dtype.kind == "f" and np.all(np.isfinite(firsts)) and not np.any(firsts % 1)
            ):
                found[name] = firsts.astype(np.int64)
    return found


def _plain(column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column.unbind() if column.is_nested else as_array(column)
    return column


def names_at(batch: Any, key: str) -> Any:
    """An entry for each sample. It is a copy, so that it keeps no batch alive."""
    found = _lookup(batch, key.split("."))
    if found is None:
        present = ", ".join(name or "(the batch itself: use .)" for name, _ in columns(batch))
        raise InputError(f"data.id_key={key} is not in the batch, which has: {present[:400]}.")
    found = _plain(found)
    if isinstance(found, list | tuple):
        return [np.array(_plain(own)) if hasattr(own, "shape") else own for own in found]
    return np.array(found, ndmin=1)


def _lookup(value: Any, path: list[str]) -> Any:
    if not any(path):
        return value
    if isinstance(value, Mapping):
        key: Any = ".".join(path) if ".".join(path) in value else path[0]
        return _lookup(value.get(key), path[key.count(".") + 1 :])
    if isinstance(value, list | tuple) and not hasattr(value, path[0]):
        if path[0].isdecimal():
            return _lookup(value[int(path[0])], path[1:]) if int(path[0]) < len(value) else None
        each = [_lookup(own, path) for own in value]  # a list of samples
        return None if any(own is None for own in each) else each
    return _lookup(getattr(value, path[0], None), path[1:])
