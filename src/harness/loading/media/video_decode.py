"""Reading a video's frames by number, as upright RGB. `read_frames` is the entry point.

Only the wanted frames are decoded, by seeking to keyframes and skipping what no frame depends on.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain, islice, product
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from harness.loading.media.pyav_versions import CAN_USE_HEADER, picture_type
from harness.loading.media.source import MediaError
from harness.loading.media.video_file import VideoInfo, is_shown, numbered_frames, open_video
from harness.loading.media.video_scale import Scaler
from harness.loading.media.view import Box, Orientation, View
from harness.storage.location import Location

_LARGE_SIDE = 480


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
    slots = slots_by_frame(numbers)
    scalings = [stored_view(info, view) for view in views or [View()]]
    try:
        for number, frame in decode_wanted(path, info, sorted(slots)):
            if (
                scalings[0][1]
                and frame.height * frame.width != info.pixel_rows * info.pixel_columns
            ):
                raise MediaError(f"its frames change their size at frame {number}")
            scaled: dict[object, tuple[int, ...]] = {}
            for slot in slots[number]:
                orientation, box = scaling = scalings[slot[0] if views else 0]
                if scaled.setdefault(scaling, slot) == slot:
                    scaler.scale(frame, orientation, pixels[slot], box, info.transfer)
                else:
                    pixels[slot] = pixels[scaled[scaling]]
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"can't be decoded ({error.strerror})") from None
    return pixels


def slots_by_frame(numbers: NDArray[np.int64]) -> dict[int, list[tuple[int, ...]]]:
    """Return, for each frame number, the indices at which it stands in `numbers`."""
    slots: dict[int, list[tuple[int, ...]]] = {}
    places = product(*map(range, numbers.shape))
    for slot, number in zip(places, numbers.ravel().tolist(), strict=True):
        slots.setdefault(number, []).append(slot)
    return slots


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
            for number, frame in decode_wanted(path, info, list(range(start, info.frames))):
                pixels = np.empty((*size, 3), np.uint8)
                scaler.scale(frame, Orientation(info.orientation), pixels, None, info.transfer)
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


_MOST_REORDERED = 17  # packets: H.264's decoder holds at most 16 frames


class _BadSeekError(Exception):
    """Decoding can't start at a keyframe, so the video must be decoded from its start."""


def decode_wanted(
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
        packets = _packets_from(container, stream, info, key)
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


def _packets_from(
    container: InputContainer, stream: av.VideoStream, info: VideoInfo, key: int
) -> Iterator["av.Packet[Any]"]:
    """Return the packets from the `key`-th keyframe on, and prepare the decoder for them.

    A seek would pass over the setup packets before that keyframe, so they are decoded first.
    """
    if not key:
        return container.demux(stream)
    if info.setup_packets:
        setup, last = set(info.setup_packets), info.setup_packets[-1]
        packets = container.demux(stream)
        for number, packet in enumerate(packet for packet in packets if packet.size):
            if packet.is_keyframe and _stamp(packet, info) == info.key_stamps[key]:
                stream.codec_context.flush_buffers()
                return chain([packet], packets)
            if number in setup:
                with suppress(av.InvalidDataError):  # it may refer to frames that were left out
                    stream.decode(packet)
            if number == last:
                break
        stream.codec_context.flush_buffers()
    return _seek(container, stream, info, key)


def _stamp(packet: "av.Packet[Any]", info: VideoInfo) -> int | None:
    return packet.pts if info.stamps == "pts" else packet.dts


def _seek(
    container: InputContainer, stream: av.VideoStream, info: VideoInfo, key: int
) -> Iterator["av.Packet[Any]"]:
    """Return the packets from the `key`-th keyframe on.

    Demuxers seek roughly, so this checks where each try lands, and aims earlier if it overshot.
    """
    stamps = info.key_stamps
    targets = [stamps[key], stamps[key - 1], stamps[0]]
    if info.stamps == "dts":
        # MP4 seeks by presentation time, in which a keyframe comes somewhat after its stamp.
        gop = stamps[min(key + 1, len(stamps) - 1)] - stamps[key] or stamps[key] - stamps[key - 1]
        targets.insert(0, stamps[key] + gop // 2)
    for target in targets:
        try:
            container.seek(target, stream=stream)
        except av.PermissionError:  # FFmpeg's answer for a format that can't seek
            break
        packets = container.demux(stream)
        for packet in packets:
            stamp = _stamp(packet, info)
            if packet.is_keyframe and stamp is not None and stamp >= stamps[key]:
                if stamp == stamps[key]:
                    return chain([packet], packets)
                break
    raise _BadSeekError
