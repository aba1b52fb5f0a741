"""The geometry of a picture: how it is rotated upright, and how a sample crops and flips it.

The crop is computed twice, in NumPy and in a DALI graph, and the two must agree.
"""

import math
import struct
from enum import IntFlag
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


class Orientation(IntFlag):
    """The steps that stand a stored picture upright, applied in this order."""

    UPRIGHT = 0
    TRANSPOSE = 1
    FLIP_X = 2
    FLIP_Y = 4


def from_display_matrix(matrix: bytes) -> Orientation:
    """Return the orientation that a video's display matrix describes.

    FFmpeg's matrix shows the stored point (x, y) at (a·x + c·y, b·x + d·y).
    """
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    orientation = Orientation.TRANSPOSE if transposed else Orientation.UPRIGHT
    if across < 0:
        orientation |= Orientation.FLIP_X
    if down < 0:
        orientation |= Orientation.FLIP_Y
    return orientation


def write_display_matrix(path: Path, degrees: int, mirrored: bool = False) -> None:
    """Tag a one-track MP4 or MOV to be shown turned anticlockwise, and then mirrored.

    PyAV can write this tag only from version 17.1.
    """
    cos, sin = ((1, 0), (0, 1), (-1, 0), (0, -1))[degrees // 90 % 4]
    across = -1 if mirrored else 1
    data = bytearray(path.read_bytes())
    header = data.index(b"tkhd", data.rindex(b"moov"))
    matrix_at = header + (56 if data[header + 4] else 44)  # by the header's version
    entries = across * cos, -sin, 0, across * sin, cos
    struct.pack_into(">5i", data, matrix_at, *(entry << 16 for entry in entries))
    path.write_bytes(data)


def upright_image(image: NDArray[Any], orientation: Orientation) -> NDArray[Any]:
    """Stand one [H,W] or [H,W,C] array upright. OpenCV is several times faster than NumPy here."""
    if not orientation:
        return image
    if Orientation.TRANSPOSE in orientation:
        image = cv2.transpose(image)
    if Orientation.FLIP_X in orientation:
        image = cv2.flip(image, 1)
    return cv2.flip(image, 0) if Orientation.FLIP_Y in orientation else image


def upright_tensor(images: "torch.Tensor", orientation: Orientation) -> "torch.Tensor":
    """Stand a [...,H,W,C] tensor upright, on any device."""
    if Orientation.TRANSPOSE in orientation:
        images = images.transpose(-3, -2)
    if Orientation.FLIP_X in orientation:
        images = images.flip(-2)
    return images.flip(-3) if Orientation.FLIP_Y in orientation else images


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return a view of this part of a picture."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def as_stored(self, orientation: Orientation, height: int, width: int) -> "Box":
        """Return where this box of an upright picture of that size lies in the stored picture."""
        top = height - self.top - self.height if Orientation.FLIP_Y in orientation else self.top
        left = width - self.left - self.width if Orientation.FLIP_X in orientation else self.left
        if Orientation.TRANSPOSE in orientation:
            return Box(left, top, self.width, self.height)
        return Box(top, left, self.height, self.width)


class View(NamedTuple):
    """A square crop and a flip, drawn before the picture's size is known. All are shares of 1."""

    side: float = 0  # of the picture's short side; 0 for no crop, unless there is an `area`
    area: float = 0  # of the picture
    down: float = 0.5  # of the room that the crop leaves
    across: float = 0.5
    flip: bool = False

    @property
    def crops(self) -> bool:
        return bool(self.side or self.area)

    def box(self, height: int, width: int, multiple: int = 1) -> Box:
        """Return the crop of an upright picture, with its numbers rounded to this multiple."""
        if not self.crops:
            return Box(0, 0, height, width)
        short = min(height, width)
        multiple = min(multiple, short)
        wanted = self.side * short + math.sqrt(self.area * height * width)
        side = min(max(1, math.floor(wanted / multiple + 0.5)), short // multiple) * multiple
        top = math.floor(self.down * ((height - side) // multiple + 1)) * multiple
        left = math.floor(self.across * ((width - side) // multiple + 1)) * multiple
        return Box(top, left, side, side)


def per_sample(rows: Any) -> Any:
    """Return a graph node that gives each sample its row, in the order of the graph's reader."""
    from nvidia.dali import fn, types

    def row_of(sample: Any) -> Any:
        return rows[sample.idx_in_epoch % len(rows)]  # the reader also goes round, to read ahead

    return fn.external_source(row_of, batch=False, dtype=types.FLOAT, ndim=1)


def corners(box: Box, flip_down: bool, flip_across: bool) -> Any:
    """Return a box's first and last corner. DALI mirrors an axis whose end comes first."""
    down = [box.top, box.top + box.height][:: -1 if flip_down else 1]
    across = [box.left, box.left + box.width][:: -1 if flip_across else 1]
    return np.array([down[0], across[0], down[1], across[1]], np.float32)


def corners_in_graph(view: Any, shape: Any, crops: bool) -> Any:
    """Do as `View.box` and `corners` do, on graph nodes, since only DALI knows an image's size."""
    from nvidia.dali import fn, math, types

    height, width = (fn.cast(shape[axis], dtype=types.FLOAT) for axis in (0, 1))
    top, left, rows, columns = 0 * height, 0 * width, height, width
    if crops:
        short = math.min(height, width)
        wanted = view[0] * short + math.sqrt(view[1] * height * width)
        rows = columns = math.min(math.max(1.0, math.floor(wanted + 0.5)), short)
        top = math.floor(view[2] * (height - rows + 1))
        left = math.floor(view[3] * (width - columns + 1))
    flipped = view[4] * columns
    return fn.stack(top, left + flipped, top + rows, left + columns - flipped)


def resize_within(pictures: Any, region: Any, size: int) -> Any:
    """Resize to a square the part of each picture or clip that lies between its two corners."""
    from nvidia.dali import fn

    return fn.resize(
        pictures, size=[size, size], roi_start=region[:2], roi_end=region[2:], antialias=True
    )
