"""Decoding a video's frames by number: frame i is the i-th frame that a player shows.

`read_frames` is the entry point, and `numbered_frames` is where FFmpeg's decoder is called.
"""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from harness.loading.media.orientation import Orientation
from harness.loading.media.pyav_versions import CAN_USE_HEADER, open_container, picture_type
from harness.loading.media.source import MediaError
from harness.loading.media.video_scale import Scaler
from harness.loading.media.view import Box, View
from harness.storage.location import Location

_LARGE_SIDE = 480
_MOST_REORDERED = 17  # packets: H.264's decoder holds at most 16 frames


class _BadSeekError(Exception):
    """Decoding can't start at a keyframe, so the video must be decoded from its start."""


@dataclass(frozen=True)
class VideoInfo:
    """What `probe_video` learns about a file: enough to seek to any frame exactly."""

    frames: int
    height: int  # as it is shown: upright, and with square pixels
    width: int
    pixel_rows: int  # upright, in stored pixels
    pixel_columns: int
    fps: float  # on average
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
    variable_rate: bool
    plain_colour: bool  # 8-bit BT.601 in the codec's usual range
    plain_layout: bool  # one video stream, none of whose frames is hidden
    header_frames: int  # the count that the header states, or 0


def open_video(path: Location, header_only: bool = False) -> InputContainer:
    """Open a video for decoding on one thread.

    FFmpeg decodes a file's first frames to learn about it, which takes a tenth of a chunk's time.
    An MP4's header says enough, so `header_only` skips that.
    """
    # "file:" keeps FFmpeg from taking a name with a colon for a protocol, and the whitelist keeps
    # a playlist that poses as a video from reaching the network.
    options = {"protocol_whitelist": "file"}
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


def read_frames(
    path: Location,
    info: VideoInfo,
    numbers: NDArray[np.int64],
    scaler: Scaler,
    size: tuple[int, int],
    views: Sequence[View] | None = None,
    out: NDArray[np.uint8] | None = None,
) -> NDArray[np.uint8]:
    """Decode the frames with these numbers to upright RGB, shaped [*numbers.shape, H, W, 3].

    `views` has one for each row of `numbers`. Each frame is decoded once, and scaled once for each
    view, however often it is asked for. `out` is the array to fill, in the place of a new one.
    """
    pixels = np.empty((*numbers.shape, *size, 3), np.uint8) if out is None else out
    slots: dict[int, list[tuple[int, ...]]] = {}  # where each frame goes in `pixels`
    for slot in np.ndindex(numbers.shape):
        slots.setdefault(int(numbers[slot]), []).append(slot)
    scalings = [stored_view(info, view) for view in views or [View()]]
    try:
        for number, frame in _decode_wanted(path, info, sorted(slots)):
            if (
                scalings[0][1]
                and frame.height * frame.width != info.pixel_rows * info.pixel_columns
            ):
                raise MediaError(f"its frames change their size at frame {number}")
            scaled: dict[object, tuple[int, ...]] = {}
            for slot in slots[number]:
                orientation, box = scaling = scalings[slot[0] if views else 0]
                if scaled.setdefault(scaling, slot) == slot:
                    scaler.scale(frame, orientation, pixels[slot], box)
                else:
                    pixels[slot] = pixels[scaled[scaling]]
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"can't be decoded ({error.strerror})") from None
    return pixels


