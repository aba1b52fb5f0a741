"""Probing a video for its true frame count and its keyframes. Headers lie about both."""

import errno
import math
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from harness.loading.media.pyav_versions import (
    CAN_USE_HEADER,
    FULL_RANGE,
    codec_name,
    has_setup_data,
    picture_type,
    reorder_depth,
)
from harness.loading.media.source import MediaError
from harness.loading.media.video_file import (
    VideoInfo,
    is_shown,
    keeps_rate,
    numbered_frames,
    open_video,
)
from harness.loading.media.video_scale import HLG, PQ
from harness.loading.media.view import Orientation, from_display_matrix
from harness.storage.location import Location

_TRUNCATED = "is cut short: part of its data is missing"
_BT601 = (2, 5, 6)  # FFmpeg's unspecified, BT.470BG and SMPTE 170M
BT709 = 1
_DURATION_SLACK_S = 0.25
# The first byte of a NAL unit that holds a sequence parameter set.
_SPS = {"h264": rb"[\x07\x27\x47\x67]", "hevc": rb"\x42"}
# Logarithms of a pixel's aspect ratio. Scaling to an even width leaves one that is nearly 1.
_SQUARE_WITHIN, _MOST_STRETCH = 0.01, math.log(16)


# A row for each packet, in the order stored. `stamp` is _NO_STAMP where a packet has none.
_PACKETS = np.dtype(
    [
        ("stamp", np.int64),
        ("keyframe", bool),
        ("shown", bool),
        ("size", "<i8"),
        ("checksum", "<i8"),  # 0 in an MP4, whose packets need not be read
        ("setup", bool),  # see `VideoInfo.setup_packets`
    ]
)
_NO_STAMP = -(2**63)


def probe_video(path: Location) -> VideoInfo:
    """Return what is needed to read this video by frame number, or raise a MediaError.

    Of a plain MP4 or MOV this reads the header and the first frame; of others, every packet.
    A video whose packets may mislead is decoded whole.
    """
    try:
        if not (size := path.stat().st_size):
            raise MediaError("is empty")
        try:
            with open_video(path, header_only=True) as container:
                # To choose among several streams, FFmpeg needs a closer look.
                if len(container.streams.video) == 1:
                    return _probe(path, size, container)
        except av.FFmpegError as error:
            if error.errno != errno.EINVAL:  # which says that it is no MP4
                raise
        with open_video(path) as container:
            return _probe(path, size, container)
    except av.InvalidDataError:
        raise MediaError("is cut short, damaged or not a video") from None
    except (av.FFmpegError, OSError) as error:
        raise MediaError(f"can't be read ({error.strerror})") from None


