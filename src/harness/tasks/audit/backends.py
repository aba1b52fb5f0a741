"""Comparing a built-in backend's batches with another's, or with the samples read alone."""

import heapq
import io
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from harness.adapters.base import LoaderAdapter
from harness.evidence.samples import BackendDifferences
from harness.loading.plan import Ids
from harness.loading.record import BatchRecord
from harness.storage.outputs import SOFTWARE
from harness.tasks.audit.differences import difference, fields_of
from harness.tasks.audit.recording import TimeBudget

# Of the range of pixels, for one sample on average. Two sound decoders differ by about 1%.
_MAX_PIXEL_GAP = 0.03
# Against reading alone, with the same decoder and with DALI's. This looks only for gross faults.
_MAX_GAP_ALONE, _MAX_GAP_ALONE_DALI = 0.005, 0.1
_TOLERANCE = 1e-4  # for floats that are not pixels
_SAMPLES_READ_ALONE = 8  # at least; whole batches are read

# The contact sheet.
_MAX_PAIRS = 8
_MAX_FRAMES = 4  # of a clip
_THUMBNAIL_PX = 160
_MARGIN_PX = 24
_LINE_PX = 24


class _Pair(NamedTuple):
    """One image or clip, as each of the two backends delivered it."""

    gap: float  # the mean difference, as a share of the range
    label: str
    left: torch.Tensor
    right: torch.Tensor


def compare_backends(
    first: LoaderAdapter, second: LoaderAdapter, names: tuple[str, str], budget: TimeBudget
) -> BackendDifferences:
    """Read an epoch through both adapters side by side, and return where they differ."""
    mismatches = _Mismatches(_MAX_PIXEL_GAP)
    ended = True
    with closing(first.epoch(0)) as left_records, closing(second.epoch(0)) as right_records:
        for left, right in zip(left_records, right_records, strict=True):
            mismatches.add(left, right)
            if budget.is_spent():
                ended = False
                break
    worst = mismatches.worst_pairs
    return BackendDifferences(
        names,
        mismatches.places,
        mismatches.steps,
        ended,
        greatest_pixel_gap=worst[0].gap if worst else None,
        contact_sheet=_draw_contact_sheet(worst, names) if worst else None,
    )


def compare_with_reading_alone(adapter: LoaderAdapter) -> list[str]:
    """Return where an epoch's first batches differ from their samples, each read by itself."""
    plan, traits = adapter.plan, adapter.traits
    # Only a built-in workload can be read alone, and a stream's samples have no place to read from.
    if plan is None or adapter.dataset is not None or traits.pieces:
        return []
    mismatches = _Mismatches(_MAX_GAP_ALONE_DALI if traits.reads_with_dali else _MAX_GAP_ALONE)
    plan.start_at(0, 0)
    samples = 0
    with closing(adapter.epoch(0)) as records:
        for step, record in enumerate(records):
            if alone := plan.read_alone(record, 0, step):
                mismatches.add(alone, record)
            samples += record.samples
            if samples >= _SAMPLES_READ_ALONE:
                break
    return mismatches.places


