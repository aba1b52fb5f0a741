"""What a user's batch holds: its number of samples, their ids, and hashes that tell them apart."""

import io
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image, ImageFile

from harness.adapters.batch_size import MOST_VIEWS, are_alike, count_samples, length_of, size_votes
from harness.loading.batch_tree import (
    KeyPath,
    is_sequence,
    leaves,
    leaves_of_type,
    named_fields,
    path_name,
)
from harness.loading.plan import Ids
from harness.system.errors import InputError
from harness.system.signal_handlers import suppress_ours

_DEEPEST_SHAPE = 3
_MOST_SHAPES = 32
_HASHED_BLOCKS, _BLOCK_BYTES = 64, 2048
_MOST_FIELDS, _MOST_FIELD_VALUES = 8, 8192  # that may tell samples apart
_SCALARS: set[type] = {int, float, str}
_ARRAY_TYPES = (torch.Tensor, np.ndarray)


def columns(batch: Any, samples: int) -> Iterator[tuple[str, Any]]:
    """Yield the key and value of each part of a batch that has one entry for each sample."""
    return ((name, value) for name, value, is_column in parts(batch, samples) if is_column)


def parts(batch: Any, samples: int) -> Iterator[tuple[str, Any, bool]]:
    """Yield the key and value of each part of a batch, and whether it is a column."""

    def is_list_of_samples(path: KeyPath, value: Any) -> bool:
        if not (is_sequence(value) and len(value) == samples and are_alike(value)):
            return False
        # The batch itself may be a list of as many fields as there are samples.
        return bool(path) or not size_votes(value[0] if value else None, {}).get(samples)

    for path, value in leaves(batch, is_list_of_samples):
        has_rows = bool(getattr(value, "ndim", None)) and length_of(value) == samples
        yield path_name(path), value, has_rows or is_sequence(value)


def is_array(value: Any) -> bool:
    return isinstance(value, _ARRAY_TYPES)


def arrays_in(batch: Any) -> list[Any]:
    """Return the tensors and NumPy arrays in a batch."""
    return leaves_of_type(_ARRAY_TYPES, batch)


def bytes_in(batch: Any) -> int:
    """Return the size of a batch's tensors and arrays, from any library."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves_of_type(object, batch))


def apparent_batch_size(item: Any) -> int | None:
    """Return the number of samples in a dataset's item, if it looks like a batch, or else None.

    It does if all its fields have one length, and they are as a collate function leaves them:
    such as images beside their labels, or rows of tokens.
    """
    fields = named_fields(item)
    if fields is None and isinstance(item, list) and len(item) > MOST_VIEWS and are_alike(item):
        return len(item) if isinstance(item[0], Mapping | tuple) else None
    if fields is None:
        fields = dict(enumerate(item if isinstance(item, list | tuple) else [item]))
    values = list(fields.values())
    if not all(isinstance(v, list) or (is_array(v) and v.ndim) for v in values):
        return None
    lengths = set(map(length_of, values))
    if len(lengths) != 1 or (length := lengths.pop()) < 2:
        return None
    ranks = {_rank(value) for value in values}
    are_token_rows = ranks == {2} and all("int64" in str(getattr(v, "dtype", "")) for v in values)
    return length if are_token_rows or (1 in ranks and len(ranks) > 1) else None


def _rank(value: Any) -> int:
    if isinstance(value, list):
        return 1 + (_rank(value[0]) if value else 0)
    return int(value.ndim) if is_array(value) else 0


def field_shapes(batch: Any) -> dict[str, str]:
    """Return the dtype and shape of each field of a batch, as in {"image": "uint8[32, 3]"}."""

    def is_long_list(value: Any) -> bool:
        return is_sequence(value) and len(value) > MOST_VIEWS and are_alike(value)

    def described(value: Any) -> str:
        if hasattr(value, "dtype") and hasattr(value, "ndim"):
            is_nested = getattr(value, "is_nested", False)
            shape = "nested" if is_nested else ", ".join(map(str, value.shape))
            return f"{str(value.dtype).removeprefix('torch.')}[{shape}]"
        return f"a list of {len(value)}" if is_long_list(value) else type(value).__name__

    fields = leaves(batch, lambda path, value: len(path) >= _DEEPEST_SHAPE or is_long_list(value))
    return {
        path_name(path) or "the batch": described(value) for path, value in fields[:_MOST_SHAPES]
    }


def row_fingerprints(batch: Any, samples: int) -> Ids:
    """Return a hash of each sample's content, taken from the collated batch."""
    values = [_plain(column) for _, column in columns(batch, samples)]
    rows = zip(*values, strict=True) if values else [batch] * samples
    return np.fromiter(map(content_hash, rows), np.int64)


