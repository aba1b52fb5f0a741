"""Pairing the samples of two loaders, and measuring how each pair's fields differ."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.adapters.batch_contents import as_array, content_hash, is_array, parts
from harness.loading.batch_tree import named_fields
from harness.loading.record import BatchRecord
from harness.tasks.audit.evidence import FieldDifference, LoaderDifferences
from harness.tasks.audit.findings import MAX_EXAMPLES

_MOST_WAITING_BYTES = 2 * 10**9  # past this, a sample waits as a hash of each field
_DEEPEST = 8
_MOST_SHOWN = 6  # values of an array, in a message


class _Sample(NamedTuple):
    name: str  # as the user knows it, such as "index 7"
    fields: dict[str, Any]
    batch: int  # a hash of its batch's ids; samples of equal batches are padded alike
    nbytes: int


class _Hashed(NamedTuple):
    """What remains of a field for which there was no room."""

    content: int


class SampleMatcher:
    """Takes the batches of two loaders, side 0 and side 1, in any order."""

    def __init__(self) -> None:
        self.delivered = [0, 0]
        self.has_indices = True  # of every sample so far
        self._steps = self._compared = self._waiting_bytes = 0
        self._waiting: list[dict[Hashable, deque[_Sample]]] = [defaultdict(deque) for _ in range(2)]
        self._key_kinds: set[str] = set()
        self._fields: dict[str, FieldDifference] = {}
        self._equal_fields: set[str] = set()  # in at least one pair
        self._unsplit: set[str] = set()  # fields that have no entry for each sample
        self._batches: list[tuple[int, dict[str, Any]] | None] = [None, None]  # the latest of those

    def add(self, side: int, record: BatchRecord) -> None:
        self._steps += side == 0
        self.has_indices &= record.indices is not None
        rows, whole = _split(record)
        kind, keys = _keys_of(record, rows)
        self._key_kinds.add(kind)
        batch = hash(tuple(keys))
        for key, fields in zip(keys, rows, strict=True):
            name = f"sample {self.delivered[side]:,}" if kind == "content" else f"{kind} {key}"
            self.delivered[side] += 1
            self._pair(side, key, _Sample(name, fields, batch, _bytes_of(fields)))
        self._compare_whole(side, batch, whole)

    def finish(self, names: tuple[str, str], ended: bool) -> LoaderDifferences:
        """Return the differences. `ended` says that no further sample would have come."""
        if self._key_kinds != {"id"} and self._key_kinds != {"index"}:
            self._pair_by_a_field()
        left = [[s for queue in waiting.values() for s in queue] for waiting in self._waiting]
        return LoaderDifferences(
            names,
            self._steps,
            self._compared,
            matched_by=" or ".join(sorted(self._key_kinds)),
            fields=dict(self._fields),
            unmatched=(len(left[0]), len(left[1])) if ended else (0, 0),
            examples=[sample.name for side in left for sample in side[:MAX_EXAMPLES]],
            uncompared=sorted(self._unsplit - self._equal_fields - self._fields.keys()),
            ended=ended,
        )

    def _pair(self, side: int, key: Hashable, sample: _Sample) -> None:
        others = self._waiting[1 - side]
        if key in others:
            other = others[key].popleft()
            if not others[key]:
                del others[key]
            self._waiting_bytes -= other.nbytes
            self._compare(*((other, sample) if side else (sample, other)))
            return
        if self._waiting_bytes + sample.nbytes > _MOST_WAITING_BYTES:
            hashed = {name: _Hashed(content_hash(v)) for name, v in sample.fields.items()}
            sample = sample._replace(fields=hashed, nbytes=0)
        self._waiting_bytes += sample.nbytes
        self._waiting[side][key].append(sample)

    def _pair_by_a_field(self) -> None:
        """Pair the samples that have no equal through the field that tells most of them apart."""
        left = [[s for queue in waiting.values() for s in queue] for waiting in self._waiting]
        best: list[tuple[_Sample, _Sample]] = []
        for name in left[0][0].fields if all(left) else ():
            first, second = (_by_unique_value(samples, name) for samples in left)
            best = max(best, [(first[v], second[v]) for v in first if v in second], key=len)
        for pair in best:
            self._compare(*pair)
        paired = {id(sample) for pair in best for sample in pair}
        for waiting, samples in zip(self._waiting, left, strict=True):
            waiting.clear()
            waiting[None].extend(sample for sample in samples if id(sample) not in paired)

    def _compare(self, first: _Sample, second: _Sample) -> None:
        self._compared += 1
        self._compare_fields(first.name, first.fields, second.fields, first.batch != second.batch)

    def _compare_whole(self, side: int, batch: int, fields: dict[str, Any]) -> None:
        """Compare the fields that can't be split, if both loaders made a batch of the same ids."""
        self._unsplit |= fields.keys()
        self._batches[side] = batch, fields
        first, second = self._batches
        if first and second and first[0] == second[0]:
            self._compare_fields(f"step {self._steps - 1:,}", first[1], second[1], False)
            self._batches = [None, None]

    def _compare_fields(
        self, place: str, first: dict[str, Any], second: dict[str, Any], may_be_padded: bool
    ) -> None:
        for name in first | second:
            if name in first and name in second:
                difference = _difference(first[name], second[name], may_be_padded)
            else:
                difference = f"it is only in the {'first' if name in first else 'second'}", None
            if difference is None:
                self._equal_fields.add(name)
                continue
            what, gap = difference
            known = self._fields.get(name, FieldDifference(0, f"at {place}, {what}", gap))
            greatest = None if gap is None else max(gap, known.greatest_gap or 0)
            self._fields[name] = FieldDifference(known.samples + 1, known.example, greatest)


