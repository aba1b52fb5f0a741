"""Telling which stored sample lies behind each index of a dataset, without reading any.

A sample's *key* is a number that is equal wherever the same file, or the same row of the same data,
is read: through any subset, under any transform, and on any rank. A *source* is a set of samples
whose keys can be compared. All files are one source, and each array, table or opaque dataset is
another. Between different sources nothing is known, since one may be a copy of part of the other.
"""

import os
import re
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache, lru_cache, partial
from numbers import Integral, Real
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

from harness.adapters.batch_contents import quick_hashes
from harness.adapters.dataset_state import names_in
from harness.adapters.hugging_face_internals import is_table_dataset, table_blocks, table_rows
from harness.adapters.index_flow import Read, Steps, are_same_steps, is_frame, reads_of
from harness.adapters.reports import Basis
from harness.loading.plan import Ids
from harness.system.signal_handlers import suppress_ours

_DEEPEST = 12  # of wrappers around wrappers
_MOST_PARTS = 512  # of a ConcatDataset or a table, since each takes time to identify
_LOOKS = 16  # rows or blocks by which a column is judged
_REPEAT_LOOKS = 128
_BLOCK_BYTES, _FILE_BLOCK_BYTES = 512, 1 << 14
_LINKS_BUDGET_S = 5  # for following the symbolic links of one list of files
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.[A-Za-z]\w{0,7}|/[^\n ]{1,1000}")
_SPLIT_NAME = re.compile(r"train|val|test")
_TRANSFORM_NAME = re.compile(r"transform|aug|tfm", re.IGNORECASE)
# Settings that change how a sample is prepared, and not which sample it is.
_PREPARING = re.compile(r"transform|aug|flip|jitter|random|normali[sz]e|download", re.IGNORECASE)
# What two lists may say differently of one sample.
_ANNOTATION = re.compile(
    r".*(label|target|class|weight|split|fold|subset|unnamed).*|_?(ids?|idx|index|indices|ys?)",
    re.IGNORECASE,
)


class Identity(NamedTuple):
    """The keys of a dataset's samples. It keeps only what it needs of the dataset alive."""

    keys_at: Callable[[Ids], Ids]
    sources: frozenset[int]
    basis: Basis
    preparers: tuple[int, ...] = ()  # the `id` of each dataset in it that transforms samples
    # For files: keys from their bytes in the place of their paths, which are equal for copies.
    contents_at: Callable[[Ids], Ids] | None = None
    readers: frozenset[int] = frozenset()  # a hash of each way in which stored rows are read


def identify(dataset: Any, depth: int = 0) -> Identity:
    """Return the keys of a map-style dataset. At worst they tell only its own rows apart."""
    found = None
    if depth < _DEEPEST:
        # A dataset may hold anything, and what can't be understood is opaque.
        with suppress_ours(Exception):
            if found := _look_inside(dataset, depth):
                found.keys_at(spread(len(dataset), 2))
            return _with_preparer(found or _opaque(dataset), dataset)
    return _with_preparer(_opaque(dataset), dataset)


def spread(size: int, most: int = _LOOKS) -> Ids:
    """Return evenly spaced positions, with the first and the last."""
    return np.linspace(0, size - 1, min(size, most)).astype(np.int64)


def _with_preparer(identity: Identity, dataset: Any) -> Identity:
    attributes = getattr(dataset, "__dict__", {}).items()
    if any(_TRANSFORM_NAME.search(name) and callable(value) for name, value in attributes):
        return identity._replace(preparers=(*identity.preparers, id(dataset)))
    return identity


