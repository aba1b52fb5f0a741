"""Videos whose every frame says which it is and which way is up."""

from fractions import Fraction

import av
import numpy as np

from harness.loading.media.view import write_display_matrix

COLOUR = (200, 40, 60)
_BITS = 8


def picture(number, tag, width, height):
    """Draw four bands: the frame's number in bits, the file's tag in bits, COLOUR, and black."""
    cells = np.zeros((4, _BITS, 3), np.uint8)
    for band, value in enumerate((number, tag)):
        cells[band] = 255 * (value >> np.arange(_BITS) & 1)[:, None]
    cells[2] = COLOUR
    return cells.repeat(height // 4, axis=0).repeat(width // _BITS, axis=1)


def read_marks(frame):
    """Return the (tag, number) in an upright frame of any size."""
    frame = np.asarray(frame).astype(float)
    rows = ((np.arange(4) + 0.5) * frame.shape[0] / 4).astype(int)
    columns = ((np.arange(_BITS) + 0.5) * frame.shape[1] / _BITS).astype(int)
    cells = frame[rows][:, columns]
    assert np.abs(cells[2] - COLOUR).max() < 40, "the frame is not upright"
    number, tag = (cells[:2].mean(axis=2) > 128) @ (1 << np.arange(_BITS))
    return int(tag), int(number)


def write_video(
    path,
    frames,
    *,
    tag=0,
    codec="libx264",
    gop=10,
    rotation=0,
    mirror=False,
    times=None,
    size=(128, 64),
    colorspace=None,
    full_range=False,
    options=None,
    muxer=None,
    pixels="yuv420p",
):
    """Write a video of marked frames, and return its path.

    `times` are the frames' timestamps in 1/30 s. In an MP4, negative ones are hidden.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    defaults = {
        "libx264": {"x264-params": "scenecut=0:b-adapt=0:bframes=3"},
        "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime", "crf": "15", "b": "0"},
    }
    settings = {"g": str(gop)} | defaults.get(codec, {}) | (options or {})
    pixels = "yuvj420p" if codec == "mjpeg" else pixels
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        stream = container.add_stream(codec, 30, options=settings)
        stream.width, stream.height = size[::-1] if rotation % 180 else size
        stream.pix_fmt = pixels
        stream.codec_context.thread_count = 1
        conversion = {"dst_color_range": "JPEG"} if full_range or codec == "mjpeg" else {}
        if full_range:
            stream.codec_context.color_range = 2
        if colorspace == "bt709":
            stream.codec_context.colorspace = 1
            conversion["dst_colorspace"] = "ITU709"
        for number in range(frames):
            image = picture(number, tag, *size)
            stored = np.rot90(image[:, ::-1] if mirror else image, -rotation // 90)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(stored), "rgb24")
            frame = frame.reformat(format=pixels, **{"dst_color_range": "MPEG"} | conversion)
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if rotation or mirror:
        write_display_matrix(path, rotation, mirror)
    return path


def write_long_video(path, seconds, frame_bytes):
    """Write a VP9 video that is large on disk, but quick to make and to decode.

    One second of small frames is stored again and again, with zeros after each frame's data.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    size, options = (64, 64), {"g": "30", "cpu-used": "8", "deadline": "realtime"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libvpx-vp9", 30, options=options)
        stream.width, stream.height = size
        packets = []
        for number in range(30):
            packets += stream.encode(av.VideoFrame.from_ndarray(picture(number, 0, *size), "rgb24"))
        packets += stream.encode()
        for second in range(seconds):
            for packet in packets:
                copy = av.Packet(bytes(packet).ljust(frame_bytes, b"\0"))
                copy.stream, copy.time_base = stream, packet.time_base
                copy.pts = copy.dts = packet.pts + 30 * second
                copy.duration, copy.is_keyframe = 1, packet.is_keyframe
                container.mux(copy)
    return path


def damage_frames(path, first, count):
    """Overwrite some frames' data and leave the header whole, so that only decoding notices."""
    with av.open(str(path)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux(video=0)]
    data = bytearray(path.read_bytes())
    for position, size in spans[first : first + count]:
        data[position : position + size] = b"\xff" * size
    path.write_bytes(data)
