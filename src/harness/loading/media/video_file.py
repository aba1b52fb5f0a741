"""Opening a video, and numbering its frames: frame i is the i-th frame that a player shows.

`numbered_frames` is where FFmpeg's decoder is called.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer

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
    fps: float  # as the header states it. video_times.py has the true times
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