def _look_inside(dataset: Any, depth: int) -> Identity | None:
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is ConcatDataset.__getitem__:
        if len(dataset.datasets) > _MOST_PARTS:
            return None
        parts = [identify(each, depth + 1) for each in dataset.datasets]
        return _joined(parts, dataset.cumulative_sizes)
    if is_table_dataset(dataset):
        return _of_table(dataset)
    reads: list[Read] | None
    if getter is TensorDataset.__getitem__:
        reads = [Read("", tensor, ()) for tensor in dataset.tensors]
    elif _is_column(dataset):
        reads = [Read("", dataset, ())]
    elif (reads := reads_of(dataset)) is None:
        held = getattr(dataset, "__dict__", {}).items()
        columns = [Read(name, value, ()) for name, value in held if _is_column(value)]
        return _of_files(dataset, [each for each in columns if _fits(each, len(dataset))])
    reads = [each for each in reads if _fits(each, len(dataset))]
    inner = [each for each in reads if not _is_column(each.store)]
    if inner and all(each.store is inner[0].store for each in inner):
        passed = _after(inner[0].steps, identify(inner[0].store, depth + 1))
        return _with_reader(passed, dataset, reads) if is_table_dataset(inner[0].store) else passed
    columns = [each for each in reads if _is_column(each.store)]
    if found := _of_files(dataset, columns):
        return found
    if found := _of_stored_rows(columns):
        return _with_reader(found, dataset, reads)
    # A subset of a plain list reads nothing but its indices and that list.
    if columns and (last := columns[-1]).steps and len(reads) <= len(last.steps) + 1:
        return _with_reader(_after(last.steps, _opaque(last.store)), dataset, reads)
    return None


def _with_reader(identity: Identity, dataset: Any, reads: list[Read]) -> Identity:
    """Note how a dataset reads its rows, since another may take a different part of each."""
    kind = type(dataset)
    if kind is TensorDataset:
        return identity._replace(readers=frozenset([_token(dataset.tensors[0].shape[1:])]))
    if kind.__module__.startswith("torch.") or _is_column(dataset):
        return identity
    used = {
        name
        for base in kind.__mro__
        for method, function in vars(base).items()
        if method not in ("__init__", "__len__")
        if isinstance(code := getattr(function, "__code__", None), CodeType)
        for name in names_in(code)
    }
    # An offset only chooses the row, and the keys already follow it.
    offsets = {step for read in reads for step in read.steps if type(step) is int}
    settings = [
        (name, value)
        for name, value in sorted(vars(dataset).items())
        if name in used and not _PREPARING.search(name)
        if _is_scalar(value) or isinstance(value, Enum | slice)
        if not (type(value) is int and value in offsets)
    ]
    return identity._replace(readers=frozenset([_token(kind.__qualname__, settings)]))


def _is_column(value: Any) -> bool:
    is_pandas = type(value).__module__.startswith("pandas")
    is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0
    return type(value) in (list, tuple, range) or is_array or is_pandas


def _fits(read: Read, size: int) -> bool:
    """Say whether a read gives each of a dataset's samples a row of its own."""
    store, first = read.store, (*read.steps, read.store)[0]
    if isinstance(store, Mapping | IterableDataset | str | bytes):
        return False
    with suppress_ours(TypeError, ValueError, LookupError):
        rows = _followed(read.steps, _neighbours(size))
        has_all = type(first) is int or len(first) >= size
        return has_all and rows.max() < len(store) and not _has_many_repeats(rows)
    return False


def _neighbours(size: int) -> Ids:
    """Return positions among which repeats are likely to show."""
    return np.array(sorted({*range(min(size, _REPEAT_LOOKS)), *spread(size, _REPEAT_LOOKS)}))


def _has_many_repeats(values: Ids) -> bool:
    # The first call of np.unique imports numpy.ma, which would delay the job.
    return len(set(values.tolist())) <= 0.6 * len(values)


def _take(column: Any, rows: Ids) -> Sequence[Any]:
    if isinstance(column, torch.Tensor):
        if not column.is_cpu:
            raise TypeError("a tensor on a GPU is never read")
        column = column.detach().numpy()
    if isinstance(column, np.ndarray):
        return list(column[rows].tolist())
    if type(column).__module__.startswith("pandas"):
        return list(column.take(rows).tolist())
    if type(column) not in (list, tuple, range):
        raise TypeError("indexing it would run the user's code")
    if len(rows) > 1 and rows[0] >= 0 and rows[-1] < len(column) and (np.diff(rows) == 1).all():
        part: Sequence[Any] = column[rows[0] : rows[-1] + 1]
        return part
    return [column[row] for row in rows.tolist()]


def _followed(steps: Steps, rows: Ids) -> Ids:
    for step in steps:
        if type(step) is int:
            rows = rows + step
        elif type(step) is range:
            rows = step.start + step.step * rows
        else:
            rows = step[rows] if isinstance(step, np.ndarray) else np.array(_take(step, rows))
            if rows.ndim != 1 or rows.dtype.kind not in "iu":
                raise TypeError("these are no indices")
    return rows.astype(np.int64, copy=False)


