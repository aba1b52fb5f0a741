"""The inspectors that look at what batches hold: figures, NaNs, labels and a few pictures.

They read CPU arrays through NumPy views, so they copy little and start no thread pool. Of a large
array they read an evenly spaced part. evidence/fields.py adds up their reports.
"""

import base64
import math
import os
import re
import time
from abc import abstractmethod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from harness.adapters.batch_contents import is_array
from harness.adapters.batch_size import are_alike, count_samples, length_of
from harness.adapters.inspection import (
    FIELDS,
    LABELS,
    NOT_FINITE,
    NOT_FINITE_LEVEL,
    PICTURES,
    Inspector,
    MadeBatch,
)
from harness.loading.batch_tree import KeyPath, is_sequence, leaves, path_name
from harness.loading.plan import IGNORE_INDEX

_MOST_FIELDS = 32
_LONGEST_TUPLE = 16  # of fields; a longer list of numbers or strings is one field
_ALWAYS_INSPECTED, _GROWTH = 8, 1.25  # a worker's first batches, and then ever fewer
_MOST_QUICK_ITEMS = 16  # of a list of samples, in a watched job
_QUICK_VALUES, _AUDIT_VALUES = 1 << 14, 1 << 19  # of a field, for its figures
_SCANNED_VALUES = 1 << 17  # of a field, when a watched job looks for a rare value
_MOST_CLASSES = 1024
_MOST_COUNTED = 128  # labels of one batch
_MOST_EXAMPLES = 5
_LEAST_SIDE, _LEAST_KEPT, _THUMBNAIL_SIDE = 8, 48, 112
_PICTURE_BATCHES, _PICTURES_OF_BATCH, _PICTURE_FIELDS = 4, 4, 2
_RESERVE_NS = 12 * 10**6  # of a watch's budget, which pictures leave to the checks

_LABEL_NAME = re.compile(r"(.*[._])?(labels?|targets?|y|class(es)?|cls|category)(_ids?)?", re.I)
_ATTENTION_MASK = re.compile(r"(.*[._])?(attention|attn)_masks?", re.I)
_INPUT_NAME = re.compile(r"input|token|ids", re.I)


class Field(NamedTuple):
    """One field of a batch."""

    name: str  # "*" stands for the position in a list of samples
    items: list[Any]  # the collated value, or each sample's own if it `is_listed`
    is_listed: bool = False


def value_inspectors(is_quick: bool) -> list[Inspector]:
    kinds = FieldInspector, LabelInspector, NonFiniteInspector, PictureInspector
    return [kind(is_quick) for kind in kinds]


class DeliveredBatches:
    """Inspects, in an audit, the batches that no probe saw being made."""

    def __init__(self) -> None:
        self._inspectors, self._number = value_inspectors(is_quick=False), 0

    def reports(self, batch: Any) -> list[tuple[str, Any]]:
        """Return each report on the next batch, with its kind."""
        self._number += 1
        made = MadeBatch(batch, None, None, None, self._number, lambda: math.inf)
        due = [each for each in self._inspectors if each.is_due(self._number)]
        return [(each.kind, report) for each in due if (report := each.inspect(made)) is not None]


class _FieldsInspector(Inspector):
    """Splits a batch into fields. In a watched job it keeps to its own part of the budget."""

    _first_ns, _share = 2 * 10**6, 0.0004  # CPU time that it may take at once, and then over time

    def __init__(self, is_quick: bool) -> None:
        self._is_quick = is_quick
        self._began_ns, self._spent_ns = time.monotonic_ns(), 0
        self._next = 1  # the number of the next batch on the schedule

    def _has_time(self) -> bool:
        elapsed_ns = time.monotonic_ns() - self._began_ns
        return not self._is_quick or self._spent_ns < self._first_ns + self._share * elapsed_ns

    def inspect(self, made: MadeBatch) -> Any:
        began_ns = time.thread_time_ns()
        try:
            rows = len(made.samples or ()) or count_samples(made.batch)
            fields = fields_of(made.batch, rows, _MOST_QUICK_ITEMS if self._is_quick else rows)
            with np.errstate(all="ignore"):
                return self._report(made, fields, rows)
        finally:
            if made.number > 1:  # a first call mostly loads NumPy's code
                self._spent_ns += time.thread_time_ns() - began_ns

    @abstractmethod
    def _report(self, made: MadeBatch, fields: list[Field], rows: int) -> Any: ...


