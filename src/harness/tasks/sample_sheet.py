"""Draws samples.png: a few pictures from each loader, as the model gets them.

The file holds the user's data, so it stays in the output folder. Only its path is in the result.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from harness.adapters.inspection import NOT_FINITE_LEVEL
from harness.storage.atomic import replacing
from harness.storage.outputs import SOFTWARE, free_path

SHEET_FILE = "samples.png"
Thumbnails = Mapping[str, Sequence[dict[str, Any]]]  # of one loader, by field

_COLUMNS, _MOST_ROWS = 8, 24
_SIDE_PX, _GAP_PX, _LINE_PX = 112, 8, 24
_NOT_FINITE_COLOUR = (255, 0, 255)
_HEADING = "Each row is rescaled linearly, alike in all channels. NaN and infinity are magenta."


def write_sample_sheet(loaders: Mapping[str, Thumbnails], folder: Path) -> str | None:
    """Write a row for each field of each named loader. Return the path, if there were pictures."""
    rows = [
        (f"{loader}, field {name}", thumbnails[:_COLUMNS])
        for loader, fields in loaders.items()
        for name, thumbnails in fields.items()
    ][:_MOST_ROWS]
    if not rows:
        return None
    cell_px = _SIDE_PX + _GAP_PX
    row_px = _LINE_PX + cell_px
    size = _GAP_PX + _COLUMNS * cell_px, _GAP_PX + _LINE_PX + len(rows) * row_px
    sheet = Image.new("RGB", size, "whitesmoke")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    draw.text((_GAP_PX, _GAP_PX), _HEADING, "dimgray", font)
    for number, (title, thumbnails) in enumerate(rows):
        top = _GAP_PX + _LINE_PX + number * row_px
        ends = [end for each in thumbnails for end in each["span"] or ()]
        low, high = min(ends, default=0), max(ends, default=0)
        scale = f"black is {low:.4g}, white is {high:.4g}" if high > low else f"all are {low:.4g}"
        title = title.encode("ascii", "replace").decode().replace("\n", " ")[:80]
        draw.text((_GAP_PX, top + 2), f"{title}: {scale}", "black", font)
        for column, thumbnail in enumerate(thumbnails):
            sheet.paste(
                _picture(thumbnail, low, high), (_GAP_PX + column * cell_px, top + _LINE_PX)
            )
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", SOFTWARE)
    path = free_path(folder / SHEET_FILE)
    with replacing(path) as draft:
        sheet.save(draft, "PNG", pnginfo=info)
    return str(path)


def _picture(thumbnail: dict[str, Any], black: float, white: float) -> Image.Image:
    levels = np.frombuffer(base64.b64decode(thumbnail["levels"]), np.uint8)
    levels = levels.reshape(thumbnail["shape"])
    low, high = thumbnail["span"] or (black, black)
    values = low + levels / (NOT_FINITE_LEVEL - 1) * (high - low)
    shades = ((values - black) / (white - black or 1) * 255).round().clip(0, 255).astype(np.uint8)
    pixels = np.broadcast_to(shades, (*levels.shape[:2], 3)).copy()
    pixels[(levels == NOT_FINITE_LEVEL).any(-1)] = _NOT_FINITE_COLOUR
    box = _SIDE_PX, _SIDE_PX
    return ImageOps.contain(Image.fromarray(pixels), box, Image.Resampling.NEAREST)
