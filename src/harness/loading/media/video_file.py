"""Opening a video, and finding the number and the display time of each frame.

Frame i is the i-th frame that a player shows. `numbered_frames` is where FFmpeg's decoder is
called.

A header's frame rate can't be trusted: videos pause, drop frames and vary their rate. Times here
come from the timestamps, and count from the first frame that is shown.
"""

import heapq
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from harness.loading.media.pyav_versions import CAN_USE_HEADER, open_container
from harness.loading.media.source import MediaError
from harness.storage.location import Location


@dataclass(frozen=True)
class VideoInfo:
    """What `probe_video` learns about a file: enough to seek to any frame exactly."""

    frames: int
    height: int  # as it is shown: upright, and with square pixels
    width: int
    pixel_rows: int  # upright, in stored pixels
    pixel_columns: int
    fps: float  # as the header states it. a `Timeline` has the true times
    stream: int
    codec: str
    orientation: int
    reorder_depth: int
    # Where decoding can start. `key_numbers` count the frames stored before each keyframe, which
    # is the keyframe's own number unless its GOP is open. The first entry is the file's start.
    key_numbers: Sequence[int]
    key_stamps: Sequence[int]
    stamps: str  # what those stamps are: "dts", "pts", or "none" if timestamps can't be trusted
    from_start: bool  # it has keyframes, but a seek to one can't be trusted
    # The packets that later keyframes depend on, as they set a palette or the codec's parameters.
    # They are numbered in the order stored.
    setup_packets: Sequence[int]
    variable_rate: bool
    steady: bool  # an MP4's header shows that the frames keep to `fps`
    plain_colour: bool  # 8-bit BT.601 or BT.709 in the codec's usual range, and not HDR
    colorspace: int  # FFmpeg's numbers for the colour matrix and the transfer function
    transfer: int
    plain_layout: bool  # one video stream, none of whose frames is hidden
    header_frames: int  # the count that the header states, or 0
    checksum: int  # of the content, as far as the probe has read it


def open_video(path: Location, header_only: bool = False) -> InputContainer:
    """Open a video for decoding on one thread.

    FFmpeg decodes a file's first frames to learn about it, which takes a tenth of a chunk's time.
    An MP4's header says enough, so `header_only` skips that, and refuses other containers.
    """
    # "file:" keeps FFmpeg from taking a name with a colon for a protocol, and the whitelist keeps
    # a playlist that poses as a video from reaching the network.
    options = {"protocol_whitelist": "file"}
    if header_only:
        options["format_whitelist"] = "mp4"
    if header_only and CAN_USE_HEADER:
        options |= {"probesize": "32", "formatprobesize": "1048576", "skip_frame": "all"}
    source = f"file:{path}" if isinstance(path, Path) else path.open("rb")
    container = open_container(source, options)
    for stream in container.streams.video:
        if stream.codec_context is not None:
            stream.codec_context.options = {}
            stream.codec_context.thread_count = 1
    return container


def is_shown(packet: "av.Packet[Any]", codec: str) -> bool:
    """Return whether this packet holds a frame that a player shows."""
    if not packet.size or packet.is_discard:
        return False
    # VP8 stores reference-only frames as packets of their own, marked in their first byte.
    return codec != "vp8" or bool(memoryview(packet)[0] & 0x10)