class FieldInspector(_FieldsInspector):
    """Reports each field's shape, dtype and figures, for batches from all over an epoch."""

    kind = FIELDS
    _first_ns, _share = 4 * 10**6, 0.0007

    def is_due(self, number: int) -> bool:
        return number >= self._next and self._has_time()

    def _report(self, made: MadeBatch, fields: list[Field], rows: int) -> Any:
        self._next = _next_on_schedule(made.number)
        most = _QUICK_VALUES if self._is_quick else _AUDIT_VALUES
        described = {field.name: _describe(field, rows, most) for field in fields[:_MOST_FIELDS]}
        for field in fields[:_MOST_FIELDS]:
            facts = described[field.name]
            is_binary = {facts.get("low"), facts.get("high")} <= {0, 1}
            if is_binary and _ATTENTION_MASK.fullmatch(field.name) and not field.is_listed:
                facts |= _token_counts(field.items[0], fields)
        return {"samples": rows, "indices": (made.indices or [])[:2], "fields": described}


class LabelInspector(_FieldsInspector):
    """Reports all the labels that a worker has seen so far. It reads every batch while it can.

    Of token labels and masks it only finds out whether they have more than one value.
    """

    kind = LABELS
    _first_ns = 5 * 10**6

    def __init__(self, is_quick: bool) -> None:
        super().__init__(is_quick)
        self._seen: dict[str, set[int]] = {}
        self._samples = 0
        self._is_whole = self._has_work = True

    def is_due(self, number: int) -> bool:
        return self._has_work and (self._is_whole or number >= self._next or self._has_time())

    def _report(self, made: MadeBatch, fields: list[Field], rows: int) -> Any:
        known = sum(map(len, self._seen.values()))
        has_open_field = False
        for field in fields[:_MOST_FIELDS]:
            if not (form := _label_form(field, rows)):
                continue
            seen = self._seen.setdefault(field.name, set())
            most = _MOST_CLASSES if form == "class" else 1
            if len(seen) <= most:
                values = _values(field.items[0])
                found = values.ravel().tolist() if form == "class" else (values.min(), values.max())
                seen.update(map(int, found))
            has_open_field |= len(seen) <= most
        self._samples += rows
        was_whole, self._has_work = self._is_whole, has_open_field
        self._is_whole = was_whole and self._has_time()  # or the next batch may be passed over
        has_news = sum(map(len, self._seen.values())) > known or was_whole != self._is_whole
        # The reports repeat, since those of an iteration that was only a peek are thrown away.
        if not self._seen or not (has_news or made.number >= self._next):
            return None
        self._next = _next_on_schedule(made.number)
        labels = {n: sorted(s) if len(s) <= _MOST_CLASSES else None for n, s in self._seen.items()}
        return {"samples": self._samples, "is_whole": self._is_whole, "labels": labels}


