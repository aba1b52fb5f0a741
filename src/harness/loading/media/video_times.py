"""When each frame of a video is shown, and which frame is on screen at a given time.

A header's frame rate can't be trusted: videos pause, drop frames and vary their rate. Times here
come from the timestamps, and count from the first frame that is shown.
"""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from harness.loading.media.source import MediaError
from harness.loading.media.video_file import VideoInfo, is_shown, open_video
from harness.storage.location import Location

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
