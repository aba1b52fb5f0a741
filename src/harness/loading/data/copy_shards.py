"""How a copy is stored: frames as H.264, JPEG or raw pixels, in Arrow files called shards.

A shard holds the frames of several source files. Each record batch is a segment, with a row for
each frame. A source file's segments follow one another. The last batch has one row, whose `data` is
the table of contents as an Arrow stream. A shard gets its name only once it is whole, so one that
can be opened is complete, and it never changes afterwards.

Each row has a checksum, which is checked whenever its bytes are read. The checksum also covers the
source file's key and the segment's frame numbers, so it proves that these are the right bytes.
"""

from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Set
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import av
import cv2
import numpy as np
import pyarrow as pa
import xxhash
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
    # Without cpu-independent, the AVX-512 code for the macroblock tree reads uninitialised memory,
    # and no two builds are alike.
    "x264-params": "bframes=3:b-adapt=0:b-pyramid=none:scenecut=0:fullrange=on:psy=0:aq-mode=0"
    ":cpu-independent=1",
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


_SEGMENT = pa.schema({"frame": pa.int64(), "checksum": pa.uint64(), "data": pa.large_binary()})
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
_DAMAGED = ".damaged"  # the suffix of an empty file that marks the shard of the same name


class DamagedShard(Exception):
    """A shard's bytes are not those that were written."""


def _seed(key: bytes, frames: list[int]) -> int:
    return xxhash.xxh3_64_intdigest(key + repr(frames).encode()) >> 1


class ShardWriter:
    def __init__(self, sink: Any) -> None:
        self._sink, self._writer = sink, pa.ipc.new_file(sink, _SEGMENT)
        self.segments = 0
        self.contents: list[dict[str, Any]] = []

    @property
    def size(self) -> int:
        return int(self._sink.tell())

    def add(self, key: bytes, segment: Segment) -> None:
        """Append a segment of the source file that has this key."""
        frames, blobs = [*map(int, segment)], [*segment.values()]
        seed = _seed(key, frames)
        checksums = [xxhash.xxh3_64_intdigest(data, seed + row) for row, data in enumerate(blobs)]
        self._writer.write_batch(pa.record_batch([frames, checksums, blobs], schema=_SEGMENT))
        self.segments += 1

    def finish(self) -> None:
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, CONTENTS) as writer:
            writer.write_table(pa.Table.from_pylist(self.contents, CONTENTS))
        self.add(b"", {-1: stream.getvalue().to_pybytes()})
        self._writer.close()


def shard_files(folder: Path) -> list[Path]:
    """Return the folder's shards, sound or not, and then the marks of the damaged ones."""
    return [*sorted(folder.glob("*.arrow")), *folder.glob(f"*{_DAMAGED}")]


def mark_damaged(shard: Path) -> bool:
    """Make later runs pass over a shard, which stays for its readers. Return whether they will."""
    try:
        shard.with_suffix(_DAMAGED).touch()
    except OSError:
        return False
    return True


def read_contents(files: list[Path]) -> tuple[list[Path], pa.Table]:
    """Return the sound shards among `shard_files`, and their contents with a `shard` column.

    A damaged shard is passed over, so what it held is made again.
    """
    paths: list[Path] = []
    tables = [CONTENTS.append(pa.field("shard", pa.int64())).empty_table()]
    damaged = {path.stem for path in files if path.suffix == _DAMAGED}
    for path in (path for path in files if path.stem not in damaged):
        with suppress(OSError, DamagedShard, KeyError), pa.OSFile(str(path)) as file:
            with _as_damage():
                shard = pa.ipc.open_file(file)
                data = _StoredSegment(shard, shard.num_record_batches - 1, b"")[-1]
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

    def segment(self, path: Path, number: int, key: bytes, wanted: Set[int]) -> Segment:
        """Return a segment of the source file `key`, whose `wanted` frames the caller will read."""
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._mapped, self._mapped_bytes = {}, 0
        shard = self._mapped.get(path)
        file = pa.memory_map(str(path)) if shard is None else None
        with _as_damage():
            if shard is None:
                shard = self._mapped[path] = pa.ipc.open_file(file)
            segment = _StoredSegment(shard, number, key)
        self._mapped_bytes += max(_LEAST_MAPPED_BYTES, segment.size_of(wanted))
        return segment


@contextmanager
def _as_damage() -> Iterator[None]:
    """Turn Arrow's errors on parsing an open shard into `DamagedShard`."""
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DamagedShard(error) from None


class _StoredSegment(Mapping[int, Any]):
    """A segment in a shard. Taking a frame raises `DamagedShard` unless its checksum is right."""

    def __init__(self, shard: Any, number: int, key: bytes) -> None:
        batch = shard.get_batch(number)
        if not batch.schema.equals(_SEGMENT):
            raise DamagedShard("its columns have changed")
        batch.validate()
        frames, checksums, blobs = batch.columns
        numbers = frames.to_pylist()
        self._rows = {frame: row for row, frame in enumerate(numbers)}
        if numbers:
            _, offsets, buffer = blobs.buffers()
            self._data = np.frombuffer(buffer, np.uint8)
            self._ends = np.frombuffer(offsets, np.int64, len(numbers) + 1).tolist()
            self._checksums, self._seed = checksums.to_numpy(), _seed(key, numbers)

    def __getitem__(self, frame: int) -> Any:
        row = self._rows[frame]
        data = self._data[self._ends[row] : self._ends[row + 1]]
        if xxhash.xxh3_64_intdigest(data.data, self._seed + row) != int(self._checksums[row]):
            raise DamagedShard(f"frame {frame} has the wrong checksum")
        return data

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def keys(self) -> KeysView[int]:
        return self._rows.keys()  # Mapping's own would check a frame to see whether it is there

    def size_of(self, frames: Set[int]) -> int:
        rows = (self._rows[frame] for frame in self._rows.keys() & frames)
        return sum(self._ends[row + 1] - self._ends[row] for row in rows)