class NonFiniteInspector(_FieldsInspector):
    """Reports the samples that hold a NaN or an infinity. An audit reads all of every batch."""

    kind = NOT_FINITE

    def is_due(self, number: int) -> bool:
        return number >= self._next or self._has_time()

    def _report(self, made: MadeBatch, fields: list[Field], rows: int) -> Any:
        self._next = _next_on_schedule(made.number)
        quick_most = _SCANNED_VALUES if self._has_time() else _QUICK_VALUES
        found: dict[str, Any] = {}
        for field in fields:
            bad_rows, has_nan, is_partial = [], False, True
            patterns = set[bytes]()  # of where a sample's infinities are
            for number, item in enumerate(field.items):
                if not (_is_readable(item) and "float" in str(item.dtype)):
                    continue
                values = _values(
                    item, quick_most / len(field.items) if self._is_quick else math.inf
                )
                is_finite = np.isfinite(values)
                if is_finite.all() or _is_additive_mask(field.name, values, is_finite):
                    continue
                has_nan |= bool(np.isnan(values).any())
                is_partial &= values.size > (1 if field.is_listed else rows) and is_finite.any()
                if field.is_listed:
                    bad_rows.append(number)
                    patterns.add(is_finite.tobytes())
                elif values.ndim and len(values) == len(item) == rows:
                    bad_rows += np.flatnonzero(~is_finite.reshape(rows, -1).all(1)).tolist()
                    patterns.update(row.tobytes() for row in is_finite.reshape(rows, -1))
                else:
                    bad_rows.append(-1)  # its rows are not the samples
            if bad_rows and len(found) < _MOST_FIELDS:
                indices = made.indices if made.indices and len(made.indices) == rows else None
                examples = [indices[row] for row in bad_rows if row >= 0] if indices else []
                found[field.name] = {
                    "samples": len(bad_rows),
                    "indices": examples[:_MOST_EXAMPLES],
                    "has_nan": has_nan,
                    "is_uniform": len(patterns) == 1
                    and len(bad_rows) == (len(field.items) if field.is_listed else rows),
                    "is_partial": bool(is_partial),  # of several values for each sample
                }
        return found or None


class PictureInspector(_FieldsInspector):
    """Reports a few thumbnails from the first worker of rank 0, for samples.png."""

    kind = PICTURES

    def is_due(self, number: int) -> bool:
        if number > _PICTURE_BATCHES:
            return False
        worker, distributed = get_worker_info(), torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            rank = str(distributed.get_rank())
        else:
            rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")
        return rank == "0" and not (worker and worker.id)

    def _report(self, made: MadeBatch, fields: list[Field], rows: int) -> Any:
        if made.number > 1 and made.spare_ns() < _RESERVE_NS:
            return None
        found: dict[str, list[dict[str, Any]]] = {}
        for field in fields:
            for item in field.items[:_PICTURES_OF_BATCH]:
                pictures = _as_pictures(field, item)
                if pictures is not None and len(found.keys() | {field.name}) <= _PICTURE_FIELDS:
                    thumbnails = map(_thumbnail, pictures[:_PICTURES_OF_BATCH])
                    found.setdefault(field.name, []).extend(thumbnails)
        return found or None


def _next_on_schedule(number: int) -> int:
    return number + 1 if number < _ALWAYS_INSPECTED else math.ceil(number * _GROWTH)


def fields_of(batch: Any, rows: int, most_items: int) -> list[Field]:
    """Return the fields of a batch of so many samples. Of a list of samples, the first are read."""

    def is_plain(path: KeyPath, value: Any) -> bool:
        is_long = is_sequence(value) and len(value) > (0 if path else _LONGEST_TUPLE)
        return is_long and isinstance(value[0], str | bytes | Real)

    def is_column(path: KeyPath, value: Any) -> bool:
        if is_plain(path, value):
            return True
        if not (is_sequence(value) and len(value) == rows > 0 and are_alike(value)):
            return False
        # The batch itself may be a list of as many fields as there are samples.
        first = value[0]
        return bool(path) or not (is_array(first) and first.ndim and length_of(first) == rows)

    fields: dict[str, Field] = {}
    for path, value in leaves(batch, is_column):
        if not is_sequence(value) or is_plain(path, value):
            name = path_name(path) or "the batch"
            fields[name] = Field(name, [_as_numbers(value)])
            continue
        for sample in list(value)[:most_items]:
            for inner, leaf in leaves(sample, is_plain):
                name = path_name((*path, "*", *inner))
                fields.setdefault(name, Field(name, [], True)).items.append(_as_numbers(leaf))
    return list(fields.values())


def _as_numbers(value: Any) -> Any:
    """Return a number or a list of numbers as an array, and anything else as it is."""
    if isinstance(value, Real):
        return np.asarray(value)
    if type(value) in (list, tuple) and value and {int, float, bool} >= set(map(type, value)):
        return np.asarray(value)
    return value


