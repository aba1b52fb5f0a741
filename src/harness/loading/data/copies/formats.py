"""The ways in which a copy stores frames: as H.264, as JPEG, or raw."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from fractions import Fraction
from functools import partial
from typing import Any, Protocol, TypeAlias

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from harness.loading.media.video_scale import plane_pixels
from harness.loading.media.view import Box

SEGMENT_FRAMES = 16  # frames that are stored together. In H.264 they are one GOP

Pixels: TypeAlias = NDArray[np.uint8]
# The stored bytes of some frames, by frame number and in the order of decoding.
Segment: TypeAlias = Mapping[int, Any]
Picture: TypeAlias = Callable[[Box], Pixels]  # a decoded frame, which gives the pixels in a box

_JPEG_QUALITY = 90
_X264 = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "crf": "21",
    # Every fourth frame is a reference. No frame refers to the others, so they can be left out.
    "x264-params": "bframes=3:b-adapt=0:b-pyramid=none:scenecut=0:fullrange=on:psy=0:aq-mode=0",
}


class Format(Protocol):
    decoder: str  # the name to report
    bytes_per_pixel: float  # of typical footage, to estimate a copy's size
    to_rgb: int | None  # OpenCV's conversion of a picture's pixels

    def encode(self, frames: Mapping[int, Pixels]) -> Segment:
        """Encode RGB frames of one size, which are given by their numbers."""

    def decode(
        self, segments: Iterable[Segment], wanted: Set[int], size: tuple[int, int]
    ) -> Iterator[tuple[int, Picture]]:
        """Yield those of the segments' frames that are wanted, with their numbers."""


class Raw(Format):
    decoder, bytes_per_pixel, to_rgb = "nothing", 3.0, None

    def encode(self, frames: Mapping[int, Pixels]) -> Segment:
        return {number: frame.tobytes() for number, frame in frames.items()}

    def decode(
        self, segments: Iterable[Segment], wanted: Set[int], size: tuple[int, int]
    ) -> Iterator[tuple[int, Picture]]:
        for segment in segments:
            for number in segment.keys() & wanted:
                yield number, partial(Box.cut, pixels=segment[number].reshape(*size, 3))


class Jpeg(Format):
    decoder, bytes_per_pixel, to_rgb = "opencv", 0.25, cv2.COLOR_BGR2RGB

    def encode(self, frames: Mapping[int, Pixels]) -> Segment:
        quality = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
        return {
            number: cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), quality)[1].tobytes()
            for number, rgb in frames.items()
        }

    def decode(
        self, segments: Iterable[Segment], wanted: Set[int], size: tuple[int, int]
    ) -> Iterator[tuple[int, Picture]]:
        for segment in segments:
            for number in segment.keys() & wanted:
                pixels: Any = cv2.imdecode(segment[number], cv2.IMREAD_COLOR)
                if pixels is not None:
                    yield number, partial(Box.cut, pixels=pixels)


class H264(Format):
    """Full-range BT.601 in 4:2:0. OpenCV converts the colours, which swscale does far slower."""

    decoder, bytes_per_pixel, to_rgb = "pyav", 0.03, cv2.COLOR_YCrCb2RGB

    def encode(self, frames: Mapping[int, Pixels]) -> Segment:
        encoder: Any = av.CodecContext.create("libx264", "w")
        height, width = next(iter(frames.values())).shape[:2]
        encoder.height, encoder.width = height + height % 2, width + width % 2
        encoder.pix_fmt, encoder.thread_count, encoder.options = "yuv420p", 1, dict(_X264)
        encoder.time_base, encoder.framerate = Fraction(1, 30), Fraction(30)
        packets = []
        for number, rgb in frames.items():
            even = cv2.copyMakeBorder(rgb, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            luma, red, blue = cv2.split(cv2.cvtColor(even, cv2.COLOR_RGB2YCrCb))
            frame = av.VideoFrame(encoder.width, encoder.height, "yuv420p")
            for plane, channel in zip(frame.planes, (luma, blue, red), strict=True):
                shape = plane.width, plane.height
                cv2.resize(channel, shape, plane_pixels(plane), interpolation=cv2.INTER_AREA)
            frame.pts = number
            packets += encoder.encode(frame)
        return {packet.pts: bytes(packet) for packet in (*packets, *encoder.encode(None))}

    def decode(
        self, segments: Iterable[Segment], wanted: Set[int], size: tuple[int, int]
    ) -> Iterator[tuple[int, Picture]]:
        decoder: Any = av.CodecContext.create("h264", "r")
        decoder.thread_count = 1
        packets = [packet for segment in segments for packet in _needed_packets(segment, wanted)]
        for packet in (*packets, None):
            for frame in decoder.decode(packet):
                if frame.pts in wanted and not frame.is_corrupt:
                    yield frame.pts, partial(_merged_planes, frame)


def _merged_planes(frame: av.VideoFrame, box: Box) -> Pixels:
    """Return a box of a 4:2:0 frame as YCrCb. Its colour is enlarged with a margin around it."""
    top, left = max(0, box.top // 2 - 1), max(0, box.left // 2 - 1)
    around = Box(top, left, box.height // 2 + 4, box.width // 2 + 4)
    inside = box._replace(top=box.top - 2 * top, left=box.left - 2 * left)
    luma, *chroma = map(plane_pixels, frame.planes)
    blue, red = (inside.cut(cv2.resize(around.cut(half), None, fx=2, fy=2)) for half in chroma)
    return np.asarray(cv2.merge([box.cut(luma), red, blue]), np.uint8)


def _needed_packets(segment: Segment, wanted: Set[int]) -> list["av.Packet[Any]"]:
    """Return the packets of the wanted frames, and of the reference frames before them."""
    numbers = list(segment)
    while numbers and numbers[-1] not in wanted:
        numbers.pop()
    packets, latest = [], -1
    for number in numbers:
        # A frame that is stored after a later one is a B-frame.
        if number in wanted or number > latest:
            data = segment[number]
            packets.append(packet := av.Packet(len(data)))  # FFmpeg needs its own padded buffer
            packet.update(data)
            packet.pts = number
        latest = max(latest, number)
    return packets


FORMATS: dict[str, Format] = {"h264": H264(), "jpeg": Jpeg(), "raw": Raw()}