class _Mismatches:
    """Notes where pairs of batches differ, and keeps the pictures that differ most."""

    def __init__(self, max_pixel_gap: float) -> None:
        self._max_pixel_gap = max_pixel_gap
        self.steps = 0
        self.places: list[str] = []
        self.worst_pairs: list[_Pair] = []  # the greatest gap first

    def add(self, left: BatchRecord, right: BatchRecord) -> None:
        step = self.steps
        self.steps += 1
        if not np.array_equal(left.ids, right.ids):  # type: ignore[arg-type]
            self.places.append(f"the ids at step {step}")
            return
        right_arrays = _arrays_of(right.batch)
        for name, array in _arrays_of(left.batch).items():
            other = right_arrays.get(name)
            where = f"{name} at step {step}"
            if other is None or (array.shape, array.dtype) != (other.shape, other.dtype):
                self.places.append(f"the shape or type of {where}")
            elif array.size and _are_pictures(array.shape):
                self._add_pictures(
                    torch.from_numpy(array), torch.from_numpy(other), left.row_ids, where
                )
            elif difference(array, other, tolerance=_TOLERANCE):
                self.places.append(where)

    def _add_pictures(
        self, left: torch.Tensor, right: torch.Tensor, ids: Ids | None, where: str
    ) -> None:
        span = max(float(left.max() - left.min()), 1) if left.is_floating_point() else 255
        for row in range(len(left)):
            gap = float((left[row].float() - right[row].float()).abs().mean()) / span
            if ids is not None and len(ids) == len(left):
                label = f"sample {ids[row]}"
            else:
                label = f"{where}, row {row}"
            if gap > self._max_pixel_gap:
                self.places.append(f"{label}, by {gap:.0%}")
            is_among_worst = len(self.worst_pairs) < _MAX_PAIRS or gap > self.worst_pairs[-1].gap
            if is_among_worst and left[row].any():  # padding is all zeros
                pairs = [
                    *self.worst_pairs,
                    _Pair(gap, label, left[row].clone(), right[row].clone()),
                ]
                self.worst_pairs = heapq.nlargest(_MAX_PAIRS, pairs, key=lambda pair: pair.gap)


def _arrays_of(batch: Any) -> dict[str, Any]:
    fields = fields_of(batch, unnamed="the batch")
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}


def _are_pictures(shape: tuple[int, ...]) -> bool:
    """Return whether a batch of this shape holds RGB images or clips."""
    return len(shape) in (4, 5) and 3 in (shape[-1], shape[-3])


def _as_frames(pictures: torch.Tensor) -> torch.Tensor:
    """Return a batch of RGB images or clips as [n,H,W,3]."""
    frames = pictures.flatten(end_dim=-4)
    return frames if frames.shape[-1] == 3 else frames.permute(0, 2, 3, 1)


def _draw_contact_sheet(pairs: Sequence[_Pair], names: tuple[str, str]) -> bytes:
    """Return a PNG with a row for each pair, and a column for each backend."""
    rows = [_thumbnails(pair) for pair in pairs]
    column_px = max(2, *(len(left) for left, _ in rows)) * _THUMBNAIL_PX + _MARGIN_PX
    row_px = _LINE_PX + _THUMBNAIL_PX + 8
    header_px = 2 * _LINE_PX
    sheet = Image.new("RGB", (2 * column_px + _MARGIN_PX, header_px + len(rows) * row_px), "white")
    draw = ImageDraw.Draw(sheet)
    for column, name in enumerate(names):
        draw.text((_MARGIN_PX + column * column_px, 12), name, "black", ImageFont.load_default(20))
    font = ImageFont.load_default(15)
    for number, (pair, row) in enumerate(zip(pairs, rows, strict=True)):
        top = header_px + number * row_px
        draw.text((_MARGIN_PX, top), f"{pair.label}: {pair.gap:.1%} apart", "dimgray", font)
        for column, frames in enumerate(row):
            for position, frame in enumerate(frames):
                left_px = _MARGIN_PX + column * column_px + position * _THUMBNAIL_PX
                sheet.paste(frame, (left_px, top + _LINE_PX))
    file = io.BytesIO()
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", SOFTWARE)
    sheet.save(file, "PNG", pnginfo=info)
    return file.getvalue()


def _thumbnails(pair: _Pair) -> list[list[Image.Image]]:
    """Return the first frames of each side. Floats are scaled to 0–255 by the left's range."""
    low, high = (0, 255) if pair.left.dtype == torch.uint8 else (pair.left.min(), pair.left.max())
    sides = []
    for pictures in (pair.left, pair.right):
        frames = _as_frames(pictures[None])
        levels = ((frames[:_MAX_FRAMES].float() - low) * 255 / (high - low + 1e-9)).clip(0, 255)
        images = (Image.fromarray(frame.round().byte().contiguous().numpy()) for frame in levels)
        box = _THUMBNAIL_PX - 4, _THUMBNAIL_PX
        sides.append([ImageOps.contain(image, box) for image in images])
    return sides