def stored_view(info: VideoInfo, view: View) -> tuple[Orientation, Box | None]:
    """Return how to turn a stored frame for this view, and the box to cut out of it first."""
    orientation = Orientation(info.orientation)
    turning = orientation ^ Orientation.FLIP_X if view.flip else orientation
    if not view.crops:
        return turning, None
    box = view.box(info.height, info.width, crop_multiple(info.height, info.width))
    rows, columns = info.pixel_rows, info.pixel_columns
    if (rows, columns) != (info.height, info.width):
        top, height = (number * rows // info.height // 2 * 2 for number in box[::2])
        left, width = (number * columns // info.width // 2 * 2 for number in box[1::2])
        box = Box(top, left, max(1, height), max(1, width))
    return turning, box.as_stored(orientation, rows, columns)


def crop_multiple(height: int, width: int) -> int:
    """Return what the numbers of a crop of such a video are rounded to."""
    # Colour planes have half the size, and a large crop is halved again before it is scaled.
    return 4 if min(height, width) >= _LARGE_SIDE else 2


def all_frames(
    path: Location, info: VideoInfo, size: tuple[int, int]
) -> Iterator[tuple[int, NDArray[np.uint8]] | MediaError]:
    """Yield every frame with its number, as upright RGB of this size.

    At damage this yields the error, and goes on at the next keyframe. It raises only if the file
    can't be read.
    """
    scaler, start = Scaler(), 0
    while start < info.frames:
        try:
            for number, frame in _decode_wanted(path, info, list(range(start, info.frames))):
                pixels = np.empty((*size, 3), np.uint8)
                scaler.scale(frame, Orientation(info.orientation), pixels)
                yield number, pixels
                start = number + 1
            return
        except MediaError as error:
            yield error
        except av.InvalidDataError as error:
            yield MediaError(f"can't be decoded ({error.strerror})")
        except (av.FFmpegError, OSError) as error:
            raise MediaError(f"can't be decoded ({error.strerror})") from None
        start = next((key for key in info.key_numbers if key > start), info.frames)


def frame_times(path: Location, info: VideoInfo) -> NDArray[np.float64]:
    """Return the seconds from the first frame at which each is shown. This reads the whole file."""
    try:
        with open_video(path) as container:
            stream = container.streams[info.stream]
            stamps = [p.pts for p in container.demux(stream) if is_shown(p, info.codec)]
            tick = float(stream.time_base or 0)
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"can't be read ({error.strerror})") from None
    if info.stamps == "none" or None in stamps or len(stamps) < info.frames:
        return np.arange(info.frames) / info.fps
    times = np.sort(np.array(stamps, np.float64))[-info.frames :] * tick
    return times - times[0]  # type: ignore[no-any-return]


def _decode_wanted(
    path: Location, info: VideoInfo, wanted: list[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the `wanted` frames, whose numbers ascend, seeking wherever that saves decoding."""

    def key_before(number: int) -> int:
        return bisect_right(info.key_numbers, number) - 1

    pending = deque(wanted)
    key = key_before(pending[0])
    while pending:
        pending_before = len(pending)
        try:
            with closing(_decode_from(path, info, key, frozenset(pending))) as decoded:
                for number, frame in decoded:
                    if number < pending[0]:
                        continue
                    if number > pending[0] or frame.is_corrupt:
                        break
                    yield pending.popleft(), frame
                    if not pending or key_before(pending[0]) > key_before(number) + 1:
                        break  # seeking is now cheaper than decoding on
        except _BadSeekError:
            info, key = replace(info, key_numbers=info.key_numbers[:1]), 0
            continue
        if not pending:
            return
        if len(pending) < pending_before:
            key = key_before(pending[0])
        elif key > 0 and key == key_before(pending[0]):
            key -= 1  # in an open GOP, the first frames need the GOP before
        else:
            raise MediaError(f"frame {pending[0]} is damaged or missing")


def _decode_from(
    path: Location, info: VideoInfo, key: int, wanted: frozenset[int]
) -> Generator[tuple[int, av.VideoFrame], None, None]:
    """Yield numbered frames from the `key`-th keyframe to the end of the last wanted GOP.

    Frames that are not `wanted` may be left out.
    """
    with open_video(path, header_only=info.stamps == "dts") as container:
        stream = container.streams[info.stream]
        assert isinstance(stream, av.VideoStream)
        if CAN_USE_HEADER and info.reorder_depth:
            stream.codec_context.reorder_depth = info.reorder_depth
        packets = _seek(container, stream, info, key) if key else container.demux(stream)
        first = next(packets, None)
        if first is None:
            return
        timed = info.stamps != "none"
        start = info.key_numbers[key]
        needed: Iterable[av.Packet[Any]] = chain([first], packets)
        if timed:  # without timestamps, a packet may hold a frame of the GOP before it
            needed = _until_keyframe(needed, max(wanted) + 1 - start, info)
        # Only timestamps show which frames were left out. In HEVC, a frame that is marked as no
        # reference may still be one for a higher temporal layer.
        if timed and info.codec == "h264":
            needed = _skipping_unwanted(stream, needed, start, wanted)
        frames = numbered_frames(stream, needed, start, timed)
        if key:
            if timed:  # a frame shown before its keyframe may refer to pictures that we lack
                frames = (pair for pair in frames if (pair[1].pts or 0) >= (first.pts or 0))
            # Some keyframes only begin to refresh the picture, which is whole much later.
            entry = next(frames, None)
            if entry is None or not _is_whole(entry[1]) or (timed and entry[1].pts != first.pts):
                raise _BadSeekError
            yield entry
        yield from frames


def _is_whole(frame: av.VideoFrame) -> bool:
    return frame.key_frame and not frame.is_corrupt and picture_type(frame) in ("I", "NONE")


def seeks_exactly(path: Location, info: VideoInfo) -> bool:
    """Try a seek, and say whether it works. If not, reading decodes the video from its start."""
    if info.from_start:
        return False
    try:
        if len(info.key_numbers) > 1:
            with closing(_decode_from(path, info, 1, frozenset(info.key_numbers[1:2]))) as frames:
                next(frames, None)
    except _BadSeekError:
        return False
    except (MediaError, av.FFmpegError, OSError):
        pass  # damage is another matter
    return True


def _until_keyframe(
    packets: Iterable["av.Packet[Any]"], frames: int, info: VideoInfo
) -> Iterator["av.Packet[Any]"]:
    """Pass packets on, and drain the decoder at the first keyframe after so many frames.

    Left alone, it would decode that keyframe, the costliest frame, before giving up the last ones.
    """
    for packet in packets:
        if frames <= 0 and packet.is_keyframe:
            yield av.Packet()
            return
        frames -= is_shown(packet, info.codec)
        yield packet


def _skipping_unwanted(
    stream: av.VideoStream, packets: Iterable["av.Packet[Any]"], start: int, wanted: frozenset[int]
) -> Iterator["av.Packet[Any]"]:
    """Pass packets on, and have the decoder skip each unwanted frame that no other refers to.

    A packet's frame number is the rank of its timestamp, which takes a look at the next packets.
    """
    decoder, source = stream.codec_context, iter(packets)
    ahead: deque[av.Packet[Any]] = deque()
    stamps: list[int] = []  # sorted
    while True:
        for packet in islice(source, _MOST_REORDERED - len(ahead)):
            ahead.append(packet)
            if packet.pts is not None and is_shown(packet, decoder.name):
                insort(stamps, packet.pts)
        if not ahead:
            return
        packet = ahead.popleft()
        rank = bisect_left(stamps, packet.pts or 0)
        has_twin = bisect_right(stamps, packet.pts or 0) > rank + 1  # so its rank is unsure
        is_wanted = packet.pts is None or has_twin or start + rank in wanted
        decoder.skip_frame = "DEFAULT" if is_wanted else "NONREF"
        yield packet


def _seek(
    container: InputContainer, stream: av.VideoStream, info: VideoInfo, key: int
) -> Iterator["av.Packet[Any]"]:
    """Return the packets from the `key`-th keyframe on.

    Demuxers seek roughly, so this checks where each try lands, and aims earlier if it overshot.
    """
    stamps = info.key_stamps
    kind = "pts" if info.stamps == "pts" else "dts"
    targets = [stamps[key], stamps[key - 1], stamps[0]]
    if info.stamps == "dts":
        # MP4 seeks by presentation time, in which a keyframe comes somewhat after its stamp.
        gop = stamps[min(key + 1, len(stamps) - 1)] - stamps[key] or stamps[key] - stamps[key - 1]
        targets.insert(0, stamps[key] + gop // 2)
    for target in targets:
        container.seek(target, stream=stream)
        packets = container.demux(stream)
        for packet in packets:
            stamp = getattr(packet, kind)
            if packet.is_keyframe and stamp is not None and stamp >= stamps[key]:
                if stamp == stamps[key]:
                    return chain([packet], packets)
                break
    raise _BadSeekError