def _split(record: BatchRecord) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the fields of each sample of a batch, and the fields that belong to no one sample."""
    batch = record.batch
    if hasattr(batch, "to_data_list"):  # PyG's graphs
        batch = [graph.to_dict() for graph in batch.to_data_list()]
    rows: list[dict[str, Any]] = [{} for _ in range(record.samples)]
    whole: dict[str, Any] = {}
    for name, value, is_column in parts(batch, record.samples):
        if name == "sample_id" and record.ids is not None:  # the built-in loader added it
            continue
        if not is_column:
            whole |= _leaves(value, name)
            continue
        is_dense = isinstance(value, torch.Tensor) and not value.is_nested
        for row, item in zip(rows, as_array(value) if is_dense else value, strict=True):
            row.update(_leaves(item, name))
    return rows, whole


def _leaves(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each plain value in a sample by its key, as a copy that keeps no batch alive."""
    if isinstance(value, torch.Tensor):
        value = as_array(value)
    fields = None if hasattr(value, "__array_interface__") else named_fields(value)
    if isinstance(value, list | tuple) and fields is None:
        is_vector = all(isinstance(item, int | float) for item in value)
        value, fields = (np.array(value), None) if is_vector else (value, dict(enumerate(value)))
    if fields is not None and depth < _DEEPEST:
        for key, item in fields.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key), depth + 1)
    elif hasattr(value, "__array_interface__") or isinstance(value, int | float):
        yield name or "the sample", np.array(value)
    else:
        yield name or "the sample", value


def _keys_of(record: BatchRecord, rows: list[dict[str, Any]]) -> tuple[str, list[Hashable]]:
    if record.user_ids is not None:
        return "id", [str(id_.tolist() if is_array(id_) else id_) for id_ in record.user_ids]
    if record.indices is not None and len(record.indices) == len(rows):
        return "index", [int(index) for index in record.indices]
    if not any(rows):  # so only whole batches of one position can be compared
        return "content", [None] * len(rows)
    return "content", [content_hash(dict(sorted(row.items()))) for row in rows]


def _bytes_of(fields: dict[str, Any]) -> int:
    return sum(200 + getattr(value, "nbytes", 0) for value in fields.values())


def _by_unique_value(samples: list[_Sample], name: str) -> dict[int, _Sample]:
    by_value = defaultdict(list)
    for sample in samples:
        if name in sample.fields:
            by_value[_hash_of(sample.fields[name])].append(sample)
    return {value: same[0] for value, same in by_value.items() if len(same) == 1}


def _hash_of(value: Any) -> int:
    return value.content if isinstance(value, _Hashed) else content_hash(value)


def _difference(first: Any, second: Any, may_be_padded: bool) -> tuple[str, float | None] | None:
    """Say how two values differ and, for numbers, by how much at most. Return None if equal."""
    if isinstance(first, _Hashed) or isinstance(second, _Hashed):
        return None if _hash_of(first) == _hash_of(second) else ("its content differs", None)
    if not all(is_array(value) and value.dtype.kind in "biuf" for value in (first, second)):
        is_equal = content_hash(first) == content_hash(second) or str(first) == str(second)
        return None if is_equal else (f"it is {_shown(first)} against {_shown(second)}", None)
    if may_be_padded:
        first, second = _without_padding(first, second)
    if first.shape != second.shape:
        return f"its shape is {list(first.shape)} against {list(second.shape)}", None
    floats = [value.dtype for value in (first, second) if value.dtype.kind == "f"]
    # Another order of operations changes a float's last digits.
    tolerance = max((max(1e-5, 4 * float(np.finfo(dtype).eps)) for dtype in floats), default=0)
    if floats:
        is_close = np.isclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        is_close = first == second
    if np.all(is_close):
        return None
    gaps = np.abs(first.astype(np.float64) - second.astype(np.float64))
    gap = float(np.max(gaps, where=np.isfinite(gaps), initial=0))
    if first.size <= _MOST_SHOWN:
        return f"it is {_shown(first)} against {_shown(second)}", gap
    share = 1 - np.mean(is_close)
    return f"{share:.0%} of its values differ, by up to {gap:.3g}", gap


def _without_padding(first: Any, second: Any) -> tuple[Any, Any]:
    """Cut the longer of two sequences to the other's length, if one value fills its excess."""
    if not first.ndim or first.ndim != second.ndim or len(first) == len(second):
        return first, second
    longer, length = max(first, second, key=len), min(len(first), len(second))
    cut = len(longer) - length
    for kept, excess in ((longer[:length], longer[length:]), (longer[cut:], longer[:cut])):
        pair = (kept, second) if longer is first else (first, kept)
        if excess.size and np.all(excess == excess.flat[0]) and not _difference(*pair, False):
            return pair
    return first, second


def _shown(value: Any) -> str:
    if is_array(value) and value.dtype.kind == "f":
        return str(np.array2string(value, formatter={"float_kind": "{:.6g}".format}))[:60]
    return (str(value.tolist()) if is_array(value) else repr(value))[:60]
