"""The eight ways a picture can be stored, and how to stand it upright."""

import struct
from enum import IntFlag
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