def whole_numbers(batch: Any, samples: int) -> dict[str, Ids]:
    """Return the columns that may be ids or labels: each sample's first value, if an integer."""
    integers = {}
    for name, column in columns(batch, samples):
        if samples and not getattr(column, "is_nested", False):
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
                integers[name] = firsts.astype(np.int64)
    return integers


def _plain(column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return column.unbind() if column.is_nested else as_array(column)
    return rows_of(column)


def rows_of(column: Any) -> Any:
    """Return a column in a form that yields its samples. A pandas table yields its headings."""
    if hasattr(column, "tocsr"):
        rows = column.tocsr()
        return [rows[[number]] for number in range(rows.shape[0])]
    return column.to_dict("records") if hasattr(column, "iterrows") else column


def as_arrays(leaf: Any) -> dict[str, Any] | None:
    """Return all that a pandas object or a SciPy sparse matrix holds, or None for anything else."""
    if hasattr(leaf, "tocsr"):
        matrix = leaf.tocsr(copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        places = {"rows": matrix.indptr, "columns": matrix.indices, "shape": matrix.shape}
        return {"values": matrix.data} | {k: np.asarray(v, np.int64) for k, v in places.items()}
    if hasattr(leaf, "iterrows"):
        return {str(name): column.to_numpy() for name, column in leaf.items()}
    return {"values": leaf.to_numpy()} if hasattr(leaf, "iloc") else None


def ids_at(batch: Any, key: str) -> Any:
    """Return each sample's id at `data.id_key`, as a copy that does not keep the batch alive."""
    ids = _lookup(batch, key.split("."))
    if ids is None:
        present = ", ".join(
            name or "(the batch itself: use .)" for name, _ in columns(batch, count_samples(batch))
        )
        raise InputError(f"data.id_key={key} is not in the batch, which has: {present[:400]}.")
    ids = _plain(ids)
    if isinstance(ids, list | tuple):
        return [np.array(_plain(id_)) if hasattr(id_, "shape") else id_ for id_ in ids]
    return np.array(ids, ndmin=1)


def _lookup(value: Any, path: list[str]) -> Any:
    if not any(path):
        return value
    if isinstance(value, Mapping):
        key: Any = ".".join(path) if ".".join(path) in value else path[0]
        return _lookup(value.get(key), path[key.count(".") + 1 :])
    if isinstance(value, list | tuple) and not hasattr(value, path[0]):
        if path[0].isdecimal():
            return _lookup(value[int(path[0])], path[1:]) if int(path[0]) < len(value) else None
        each = [_lookup(sample, path) for sample in value]  # a list of samples
        return None if any(id_ is None for id_ in each) else each
    return _lookup(getattr(value, path[0], None), path[1:])


def as_array(tensor: torch.Tensor) -> Any:
    plain = tensor.detach().cpu()
    plain = plain.to_dense() if plain.layout != torch.strided and not plain.is_nested else plain
    return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy()


def content_hash(sample: Any) -> int:
    return _digest(map(_content, _leaves(sample)))


def label_hash(sample: Any) -> int:
    """Hash only a sample's single integers and strings, which augmentation mostly leaves alone."""
    return _digest(_content(leaf) for leaf in _leaves(sample) if _is_discrete(leaf))


def quick_hashes(sample: Any) -> list[int] | None:
    """Return hashes of a sample's content and of its labels, or None if part of it is on a GPU.

    They are cheap enough for a real job: of a large array, only evenly spaced blocks are read.
    """
    found = [leaf for _, leaf in leaves(sample, lambda _, value: _is_list_of(_SCALARS, value))]
    if not all(leaf.is_cpu for leaf in found if isinstance(leaf, torch.Tensor)):
        return None
    contents = list(map(_quick_content, found))
    are_labels = (_is_discrete(leaf) or _is_list_of({int, str}, leaf) for leaf in found)
    return [_digest(iter(contents)), _digest(compress(contents, are_labels))]


def field_hashes(sample: Any) -> dict[str, int]:
    """Hash each small field of a sample, under a name such as "text:caption" or "integers:id"."""
    found = leaves(sample, lambda _, value: _is_list_of(_SCALARS, value))
    hashes = {}
    for path, value in found[: 4 * _MOST_FIELDS]:
        if kind := _kind_of_field(value):
            hashes[f"{kind}:{path_name(path)}"] = _field_hash(value)
    return dict(sorted(hashes.items(), key=_field_order)[:_MOST_FIELDS])


def column_hashes(batch: Any, samples: int) -> dict[str, list[int]]:
    """Return the `field_hashes` of each sample, taken from the collated batch."""
    small = {}
    for name, column in columns(batch, samples) if samples else ():
        rows = _plain(column) if _is_small(column[0]) else column
        if kind := _kind_of_field(rows[0]):
            small[f"{kind}:{name}"] = rows
    chosen = sorted(small.items(), key=_field_order)[:_MOST_FIELDS]
    return {name: list(map(_field_hash, rows)) for name, rows in chosen}


def _field_order(field: tuple[str, Any]) -> tuple[bool, bool]:
    return not field[0].startswith("text:__"), field[0].startswith("floats:")


def _is_small(value: Any) -> bool:
    if getattr(value, "is_nested", False):
        return False
    return not is_array(value) or math.prod(value.shape) <= _MOST_FIELD_VALUES


def _kind_of_field(value: Any) -> str | None:
    """Return "text", "integers" or "floats", or None for what is large, on a GPU or unknown."""
    if type(value) is list and value:
        value = value[0]
    if isinstance(value, str):
        return "text"
    if not _is_small(value) or not getattr(value, "is_cpu", True):
        return None
    if is_array(value):  # bytes are pixels, which augmentation changes as it does floats
        return "integers" if re.search(r"int(16|32|64)", str(value.dtype)) else "floats"
    if isinstance(value, numbers.Real):
        return "integers" if isinstance(value, numbers.Integral) else "floats"
    return None


def _field_hash(value: Any) -> int:
    """Hash a field. A single integer stands for itself, so that a counter can be recognised."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        value = as_array(value)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, numbers.Integral) and 0 <= int(value) < 2**63:
        return int(value)
    return _digest(iter([_quick_content(value)]))


def _is_list_of(types: set[type], value: Any) -> bool:
    return type(value) is list and types.issuperset(map(type, value))


def _quick_content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        if leaf.is_nested:
            return b"".join(map(_quick_content, leaf.unbind()))
        leaf = as_array(leaf)
    if not isinstance(leaf, np.ndarray) or leaf.nbytes <= _HASHED_BLOCKS * _BLOCK_BYTES:
        return _content(leaf)
    values = leaf.ravel("K")  # in the order of memory, so that a transposed image is not copied
    rows = values[: len(values) // _HASHED_BLOCKS * _HASHED_BLOCKS].reshape(_HASHED_BLOCKS, -1)
    return _content(rows[:, : max(1, _BLOCK_BYTES // values.itemsize)] if rows.size else values)


def _digest(parts: Iterator[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"\0".join(parts)) >> 1  # never negative, so never padding


def _leaves(sample: Any) -> Iterator[Any]:
    for _, leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor) and leaf.is_nested:
            yield from leaf.unbind()
        else:
            yield leaf


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        leaf = as_array(leaf)
    elif isinstance(leaf, ImageFile.ImageFile) and _is_lazy(leaf):
        return _pixels_of_lazy(leaf)
    if hasattr(type(leaf), "__array_interface__"):
        array = np.asarray(leaf)
        # The text of a long array or table leaves its middle out.
        return ascii(array.tolist()).encode() if array.dtype == object else array.tobytes()
    if hasattr(leaf, "shape") and (arrays := as_arrays(leaf)) is not None:
        return b"".join(map(_content, arrays.values()))
    return leaf if isinstance(leaf, bytes) else ascii(leaf).encode()


def _is_lazy(image: Any) -> bool:
    pixels = vars(image).get("_im", vars(image).get("im"))  # its name depends on Pillow's version
    return pixels is None or bool(image.tile)


def _pixels_of_lazy(image: Any) -> bytes:
    """Decode a copy of the image's file. Loading the image itself would disable its `draft`."""
    content = ascii((image.filename, image.size)).encode()
    # The file may be closed or damaged, and that is for the user's code to find.
    with suppress_ours(AttributeError, OSError, ValueError):
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        with Image.open(io.BytesIO(content)) as twin:
            twin.seek(image.tell())
            return np.asarray(twin).tobytes()
    return content


def _is_discrete(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() == 1 and not leaf.is_floating_point()
    return isinstance(leaf, numbers.Integral | str)
