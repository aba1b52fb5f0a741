"""Everything that differs between the versions of PyAV that the harness supports."""

from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.reformatter import Interpolation, VideoReformatter

_MAJOR = int(av.__version__.partition(".")[0])

# From version 17, PyAV shows an MP4's list of packets and lets us set a decoder's reorder depth.
# Both are needed to index and open an MP4 from its header alone.
CAN_USE_HEADER = _MAJOR >= 17

LIMITED_RANGE, FULL_RANGE = 1, 2  # FFmpeg's colour ranges
FULL_CHROMA = 0x2000  # SWS_FULL_CHR_H_INT, which has a name only from PyAV 18


def open_container(source: str | BinaryIO, options: dict[str, str]) -> InputContainer:
    """Open a media file for reading, whatever the encoding of its metadata."""
    # Version 19 always tolerates metadata that is not UTF-8, and has dropped the argument.
    tolerant: dict[str, Any] = {"metadata_errors": "ignore"} if _MAJOR < 19 else {}
    # Given `options`, older versions crash on a file whose streams appear only as it is read, such
    # as an MPG. So those hold nothing but what is meant for the decoders.
    decoding = {key: value for key, value in options.items() if key == "skip_frame"}
    container: InputContainer = av.open(
        source, "r", options=decoding, container_options=options, **tolerant
    )
    return container


def codec_name(decoder: av.CodecContext) -> str:
    """Return the format's name, such as "av1". Before 14.2, only the decoder's name is known."""
    return str(getattr(decoder.codec, "canonical_name", decoder.name))


def reorder_depth(decoder: av.VideoCodecContext) -> int:
    """Return how many frames the decoder holds back to sort them, or 0 if PyAV doesn't say."""
    return decoder.reorder_depth if CAN_USE_HEADER else 0


def has_setup_data(packet: Any) -> bool:
    """Say whether a packet's side data changes the decoder's state, as a palette does."""
    if hasattr(packet, "has_sidedata"):
        return any(map(packet.has_sidedata, ("palette", "new_extradata", "param_change")))
    # Older versions hide side data, so this names every packet that is likely to have some.
    is_flv_keyframe = packet.is_keyframe and packet.stream.container.format.name == "flv"
    return bool(is_flv_keyframe or packet.stream.codec_context.pix_fmt == "pal8")


def picture_type(frame: av.VideoFrame) -> str:
    """Return "I", "P", "B" and so on. Some versions give a number, and some an enum."""
    return PictureType(frame.pict_type).name


def is_full_range(frame: av.VideoFrame) -> bool:
    return frame.color_range == FULL_RANGE or frame.format.name.startswith("yuvj")


def resize_frame(
    reformatter: VideoReformatter, frame: av.VideoFrame, size: tuple[int, int], rgb: str | None
) -> av.VideoFrame:
    """Scale a frame on one thread, to this RGB format or else to 4:4:4 in its own colour range."""
    # swscale widens its bilinear filter as it shrinks, so this is antialiased. Without full
    # chroma, its RGB would lose colour detail and come out 1.5 levels too dark.
    options: dict[str, Any] = {"interpolation": Interpolation.BILINEAR.value | FULL_CHROMA}
    if _MAJOR >= 17:
        options["threads"] = 1
        keeps_full_range = is_full_range(frame)
    else:
        # These versions see the range in the format's name, and not in the frame's tag.
        keeps_full_range = frame.format.name.startswith("yuvj")
        if rgb:
            # They apply the colour tags only if source and destination differ. RGB has no range,
            # so naming the other one for it changes nothing else.
            full = is_full_range(frame)
            options["src_color_range"] = FULL_RANGE if full else LIMITED_RANGE
            options["dst_color_range"] = LIMITED_RANGE if full else FULL_RANGE
    planar = "yuvj444p" if keeps_full_range else "yuv444p"
    return reformatter.reformat(frame, *size, rgb or planar, **options)
