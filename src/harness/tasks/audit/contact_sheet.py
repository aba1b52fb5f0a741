"""Two backends' frames or images, side by side in one picture."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

_SIDE, _GAP, _LINE, _MOST_FRAMES = 160, 24, 24, 4


class Pair(NamedTuple):
    label: str
    left: torch.Tensor
    right: torch.Tensor


def frames_of(pictures: torch.Tensor) -> torch.Tensor | None:
    """As [n,H,W,3], if this is a batch of RGB images or clips."""
    if pictures.ndim not in (4, 5) or 3 not in (pictures.shape[-1], pictures.shape[-3]):
        return None
    frames = pictures.flatten(end_dim=-4)
    return frames if frames.shape[-1] == 3 else frames.permute(0, 2, 3, 1)


def contact_sheet(pairs: Sequence[Pair], names: tuple[str, str]) -> bytes:
    rows = [_thumbnails(pair) for pair in pairs]
    half = max(2, *(len(row[0]) for row in rows)) * _SIDE + _GAP
    sheet = Image.new(
        "RGB", (2 * half + _GAP, 2 * _LINE + len(rows) * (_SIDE + _LINE + 8)), "white"
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for side, name in enumerate(names):
        draw.text((_GAP + side * half, 12), name, "black", ImageFont.load_default(20))
    for number, (pair, row) in enumerate(zip(pairs, rows, strict=True)):
        top = 2 * _LINE + number * (_SIDE + _LINE + 8)
        draw.text((_GAP, top), pair.label, "dimgray", font)
        for side, frames in enumerate(row):
            for place, frame in enumerate(frames):
                sheet.paste(frame, (_GAP + side * half + place * _SIDE, top + _LINE))
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _thumbnails(pair: Pair) -> list[list[Image.Image]]:
    """Floats are brought to 0–255 by the left side's range."""
    low, high = (0, 255) if pair.left.dtype == torch.uint8 else (pair.left.min(), pair.left.max())
    sides = []
    for pictures in (pair.left, pair.right):
        frames = frames_of(pictures[None])
        assert frames is not None
        levels = ((frames[:_MOST_FRAMES].float() - low) * 255 / (high - low + 1e-9)).clip(0, 255)
        images = (Image.fromarray(frame.round().byte().contiguous().numpy()) for frame in levels)
        sides.append([ImageOps.contain(image, (_SIDE - 4, _SIDE)) for image in images])
    return sides
