"""Scaling decoded frames to RGB, antialiased and with their colour tags honoured.

HDR pixels (ITU-R BT.2100, PQ or HLG) are tone-mapped. As stored, they look grey and washed out.
"""

from functools import cache
from typing import Any

import av
import cv2
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from harness.loading.media.image import resize_image
from harness.loading.media.pyav_versions import is_full_range, resize_frame
from harness.loading.media.view import Box, Orientation, upright_image
from harness.system import usage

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


# Red's and blue's share in luma, by FFmpeg's colour space number. Untagged video is BT.601.
_BT601 = (0.299, 0.114)
_LUMA_SHARES = {1: (0.2126, 0.0722), 2: _BT601, 5: _BT601, 6: _BT601}
_CONVERTIBLE, _UNTAGGED = {0, 1, 2, 4, 5, 6, 7, 9}, 2  # by swscale


class Scaler:
    """Scales decoded frames to upright RGB arrays.

    Keep one for many frames: setting up its filters costs more than scaling a frame.
    """

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._part: av.VideoFrame | None = None
        self._part_planes: list[NDArray[np.uint8]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Scaler, ()  # FFmpeg's objects can't be pickled, so a worker gets a new one

    @usage.staged("transform")
    def scale(
        self,
        frame: av.VideoFrame,
        orientation: Orientation,
        out: NDArray[np.uint8],
        box: Box | None = None,
        transfer: int = _UNTAGGED,
    ) -> None:
        """Write the frame, upright, into `out`.

        `box` is the part to keep, of the stored frame. `transfer` is the video's transfer function.
        """
        rows, columns = out.shape[:2]
        size = (rows, columns) if Orientation.TRANSPOSE in orientation else (columns, rows)
        if frame.colorspace not in _CONVERTIBLE:  # FFmpeg's own command ignores such a tag too
            frame.colorspace = _UNTAGGED
        if transfer in (PQ, HLG):
            out[:] = upright_image(
                tone_map(self._deep_rgb(frame, size, box), transfer), orientation
            )
            return
        is_usual = frame.format.name in ("yuv420p", "yuvj420p") and frame.colorspace in _LUMA_SHARES
        if box is not None and (not is_usual or any(number % 2 for number in box)):
            whole = resize_frame(self._reformatter, frame, (frame.width, frame.height), "rgb24")
            part = np.ascontiguousarray(box.cut(whole.to_ndarray()))
            out[:] = upright_image(resize_image(part, size[1], size[0]), orientation)
            return
        if not is_usual:
            scaled = resize_frame(self._reformatter, frame, size, "rgb24")
            out[:] = upright_image(scaled.to_ndarray(), orientation)
            return
        # The usual case. swscale's accurate step to RGB is slow, so OpenCV takes that step.
        to_rgb = rgb_matrix(frame.colorspace, is_full_range(frame))
        _, _, height, width = part_box = box or Box(0, 0, frame.height, frame.width)
        halves = width % 4 == height % 4 == 0 and width >= 3 * size[0] and height >= 3 * size[1]
        if halves or box is not None:
            frame = self._cut(frame, part_box, 2 if halves else 1)
        small = resize_frame(self._reformatter, frame, size, None)
        planes = [upright_image(plane_pixels(plane), orientation) for plane in small.planes]
        cv2.transform(cv2.merge(planes), to_rgb, out)

    def _deep_rgb(
        self, frame: av.VideoFrame, size: tuple[int, int], box: Box | None
    ) -> NDArray[np.uint16]:
        """Return the frame, or a box of it, as 16-bit RGB of this width and height."""
        first_size = (frame.width, frame.height) if box else size
        pixels: Any = resize_frame(self._reformatter, frame, first_size, "rgb48le").to_ndarray()
        if box:
            pixels = cv2.resize(box.cut(pixels), size, interpolation=cv2.INTER_AREA)
        return np.asarray(pixels, np.uint16)

    def _cut(self, frame: av.VideoFrame, box: Box, shrink: int) -> av.VideoFrame:
        """Return a box of the frame as a frame of its own, at full or at half size.

        OpenCV averages 2×2 blocks almost for free. That quarters swscale's work, and moves pixels
        by under one level on average.
        """
        shape = box.width // shrink, box.height // shrink
        if self._part is None or (self._part.width, self._part.height) != shape:
            self._part = av.VideoFrame(*shape, "yuv420p")
            self._part_planes = [plane_pixels(plane) for plane in self._part.planes]
        chroma_box = Box(*(number // 2 for number in box))
        boxes = box, chroma_box, chroma_box
        for plane, plane_box, part in zip(frame.planes, boxes, self._part_planes, strict=True):
            pixels = plane_box.cut(plane_pixels(plane))
            cv2.resize(pixels, part.shape[::-1], part, interpolation=cv2.INTER_AREA)
        return self._part


@cache
def rgb_matrix(colorspace: int, full_range: bool) -> NDArray[np.float64]:
    """Return the 3×4 affine map from Y, Cb and Cr to RGB."""
    red, blue = _LUMA_SHARES[colorspace]
    green = 1 - red - blue
    from_cb, from_cr = 2 * (1 - blue), 2 * (1 - red)
    linear = np.array(
        [[1, 0, from_cr], [1, -from_cb * blue / green, -from_cr * red / green], [1, from_cb, 0]]
    )
    if not full_range:
        linear *= [255 / 219, 255 / 224, 255 / 224]
    return np.column_stack([linear, -linear @ [0 if full_range else 16, 128, 128]])


def plane_pixels(plane: VideoPlane) -> NDArray[np.uint8]:
    """Return a writable view of a plane, without the padding at the end of its lines."""
    shape, strides = (plane.height, plane.width), (plane.line_size, 1)
    return np.ndarray(shape, np.uint8, memoryview(plane), strides=strides)