def _probe(path: Location, size: int, container: InputContainer) -> VideoInfo:
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise MediaError("has no video stream that FFmpeg can decode")
    decoder = stream.codec_context
    if "mp4" in container.format.name and not _is_fragmented(path, size) and CAN_USE_HEADER:
        packets, stamps = _listed_packets(stream, size), "dts"
    else:
        packets, stamps = _demuxed_packets(path, stream.index)

    # Frames before the first that decodes (a cut in mid-GOP) are never shown.
    times: list[int] = []  # of the first packets
    source = container.demux(stream)
    opening = next(source)
    packets["setup"][:1] |= has_setup_data(opening)
    checksum = zlib.crc32(
        bytes(opening) + packets["size"].tobytes() + packets["checksum"].tobytes()
    )

    def noting_times(demuxed: Iterator["av.Packet[Any]"]) -> Iterator["av.Packet[Any]"]:
        for packet in demuxed:
            times.extend([] if packet.pts is None else [packet.pts])
            yield packet

    source = noting_times(chain([opening], source))
    undecodable, first = next(numbered_frames(stream, source, 0, stamps != "none"), (0, None))
    if first is None:
        raise MediaError("has no frame that can be decoded")
    frames, from_start = int(packets["shown"].sum()) - undecodable, False
    if not packets["keyframe"].all() and _may_mislead(decoder, stamps, times, source):
        decoded = _decode_all(path, stream.index)
        if stamps == "none" or not decoded.is_in_order:
            from_start = decoded.has_b_frames or stamps != "none"
            if decoded.frames is not None:
                from_start |= decoded.frames != frames
                frames, undecodable = decoded.frames, 0
            stamps = "none"

    shown = packets["shown"]
    stamped = packets["stamp"] != _NO_STAMP
    numbers = np.cumsum(shown) - shown - undecodable  # the frames stored before each packet
    # Without timestamps to sort B-frames by, only counting from the start is exact.
    from_start |= stamps == "none" and bool(decoder.has_b_frames)
    from_start |= not stamped.any()
    keys = packets["keyframe"] & stamped & (numbers > 0) & (not from_start)
    keys[0] = True
    gaps = np.diff(np.sort(packets["stamp"][stamped & (shown | (stamps == "dts"))]))
    matrix = first.side_data.get("DISPLAYMATRIX")
    orientation = from_display_matrix(bytes(matrix)) if matrix else Orientation.UPRIGHT
    step = -1 if Orientation.TRANSPOSE in orientation else 1
    aspect = float(stream.sample_aspect_ratio or decoder.sample_aspect_ratio or 1)
    aspect = aspect if _SQUARE_WITHIN < abs(math.log(aspect)) < _MOST_STRETCH else 1
    shown_size = [first.height, max(1, int(first.width * aspect))][::step]
    stored_size = [first.height, first.width][::step]
    frame_s = float(stream.time_base or 0) * gaps.mean() if len(gaps) else 0
    fps = float(stream.average_rate or (1 / frame_s if frame_s else 25))
    setup_packets = np.flatnonzero(packets["setup"]).tolist()
    return VideoInfo(
        frames=frames,
        height=shown_size[0],
        width=shown_size[1],
        pixel_rows=stored_size[0],
        pixel_columns=stored_size[1],
        fps=fps,
        stream=stream.index,
        codec=codec_name(decoder),
        orientation=int(orientation),
        reorder_depth=reorder_depth(decoder),
        key_numbers=numbers[keys].tolist(),
        key_stamps=(packets["stamp"] * stamped)[keys].tolist(),
        stamps=stamps,
        from_start=from_start and int(packets["keyframe"].sum()) > 1,
        setup_packets=setup_packets,
        variable_rate=bool(len(gaps) and np.ptp(gaps) > max(1, 0.1 * np.median(gaps))),
        steady=stamps == "dts" and _is_steady(stream, packets["stamp"], frames, fps),
        plain_colour=_has_plain_colour(first, decoder),
        colorspace=int(first.colorspace),
        transfer=int(decoder.color_trc),
        checksum=checksum,
        header_frames=stream.frames,
        plain_layout=len(container.streams.video) == 1
        and bool(shown.all())
        and not undecodable
        and not from_start
        and not setup_packets,
    )


def _is_steady(stream: av.VideoStream, stamps: NDArray[np.int64], frames: int, fps: float) -> bool:
    """Say whether an MP4's decoding times keep to this rate, and its length agrees with them."""
    tick = float(stream.time_base or 0)
    stated_frames = (stream.duration or 0) * tick * fps
    return keeps_rate(stamps * tick, fps, tick) and abs(stated_frames - frames) < 0.5


def _may_mislead(
    decoder: av.VideoCodecContext, stamps: str, times: list[int], rest: Iterator["av.Packet[Any]"]
) -> bool:
    """Say whether the packets may misstate the order or the number of the frames.

    Taking the `rest` of the packets adds to `times`. MPEG-4 may pack two frames into one packet.
    """
    if stamps == "none" or decoder.name == "mpeg4":
        return True
    if not decoder.has_b_frames:
        return False
    # The decoder reorders frames, so true presentation times soon step back.
    checked = 0
    for _ in chain([None], rest):
        if any(later < earlier for earlier, later in pairwise(times[checked:])):
            return False
        checked = max(0, len(times) - 1)
    return True


class _Decoded(NamedTuple):
    frames: int | None  # None if the video is damaged
    is_in_order: bool  # of their timestamps
    has_b_frames: bool


def _decode_all(path: Location, index: int) -> _Decoded:
    times, has_b_frames, is_whole = [], False, True
    with open_video(path) as container:
        try:
            for frame in container.decode(container.streams[index]):
                assert isinstance(frame, av.VideoFrame)
                times.append(frame.pts or 0)
                has_b_frames |= picture_type(frame) == "B"
        except av.InvalidDataError:
            is_whole = False  # reading will name the damage
    return _Decoded(len(times) if is_whole else None, times == sorted(times), has_b_frames)


