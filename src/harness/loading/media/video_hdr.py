"""Tone mapping: turning HDR pixels (ITU-R BT.2100, PQ or HLG) into those of an ordinary screen.

Read as they are stored, HDR pixels look grey and washed out.
"""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

PQ, HLG = 16, 18  # FFmpeg's numbers for these transfer functions

_WHITE_NITS = 203  # of a white surface. Highlights are brighter
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2
_KNEE = 0.5  # light up to this share of white is kept, and all brighter light is compressed
_SCREEN_GAMMA = 2.4
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def tone_map(rgb: NDArray[np.uint16], transfer: int) -> NDArray[np.uint8]:
    """Convert 16-bit BT.2020 RGB with this transfer function to 8-bit BT.709 RGB."""
    light = _linear_light(transfer)[rgb]
    if transfer == HLG:  # it stores the scene's light, to which a screen adds contrast
        light *= _HLG_PEAK_NITS * (light @ _BT2020_LUMA)[..., None] ** (_HLG_GAMMA - 1)
    light = np.maximum(cv2.transform(light, _BT2020_TO_BT709 / _WHITE_NITS), 0, dtype=np.float32)
    # All channels are scaled by the brightest one's factor, which keeps the hue.
    peak = np.maximum(light.max(axis=2, keepdims=True), _KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    return np.asarray(255 * light ** (1 / _SCREEN_GAMMA) + 0.5, np.uint8)


@cache
def _linear_light(transfer: int) -> NDArray[np.float32]:
    """Return the light for each 16-bit code: in nits for PQ, and from 0 to 1 for HLG."""
    code = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = code ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return np.asarray(10_000 * ratio ** (1 / 0.1593017578125), np.float32)
    bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(code <= 0.5, code**2 / 3, bright).astype(np.float32)