def _after(steps: Steps, inner: Identity) -> Identity:
    def following(lookup: Callable[[Ids], Ids]) -> Callable[[Ids], Ids]:
        return lambda rows: lookup(_followed(steps, rows))

    contents_at = following(inner.contents_at) if inner.contents_at else None
    return inner._replace(keys_at=following(inner.keys_at), contents_at=contents_at)


def _joined(parts: Sequence[Identity], ends: Sequence[int]) -> Identity:
    starts = np.array([0, *ends])

    def look_up(lookups: Sequence[Callable[[Ids], Ids]], rows: Ids) -> Ids:
        keys, owners = np.empty_like(rows), np.searchsorted(starts, rows, "right") - 1
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            is_own = owners == owner
            keys[is_own] = lookups[owner](rows[is_own] - starts[owner])
        return keys

    keys_at, contents_at = partial(look_up, [part.keys_at for part in parts]), None
    if any(part.contents_at for part in parts):
        contents_at = partial(look_up, [part.contents_at or part.keys_at for part in parts])
    sources = frozenset(source for part in parts for source in part.sources)
    preparers = tuple(each for part in parts for each in part.preparers)
    readers = frozenset(each for part in parts for each in part.readers)
    basis = min(part.basis for part in parts)
    return Identity(keys_at, sources, basis, preparers, contents_at, readers)


def _token(*facts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(facts).encode()) >> 2  # a row can be added to it


def _rows_of(source: int, basis: Basis = Basis.DATA, first: int = 0, stride: int = 1) -> Identity:
    return Identity(lambda rows: source + first + stride * rows, frozenset([source]), basis)


# Files


def _of_files(dataset: Any, reads: list[Read]) -> Identity | None:
    """Know each sample by its file, and by what else its record says, such as a clip's start."""
    columns = [
        Read(str(name), column, read.steps)
        for read in reads
        for name, column in (read.store.items() if is_frame(read.store) else [read[:2]])
        if getattr(column, "ndim", 1) == 1 and getattr(column, "is_cpu", True)
    ]
    for column in columns:
        records = _take(column.store, _followed(column.steps, spread(len(dataset))))
        fields = _fields(records[0])
        for field in (name for name, value in fields.items() if _is_file(value)):
            names = [_fields(record).get(field) for record in records]
            if all(map(_is_file, names)):
                beside = [
                    other.store
                    for other in sorted(columns, key=lambda each: each.name)
                    if other.store is not column.store
                    and are_same_steps(other.steps, column.steps)
                    and not _ANNOTATION.fullmatch(other.name)
                    and _is_scalar(_take(other.store, spread(1))[0])
                ]
                folder = _folder_of(dataset, [str(name) for name in names])
                found = _after(column.steps, _file_keys(column.store, field, beside, folder))
                if not _has_many_repeats(found.keys_at(_neighbours(len(dataset)))):
                    return found
    return None


def _is_file(value: Any) -> bool:
    return isinstance(value, PurePath) or (type(value) is str and bool(_FILE_NAME.fullmatch(value)))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | Real | PurePath)


def _fields(record: Any) -> Mapping[Any, Any]:
    if _is_scalar(record):
        return {None: record}
    if isinstance(record, list | tuple):
        return dict(enumerate(record[:_LOOKS]))
    return record if type(record) is dict else getattr(record, "__dict__", {})


class _Folder(NamedTuple):
    """How to make a list's file names comparable: replace `written` at their start with `real`."""

    written: str
    real: str
    is_known: bool = True


def _folder_of(dataset: Any, names: list[str]) -> _Folder:
    """Find where a list's files lie, since equal names in different folders are different files."""
    written = os.path.commonprefix(names)  # noqa: RUF071  (commonpath would respell them)
    shared = written[: written.rfind(os.sep) + 1]
    if os.path.isabs(names[0]):
        return _Folder(shared, os.path.join(os.path.realpath(shared), ""))
    settings = _settings(dataset)
    texts = {name: value for name, value in settings.items() if isinstance(value, str)}

    def holds_them(folder: str) -> bool:
        return all(os.path.exists(os.path.join(folder, name)) for name in (names[0], names[-1]))

    folders = {name: value for name, value in texts.items() if holds_them(value)}
    if not folders and holds_them(""):
        folders = {"": ""}
    real = sorted({os.path.realpath(os.path.join(each, shared)) for each in folders.values()})
    # Images and masks may have a folder each. So may the splits, and then either may be in use.
    if len(real) == 1 or (real and not any(map(_SPLIT_NAME.search, folders))):
        return _Folder(shared, "".join(os.path.join(each, "") for each in real))
    flags = {name: value for name, value in settings.items() if isinstance(value, bool)}
    return _Folder("", ascii((type(dataset).__name__, texts, {} if shared else flags)), False)


