"""The eight ways a picture can be stored, and how to stand it upright."""

from enum import IntFlag
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


class Orientation(IntFlag):
    """What to do to the stored picture, in this order."""

    UPRIGHT = 0
    TRANSPOSE = 1
    FLIP_X = 2
    FLIP_Y = 4


def from_display_matrix(matrix: bytes) -> Orientation:
    """FFmpeg's matrix shows the stored point (x, y) at (a·x + c·y, b·x + d·y)."""
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    across, down = (c, b) if transposed else (a, d)
    return Orientation(transposed | (across < 0) << 1 | (down < 0) << 2)


def upright_image(image: NDArray[Any], orientation: Orientation) -> NDArray[Any]:
    """For one [H,W] or [H,W,C] array. OpenCV does this several times faster than NumPy."""
    if Orientation.TRANSPOSE in orientation:
        image = cv2.transpose(image)
    if Orientation.FLIP_X in orientation:
        image = cv2.flip(image, 1)
    return cv2.flip(image, 0) if Orientation.FLIP_Y in orientation else image


def upright_tensor(images: "torch.Tensor", orientation: Orientation) -> "torch.Tensor":
    """For [...,H,W,C] on any device."""
    if Orientation.TRANSPOSE in orientation:
        images = images.transpose(-3, -2)
    if Orientation.FLIP_X in orientation:
        images = images.flip(-2)
    return images.flip(-3) if Orientation.FLIP_Y in orientation else images