def _is_readable(item: Any) -> bool:
    """Say whether this is a dense array of real numbers, which is not empty and not on a GPU."""
    if isinstance(item, torch.Tensor):
        is_dense = item.layout == torch.strided and not (item.is_nested or item.is_quantized)
        return item.is_cpu and is_dense and not item.is_complex() and item.numel() > 0
    is_array = isinstance(item, np.ndarray) and not np.ma.isMaskedArray(item)
    return is_array and item.dtype.kind in "biuf" and item.size > 0


def _values(item: Any, most: float = math.inf) -> Any:
    """Return a NumPy view of about `most` evenly spaced values, with all the item's axes."""
    lengths, steps = list(item.shape), [1] * item.ndim
    while math.prod(lengths) > most and max(lengths) > 4:  # so that every channel stays
        axis = lengths.index(max(lengths))
        steps[axis] = 2 * steps[axis] + 1  # odd, to fall out of step with patches and tiles
        lengths[axis] = math.ceil(item.shape[axis] / steps[axis])
    if isinstance(item, torch.Tensor):
        item = item.detach().as_subclass(torch.Tensor)
    if max(steps, default=1) > 1:
        item = item[tuple(slice(None, None, step) for step in steps)]
    if not isinstance(item, torch.Tensor):
        return np.asarray(item)
    if item.is_floating_point() and item.element_size() < 4:  # NumPy lacks most of these
        item = item.float()
    # `Tensor.numpy` would forbid the script to resize the tensor.
    return np.from_dlpack(item.view(torch.uint8) if item.dtype == torch.bool else item)


def _describe(field: Field, rows: int, most: int) -> dict[str, Any]:
    first = field.items[0]
    if not is_array(first):
        is_list = is_sequence(first) and len(first) > 0
        shape = [rows] if field.is_listed else [len(first)] if is_list else []
        return {"dtype": type(first[0] if is_list else first).__name__, "shape": shape}
    shape = [length_of(first)] if getattr(first, "is_nested", False) else list(first.shape)
    facts: dict[str, Any] = {
        "dtype": str(first.dtype).removeprefix("torch."),
        "shape": [rows, *shape] if field.is_listed else shape,
    }
    if not getattr(first, "is_cpu", True):
        facts["is_on_gpu"] = True
    if not (items := list(filter(_is_readable, field.items))):
        return facts
    parts = [_values(item, most / len(items)) for item in items]
    facts |= _figures(parts)
    pictures = [each for part in items if (each := _as_pictures(field, part)) is not None]
    if pictures and "low" in facts and len({each.shape[-1] for each in pictures}) == 1:
        facts["channels"] = _channel_spans(pictures, most)
        if not any(high > low for low, high in facts["channels"]):  # or they are only sparse
            facts["channels"] = _channel_spans(pictures, _SCANNED_VALUES)
    if form := _label_form(field, rows):
        labels, counts = np.unique(parts[0], return_counts=True)
        facts["label_form"] = form
        if len(labels) <= _MOST_COUNTED and form != "tokens":
            facts["counts"] = list(zip(map(int, labels), counts.tolist(), strict=True))
        if form == "tokens":
            is_masked = _values(first) == IGNORE_INDEX
            facts["masked_rows"] = int(is_masked.all(1).sum())
    return facts


def _token_counts(mask: Any, fields: list[Field]) -> dict[str, int]:
    """Count the tokens under an attention mask, unless it is unclear which value marks padding."""
    if mask.ndim != 2:
        return {}
    is_token = _values(mask) != 0
    for field in fields:
        ids = field.items[0]
        if _INPUT_NAME.search(field.name) and _is_readable(ids) and ids.shape == mask.shape:
            # The padding is the side on which all ids are equal.
            sides = (_values(ids)[where] for where in (is_token, ~is_token))
            varies_inside, varies_outside = (bool((each != each[:1]).any()) for each in sides)
            if varies_inside != varies_outside:
                is_token = is_token if varies_inside else ~is_token
                break
    else:
        # True means a token to transformers, and padding to torch.nn.
        if "bool" in str(mask.dtype) or not is_token.any():
            return {}
    lengths = np.count_nonzero(is_token, axis=1)
    return {"tokens": int(lengths.sum()), "longest": int(lengths.max())}