class _Links:
    """Finds the real files behind symbolic links, until its time is up."""

    def __init__(self) -> None:
        self._real_folder = lru_cache(maxsize=4096)(os.path.realpath)
        self._spent_s = 0.0

    def follow(self, path: str) -> str:
        folder, name = os.path.split(path)
        path = os.path.join(self._real_folder(folder), name)
        return os.path.realpath(path) if os.path.islink(path) else path

    def follow_all(self, paths: list[str]) -> list[str]:
        origin, found = time.monotonic() - self._spent_s, []
        for path in paths:
            if self._spent_s > _LINKS_BUDGET_S:
                raise TimeoutError("the remaining files get no keys")
            found.append(self.follow(path))
            self._spent_s = time.monotonic() - origin
        return found


def _file_keys(column: Any, field: Any, beside: list[Any], folder: _Folder) -> Identity:
    first = _take(column, spread(1))[0]
    others = [
        name
        for name, value in _fields(first).items()
        if name != field and _is_scalar(value) and not _ANNOTATION.fullmatch(str(name))
    ]
    has_attributes = not isinstance(first, list | tuple | dict)
    written, real, digest = folder.written, folder.real, xxhash.xxh3_64_intdigest

    def paths_at(rows: Ids) -> tuple[list[str], Sequence[Any]]:
        names = records = _take(column, rows)
        if field is not None:
            records = list(map(vars, records)) if has_attributes else records
            names = [record[field] for record in records]
        texts = [
            real + name[len(written) :] if name.startswith(written) else os.path.abspath(name)
            for name in map(str, names)
        ]
        return texts, records

    links = _Links()
    has_links = folder.is_known and any(
        links.follow(path) != os.path.normpath(path) for path in paths_at(spread(len(column)))[0]
    )

    def keys_at(rows: Ids, by_content: bool = False) -> Ids:
        texts, records = paths_at(rows)
        if by_content:
            texts = list(map(_content_of, texts))
        elif has_links:
            texts = links.follow_all(texts)
        extras = [[record[name] for record in records] for name in others]
        for values in [*extras, *(_take(each, rows) for each in beside)]:
            texts = [f"{text}\0{value}" for text, value in zip(texts, values, strict=True)]
        hashes = [digest(text.encode(errors="surrogatepass")) for text in texts]
        return np.array(hashes, np.uint64).view(np.int64)

    # Records of different forms would never match, even where their files do.
    source = _token(len(others) + len(beside), None if folder.is_known else real)
    basis = Basis.DATA if folder.is_known else Basis.NAMES
    return Identity(
        keys_at, frozenset([source]), basis, contents_at=partial(keys_at, by_content=True)
    )