def _has_plain_colour(frame: av.VideoFrame, decoder: av.VideoCodecContext) -> bool:
    """Return `VideoInfo.plain_colour`. The usual range is full for MJPEG, and otherwise limited."""
    is_jpeg = decoder.name == "mjpeg"
    return (
        (frame.colorspace in _BT601 or (frame.colorspace == BT709 and not is_jpeg))
        and (frame.color_range == FULL_RANGE) == is_jpeg
        and frame.format.components[0].bits == 8
        and decoder.color_trc not in (PQ, HLG)
    )


def _is_fragmented(path: Location, file_size: int) -> bool:
    """Return whether an MP4 keeps samples in fragments, which its header doesn't list."""
    fragmented = False
    position = 0
    with path.open("rb") as file:
        while position < file_size:
            file.seek(position)
            size, kind, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16))
            size = long_size if size == 1 else size
            fragmented |= kind == b"moof"
            if size < 8:  # 0 stands for the rest of the file
                break
            position += size
    if fragmented and position > file_size:
        raise MediaError(_TRUNCATED)
    return fragmented


def _listed_packets(stream: av.VideoStream, file_size: int) -> NDArray[np.void]:
    """Return the packets that an MP4's header lists, stamped with their decoding times."""
    entries = list(stream.index_entries)
    if any(entry.pos + entry.size > file_size for entry in entries):
        raise MediaError(_TRUNCATED)
    rows = [(e.timestamp, e.is_keyframe, not e.is_discard, e.size, 0, False) for e in entries]
    return np.array(rows, _PACKETS)


def _demuxed_packets(path: Location, index: int) -> tuple[NDArray[np.void], str]:
    """Read the whole file. Return one stream's packets, and their kind of `VideoInfo.stamps`."""
    demuxed: list[tuple[int | None, int | None, bool, tuple[bool, int, int, bool]]] = []
    with_parameters = []  # the keyframes that hold the codec's parameters
    end_s = 0.0
    is_cut = False
    with open_video(path) as container:
        codec = container.streams[index].codec_context.name
        is_mp4 = "mp4" in container.format.name
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end_s = max(end_s, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.size and packet.stream.index == index:
                if packet.is_keyframe and _holds_parameters(packet, codec):
                    with_parameters.append(len(demuxed))
                checksum = 0 if is_mp4 else zlib.crc32(memoryview(packet))
                rest = is_shown(packet, codec), packet.size, checksum, has_setup_data(packet)
                demuxed.append((packet.pts, packet.dts, packet.is_keyframe, rest))
                is_cut = packet.is_corrupt
        # Matroska ends at a cut without complaint, but its header still has the whole duration.
        if "matroska" in container.format.name and container.duration:
            is_cut = end_s < container.duration / av.time_base - _DURATION_SLACK_S
        # AVI stores no presentation times: FFmpeg's are guesses.
        timed = container.format.name != "avi" and all(pts is not None for pts, *_ in demuxed)
    # Streams that were joined start their clock again, so a time no longer names one keyframe.
    key_times = [pts for pts, _, is_keyframe, _ in demuxed if is_keyframe and pts is not None]
    restarts = any(later <= earlier for earlier, later in pairwise(key_times))
    timed &= not restarts
    if is_cut:
        raise MediaError(_TRUNCATED)
    rows = []
    for pts, dts, is_keyframe, rest in demuxed:
        stamp = pts if timed else None if restarts else dts
        rows.append((_NO_STAMP if stamp is None else stamp, is_keyframe, *rest))
    packets = np.array(rows, _PACKETS)
    # Parameters that only the first keyframe holds are in the stream's extradata too.
    if any(with_parameters) and len(with_parameters) < packets["keyframe"].sum():
        packets["setup"][with_parameters] = True
    return packets, "pts" if timed else "none"


def _holds_parameters(packet: "av.Packet[Any]", codec: str) -> bool:
    """Say whether an H.264 or HEVC packet has a sequence parameter set near its start."""
    # A NAL unit follows a start code, or a length of four bytes.
    before = rb"(?s)(\x00\x00\x01|\x00\x00\x00.)"
    return codec in _SPS and bool(re.search(before + _SPS[codec], memoryview(packet)[:256]))
