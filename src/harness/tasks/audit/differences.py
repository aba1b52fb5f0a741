"""Comparing two batches, or two samples, field by field."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.adapters.batch_contents import as_array, as_arrays, content_hash, is_array
from harness.loading.batch_tree import KeyPath, is_sequence, leaves, path_name

_TOLERANCE = 1e-5  # another order of operations changes a float's last digits
_MOST_SHOWN = 6  # values of an array, in a message
INCOMPARABLE = "\0incomparable"  # stands for a value whose content can't be seen


class Difference(NamedTuple):
    """How one field differs."""

    what: str  # such as "it is 3 against 4"
    gap: float | None = None  # the greatest, if the field holds numbers


class Hashed(NamedTuple):
    """What remains of a field for which there was no room."""

    content: int


def fields_of(value: Any, name: str = "", unnamed: str = "the sample") -> dict[str, Any]:
    """Return the leaves of a batch or sample by their paths, which start with `name`.

    Numbers, tensors and images become NumPy arrays. They are copies, and so keep no batch alive.
    """
    fields: dict[str, Any] = {}
    for path, leaf in leaves(value, _is_vector):
        plain = as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf
        is_numeric = isinstance(plain, int | float) or hasattr(plain, "__array_interface__")
        key = path_name((name, *path) if name else path) or unnamed
        if (arrays := as_arrays(plain)) is not None:
            fields |= {f"{key}.{part}": np.array(array) for part, array in arrays.items()}
        elif is_numeric or is_sequence(plain):
            fields[key] = np.array(plain)
        else:
            fields[key] = plain if _text_tells_all(plain) else INCOMPARABLE
    return fields


def _text_tells_all(value: Any) -> bool:
    """Say whether two such values are equal just when their text is."""
    if isinstance(value, str | bytes):
        return True
    text = ascii(value)
    return "..." not in text and " at 0x" not in text and not hasattr(value, "shape")


def _is_vector(path: KeyPath, container: Any) -> bool:
    return is_sequence(container) and all(isinstance(item, int | float) for item in container)


def compare_fields(
    first: Mapping[str, Any], second: Mapping[str, Any], may_be_padded: bool
) -> dict[str, Difference | None]:
    """Return how each field differs, with None for one that is equal."""
    differences: dict[str, Difference | None] = {}
    for name in {**first, **second}:
        if name in first and name in second:
            differences[name] = difference(first[name], second[name], may_be_padded)
        else:
            side = "first" if name in first else "second"
            differences[name] = Difference(f"it is only in the {side}")
    return differences


def hash_of(value: Any) -> int:
    return value.content if isinstance(value, Hashed) else content_hash(value)


def difference(
    first: Any, second: Any, may_be_padded: bool = False, tolerance: float = _TOLERANCE
) -> Difference | None:
    """Return how two values differ, or None if they are equal.

    `may_be_padded` lets a sequence be longer on one side. `tolerance` applies only to floats.
    """
    if isinstance(first, Hashed) or isinstance(second, Hashed):
        return None if hash_of(first) == hash_of(second) else Difference("its content differs")
    if not all(is_array(value) and value.dtype.kind in "biuf" for value in (first, second)):
        is_text = not (is_array(first) or is_array(second))  # a path equals its text
        is_equal = hash_of(first) == hash_of(second) or (is_text and str(first) == str(second))
        return None if is_equal else Difference(f"it is {_shown(first)} against {_shown(second)}")
    if may_be_padded:
        first, second = _without_padding(first, second)
    if first.shape != second.shape:
        return Difference(f"its shape is {list(first.shape)} against {list(second.shape)}")
    floats = [value.dtype for value in (first, second) if value.dtype.kind == "f"]
    if floats:
        tolerance = max(tolerance, *(4 * float(np.finfo(dtype).eps) for dtype in floats))
        is_close = np.isclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        is_close = first == second
    if np.all(is_close):
        return None
    gaps = np.abs(first.astype(np.float64) - second.astype(np.float64))
    gap = float(np.max(gaps, where=np.isfinite(gaps), initial=0))
    if first.size <= _MOST_SHOWN:
        return Difference(f"it is {_shown(first)} against {_shown(second)}", gap)
    share = 1 - np.mean(is_close)
    return Difference(f"{share:.0%} of its values differ, by up to {gap:.3g}", gap)


def _without_padding(first: Any, second: Any) -> tuple[Any, Any]:
    """Cut the longer of two sequences to the other's length, if one value fills its excess."""
    if not first.ndim or first.ndim != second.ndim or len(first) == len(second):
        return first, second
    longer, length = max(first, second, key=len), min(len(first), len(second))
    cut = len(longer) - length
    for kept, excess in ((longer[:length], longer[length:]), (longer[cut:], longer[:cut])):
        pair = (kept, second) if longer is first else (first, kept)
        if excess.size and np.all(excess == excess.flat[0]) and not difference(*pair):
            return pair
    return first, second


def _shown(value: Any) -> str:
    if is_array(value) and value.dtype.kind == "f":
        return str(np.array2string(value, formatter={"float_kind": "{:.6g}".format}))[:60]
    return (str(value.tolist()) if is_array(value) else repr(value))[:60]