def _content_of(path: str) -> str:
    """Return a file's size and a hash of three of its blocks, or its path if it has no content."""
    with suppress_ours(OSError, ValueError):
        if os.path.isfile(path) and (size := os.path.getsize(path)):
            state = xxhash.xxh3_64()
            with open(path, "rb", buffering=0) as file:
                for start in (0, size // 2, max(0, size - _FILE_BLOCK_BYTES)):
                    file.seek(start)
                    state.update(file.read(_FILE_BLOCK_BYTES))
            return f"{size} {state.hexdigest()}"
    return path


# Rows of arrays, lists and tables


def _of_stored_rows(reads: list[Read]) -> Identity | None:
    for read in reads:
        if not _ANNOTATION.fullmatch(read.name) and (found := _of_column(read.store)):
            return _after(read.steps, found)
    return None


def _of_column(column: Any) -> Identity | None:
    """Know a row by its place in the data. Integers are no data, but labels or indices."""
    if isinstance(column, torch.Tensor):
        if not column.is_cpu or column.layout != torch.strided:
            return _opaque(column)
        if column.ndim == 1 and not column.is_floating_point():
            return None
        memory = torch.empty(0, dtype=torch.uint8).set_(column.untyped_storage()).numpy()
        size = column.element_size()
        return _of_memory(
            memory, int(column.storage_offset()) * size, column.stride(0) * size, column
        )
    if isinstance(column, np.ndarray) and column.dtype != object:
        if column.ndim == 1 and column.dtype.kind in "iub":
            return None
        whole = column
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        first, stride = column.ctypes.data - whole.ctypes.data, column.strides[0]
        if isinstance(whole, np.memmap) and whole.filename and stride:
            source = _token(os.path.realpath(whole.filename))
            return _rows_of(source, Basis.DATA, whole.offset + first, stride)
        if not (whole.flags.c_contiguous or whole.flags.f_contiguous):
            return _opaque(column)
        return _of_memory(whole.ravel("K").view(np.uint8), first, stride, column)
    if is_frame(column):
        return _opaque(column)
    records = _take(column, spread(len(column)))
    if isinstance(records[0], Integral):
        return None
    hashes = [(quick_hashes(record) or [0])[0] for record in records]
    is_varied = 2 * len(set(hashes)) > _LOOKS
    return _rows_of(_token(len(column), hashes)) if is_varied else None


def _of_memory(memory: Any, first: int, stride: int, owner: Any) -> Identity | None:
    if not stride:
        return None
    source = _fingerprint([memory])
    return _opaque(owner) if source is None else _rows_of(source, Basis.DATA, first, stride)


def _fingerprint(buffers: Sequence[Any]) -> int | None:
    """Hash blocks from all over some arrays of bytes, unless they are too uniform to tell by."""
    blocks = [
        buffer[start : start + _BLOCK_BYTES].tobytes()
        for buffer in buffers
        for start in (spread(len(buffer) // 8) * 8).tolist()
    ]
    if len({block[:64] for block in blocks}) < _LOOKS // 2:
        return None
    return _token(list(map(len, buffers)), xxhash.xxh3_64_intdigest(b"".join(blocks)))


def _of_table(dataset: Any) -> Identity:
    """Know a Hugging Face dataset's rows by their Arrow file, or by their buffers in memory."""
    table, blocks = dataset.data, table_blocks(dataset, _MOST_PARTS)
    parts = []
    for path, buffers, first, _ in blocks:
        source = _token(path) if path else _fingerprint(buffers)
        if source is not None:
            parts.append(_rows_of(source, first=first))
    if blocks and len(parts) == len(blocks):
        whole = _joined(parts, np.cumsum([block.rows for block in blocks]).tolist())
    else:
        whole = _opaque(table.table)
    if (rows_of := table_rows(dataset)) is None:
        return whole
    selected = cache(rows_of)
    return whole._replace(keys_at=lambda rows: whole.keys_at(selected()[rows].astype(np.int64)))


# Datasets that can't be looked into

_ordinals: dict[tuple[int, int], int] = {}  # by an object's `id` and description
_described: Counter[int] = Counter()  # the objects so far with each description


def _settings(dataset: Any) -> dict[str, Any]:
    return {
        name: str(value) if isinstance(value, PurePath) else value
        for name, value in sorted(getattr(dataset, "__dict__", {}).items())
        if _is_scalar(value) and not _PREPARING.search(name)
    }


def _opaque(dataset: Any) -> Identity:
    """Know a row by its dataset: by the file or folder that it opens, or else by the object."""
    settings, kind = _settings(dataset), (type(dataset).__qualname__, len(dataset))
    held = getattr(dataset, "__dict__", {}).items()
    paths = [each for each in settings.values() if type(each) is str and os.path.exists(each)]
    # Any other object that it holds, such as a table or an open file, may choose other samples.
    others = [value for _, value in held if not (_is_scalar(value) or callable(value))]
    if paths and all(each is None or type(each) in (list, tuple, range) for each in others):
        lists = [
            (len(each), quick_hashes(_take(each, spread(len(each))))) for each in others if each
        ]
        return _rows_of(_token(kind, settings, lists))
    # Objects are numbered as they are met, so that ranks which run one script agree on them.
    key = id(dataset), _token(kind)
    if key not in _ordinals:
        _described[key[1]] += 1
        _ordinals[key] = _described[key[1]]
        with suppress_ours(TypeError):  # a list can't be weakly referred to
            weakref.finalize(dataset, _ordinals.pop, key, None)
    return _rows_of(_token(kind, _ordinals[key]), Basis.OBJECT)