def _figures(parts: list[Any]) -> dict[str, Any]:
    values = np.concatenate([part.astype(np.float64).ravel() for part in parts])
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    figures: dict[str, Any] = {"values": len(values), "finite": len(finite)}
    if len(finite):
        figures |= {"low": float(finite.min()), "high": float(finite.max())}
        figures |= {"sum": float(finite.sum()), "squares": float(np.square(finite).sum())}
    return figures


def _channel_spans(pictures: list[Any], most: int) -> list[list[float]]:
    """Return the least and the greatest value of each channel."""
    spans = []
    parts = [_values(each, most / len(pictures)) for each in pictures]
    for channel in range(parts[0].shape[-1]):
        values = np.concatenate([part[..., channel].ravel() for part in parts])
        spans.append([float(np.fmin.reduce(values)), float(np.fmax.reduce(values))])
    return spans


def _label_form(field: Field, rows: int) -> str | None:
    """Return "class", "tokens" or "mask" if a field may hold labels, by its name or position."""
    item = field.items[0]
    is_later_in_tuple = field.name.isdecimal() and field.name != "0"
    if field.is_listed or not (is_later_in_tuple or _LABEL_NAME.fullmatch(field.name)):
        return None
    if not (_is_readable(item) and item.ndim and re.search("int|bool", str(item.dtype))):
        return None
    if math.prod(item.shape) == len(item):
        return "class" if len(item) == rows else None  # or they are the labels of boxes
    return "tokens" if item.ndim == 2 else "mask"


def _is_additive_mask(name: str, values: Any, is_finite: Any) -> bool:
    """Say whether the only non-finite value is -inf, in what is added to attention scores."""
    if not (values[~is_finite] == -np.inf).all():
        return False
    is_named_so = bool(re.search("mask|bias", name, re.I))
    return is_named_so or (bool(is_finite.any()) and not values[is_finite].any())


def _as_pictures(field: Field, item: Any) -> Any:
    """Return a view with the axes (picture, row, column, channel), or None if it is no picture.

    A picture has one channel or three. Of a clip, the middle frame is taken.
    """
    if not (_is_readable(item) and item.ndim >= 3) or _ATTENTION_MASK.fullmatch(field.name):
        return None
    item = item[None] if field.is_listed else item
    if item.ndim == 5:
        has_channels_first = item.shape[1] == 3 and 3 not in (item.shape[2], item.shape[4])
        frame = item.shape[2 if has_channels_first else 1] // 2
        item = item[:, :, frame] if has_channels_first else item[:, frame]
    if item.ndim != 4:
        return None
    if item.shape[1] in (1, 3) and min(item.shape[2:]) >= _LEAST_SIDE:
        return item.swapaxes(1, 2).swapaxes(2, 3)
    return item if item.shape[3] in (1, 3) and min(item.shape[1:3]) >= _LEAST_SIDE else None


def _thumbnail(picture: Any) -> dict[str, Any]:
    """Return a small copy of a picture, as bytes that span its own range."""
    step = math.ceil(max(picture.shape) / _THUMBNAIL_SIDE)
    # A long strip, such as a spectrogram, keeps enough of its short side to be seen.
    down, across = (min(step, math.ceil(side / _LEAST_KEPT)) for side in picture.shape[:2])
    values = _values(picture[::down, ::across]).astype(np.float32)
    is_finite = np.isfinite(values)
    finite = values if is_finite.all() else values[is_finite]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    levels = (values - low) / (high - low or 1) * (NOT_FINITE_LEVEL - 1) + 0.5
    levels[~is_finite] = NOT_FINITE_LEVEL
    encoded = base64.b64encode(levels.astype(np.uint8).tobytes()).decode()
    span = [low, high] if finite.size else None
    return {"shape": list(values.shape), "span": span, "levels": encoded}
