"""How a copy is stored: frames as H.264, JPEG or raw pixels, in Arrow files called shards.

A shard holds the frames of several source files. Each record batch is a segment, with a row for
each frame. A source file's segments follow one another. The last batch has one row, whose `data` is
the table of contents as an Arrow stream. A shard gets its name only once it is whole, so one that
can be opened is complete.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import av
import cv2
import numpy as np
import pyarrow as pa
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


_SEGMENT = pa.schema({"frame": pa.int64(), "data": pa.large_binary()})
CONTENTS = pa.schema(
    {
        "name": pa.binary(),
        "key": pa.binary(),  # the name, size and modification time of the source file
        "first_segment": pa.int64(),
        "segments": pa.int64(),
        "height": pa.int64(),  # of the source, upright
        "width": pa.int64(),
        "bytes": pa.int64(),
        "seconds": pa.float64(),  # its share of the time that the build took
        "squared_error": pa.float64(),  # summed over `compared` values
        "compared": pa.int64(),
        "damage": pa.string(),  # why some frames are missing
        "warning": pa.string(),
    }
)
# The pages of a mapped file count as the process's memory, so maps are dropped now and then.
_MOST_MAPPED_BYTES = 32 * 10**6
_LEAST_MAPPED_BYTES = 1 << 17  # for each segment read: the system maps neighbouring pages too


class ShardWriter:
    def __init__(self, sink: Any) -> None:
        self._sink, self._writer = sink, pa.ipc.new_file(sink, _SEGMENT)
        self.segments = 0
        self.contents: list[dict[str, Any]] = []

    @property
    def bytes(self) -> int:
        return int(self._sink.tell())

    def add(self, segment: Segment) -> None:
        self._writer.write_batch(
            pa.record_batch([[*segment], [*segment.values()]], schema=_SEGMENT)
        )
        self.segments += 1

    def finish(self) -> None:
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, CONTENTS) as writer:
            writer.write_table(pa.Table.from_pylist(self.contents, CONTENTS))
        self.add({-1: stream.getvalue().to_pybytes()})
        self._writer.close()


@contextmanager
def writing_shard(draft: Path, path: Path) -> Iterator[ShardWriter]:
    """Yield a writer on `draft`, which becomes the shard `path` unless it was given no contents."""
    try:
        with pa.OSFile(str(draft), "wb") as sink:
            yield (writer := ShardWriter(sink))
            writer.finish()
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if writer.contents:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_contents(folder: Path) -> tuple[list[Path], pa.Table]:
    """Return the folder's shards, and their contents with a `shard` column that numbers them.

    A damaged shard is passed over, so what it held is made again.
    """
    paths: list[Path] = []
    tables = [CONTENTS.append(pa.field("shard", pa.int64())).empty_table()]
    for path in sorted(folder.glob("*.arrow")):
        with suppress(OSError, pa.ArrowException, KeyError), pa.OSFile(str(path)) as file:
            shard = pa.ipc.open_file(file)
            data = _segment(shard, shard.num_record_batches - 1)[-1]
            table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
            tables.append(table.append_column("shard", pa.array(np.full(len(table), len(paths)))))
            paths.append(path)
    return paths, pa.concat_tables(tables)


class ShardReader:
    """Reads segments from memory-mapped shards, without copying them."""

    def __init__(self) -> None:
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ShardReader, ()

    def segment(self, path: Path, number: int, wanted: Set[int]) -> Segment:
        """Return a segment, of which the caller will read the `wanted` frames."""
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._mapped, self._mapped_bytes = {}, 0
        shard = self._mapped.get(path)
        if shard is None:
            shard = self._mapped[path] = pa.ipc.open_file(pa.memory_map(str(path)))
        segment = _segment(shard, number)
        touched = sum(len(segment[frame]) for frame in segment.keys() & wanted)
        self._mapped_bytes += max(_LEAST_MAPPED_BYTES, touched)
        return segment


def _segment(shard: Any, number: int) -> Segment:
    frames, blobs = shard.get_batch(number).columns
    if not len(frames):
        return {}
    _, offsets, buffer = blobs.buffers()
    data = np.frombuffer(buffer, np.uint8)
    ends = np.frombuffer(offsets, np.int64, len(frames) + 1).tolist()
    parts = (data[start:end] for start, end in pairwise(ends))
    return dict(zip(frames.to_pylist(), parts, strict=True))