def numbered_frames(
    stream: av.VideoStream, packets: Iterable["av.Packet[Any]"], number: int, timed: bool
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Decode packets, and yield each frame with its number, counting from `number`.

    If the video is `timed`, which means that its timestamps can be trusted, a frame that the
    decoder drops leaves a gap in the numbers and doesn't shift the rest.
    """
    codec = stream.codec_context.name
    awaited: list[int] = []  # a heap of the timestamps that went in and have not come out
    for packet in packets:
        if timed and packet.pts is not None and is_shown(packet, codec):
            heapq.heappush(awaited, packet.pts)
        for frame in stream.decode(packet):
            if timed and frame.pts is not None:
                while awaited and awaited[0] < frame.pts:
                    heapq.heappop(awaited)
                    number += 1
                if not awaited or heapq.heappop(awaited) != frame.pts:
                    raise MediaError("its frames are not in the order of their timestamps")
            yield number, frame
            number += 1


_EPSILON_S = 1e-7
_MILLISECOND = 1e-3
# In an MPEG stream, FFmpeg takes a longer gap for a jump of the clock, and not for a pause.
_MPEG_FORMATS, _CLOCK_JUMP_S = ("mpegts", "mpeg"), 10


@dataclass(frozen=True)
class Timeline:
    """How long each frame of a video stays on screen."""

    durations: NDArray[np.float64]  # in seconds

    @property
    def seconds(self) -> float:
        """The video's length."""
        return float(self.durations.sum()) - _EPSILON_S

    def frames_at(self, seconds: Any) -> NDArray[np.int64]:
        """Return the frames on screen at these times, as FFmpeg's `fps` filter with `round=up`."""
        ends = np.cumsum(self.durations[:-1])
        return np.asarray(np.searchsorted(ends, seconds + _EPSILON_S, side="right"), np.int64)

    def to_bytes(self) -> bytes:
        """Compress the timeline. Most durations repeat, so this takes few bytes."""
        return zlib.compress(self.durations.astype("<f8").tobytes())

    @staticmethod
    def from_bytes(data: bytes) -> "Timeline":
        return Timeline(np.frombuffer(zlib.decompress(data), "<f8"))


def read_timeline(path: Location, info: VideoInfo) -> Timeline | None:
    """Return a video's timeline, or None if frame i is shown at `i / info.fps`.

    This reads the whole file, unless it is an MP4 whose header shows a constant rate.
    """
    try:
        if info.steady and _ends_steadily(path, info):
            return None
        durations, tick = _read_durations(path, info)
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"can't be read ({error.strerror})") from None
    starts = np.cumsum(durations) - durations
    if keeps_rate(starts, info.fps, tick) and durations[-1] < 1.5 / info.fps:
        return None
    if tick == _MILLISECOND:  # the times were rounded, so 66.7 ms must find the frame at 67 ms
        durations[0] -= tick / 2
    return Timeline(durations)


def keeps_rate(seconds: NDArray[Any], fps: float, tick: float) -> bool:
    """Say whether these times are `1 / fps` apart, but for rounding to a clock with this tick."""
    drift = seconds - np.arange(len(seconds)) / fps
    return bool(np.ptp(drift) <= min(tick, 0.25 / fps) + _EPSILON_S)


def _ends_steadily(path: Location, info: VideoInfo) -> bool:
    """Say whether an MP4's last frames keep to its rate. With B-frames, its header can't tell."""
    if not info.reorder_depth:
        return True
    with open_video(path, header_only=True) as container:
        stream = container.streams[info.stream]
        container.seek(info.key_stamps[-1], stream=stream)
        stamps = [packet.pts or 0 for packet in container.demux(stream) if packet.size]
        tick = float(stream.time_base or 1)
    return bool(stamps) and keeps_rate(np.sort(stamps) * tick, info.fps, tick)


def _read_durations(path: Location, info: VideoInfo) -> tuple[NDArray[np.float64], float]:
    """Return each frame's duration and the tick of the video's clock, both in seconds."""
    with open_video(path) as container:
        stream = container.streams[info.stream]
        assert isinstance(stream, av.VideoStream)
        packets = [
            (packet.pts, packet.dts, packet.duration or None)
            for packet in container.demux(stream)
            if is_shown(packet, info.codec)
        ]
        tick, reorders = float(stream.time_base or 1), stream.codec_context.has_b_frames
        longest_s = _CLOCK_JUMP_S if container.format.name in _MPEG_FORMATS else np.inf
    pts, dts, stated = np.array(packets, np.float64).reshape(-1, 3).T  # None becomes NaN
    known = stated[~np.isnan(stated)]
    usual = np.median(known) if len(known) else 1 / info.fps / tick
    last = usual
    if info.stamps != "none" and not np.isnan(pts).any():
        gaps = np.diff(np.sort(pts))
        last = np.nan_to_num(stated[pts.argmax()], nan=usual)
    else:
        if reorders or len(dts) != info.frames:
            with suppress(av.InvalidDataError):  # reading will name the damage
                dts = _decoded_stamps(path, info)
        gaps = np.diff(dts)
        gaps[~(gaps > 0)] = usual  # a stamp is missing, or the clock starts again
    gaps[gaps * tick > longest_s] = usual
    # The packets before the first frame that can be decoded are never shown.
    durations = np.concatenate([np.full(info.frames, usual), gaps, [last]])[-info.frames :]
    return durations * tick, tick


def _decoded_stamps(path: Location, info: VideoInfo) -> NDArray[np.float64]:
    """Return the decoding time at which each frame leaves the decoder, or NaN if it has none."""
    with open_video(path) as container:
        frames: Any = container.decode(container.streams[info.stream])
        return np.array([frame.dts for frame in frames], np.float64)
