"""Any frame read after a seek equals that frame read from the start, in odd videos too."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.loading.media.video_decode import read_frames, seeks_exactly
from harness.loading.media.video_probe import probe_video
from harness.loading.media.video_scale import Scaler
from harness.loading.media.view import Orientation, View
from tests.support.videos import read_marks, write_video

FRAMES, SIZE = 40, (32, 32)
CONTAINERS = {
    "libx264": ["mp4", "mkv", "ts", "avi"],
    "libx265": ["mp4", "mkv", "ts"],
    "mpeg4": ["avi", "mp4", "mkv"],
    "mpeg2video": ["ts", "mkv", "avi"],
    "libvpx-vp9": ["webm", "mp4"],
    "libvpx": ["webm", "avi"],
}


def played(path):
    """Decode with nothing but FFmpeg's own loop."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    pixels = np.empty((len(frames), *SIZE, 3), np.uint8)
    for frame, out in zip(frames, pixels, strict=True):
        Scaler().scale(frame, Orientation.UPRIGHT, out)
    return pixels


def assert_exact(path, choices):
    expected, info, scaler = played(path), probe_video(path), Scaler()
    assert info.frames == len(expected)
    for wanted in choices:
        wanted = np.array(wanted) % info.frames
        assert np.array_equal(read_frames(path, info, wanted, scaler, SIZE), expected[wanted])
    return info


def copied(source, path):
    """Copy a video's packets into another file, as `ffmpeg -c copy` does, with new times."""
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(p for p in old.demux(video=0) if p.size):
            packet.time_base, packet.duration = Fraction(1, 30), 1
            packet.pts = packet.dts = number
            packet.stream = stream
            new.mux(packet)
    return path


@st.composite
def encodings(draw):
    codec = draw(st.sampled_from(list(CONTAINERS)))
    gop, b_frames = draw(st.sampled_from([1, 5, 12, 250])), draw(st.sampled_from([0, 1, 3]))
    flags = f"bframes={b_frames}:keyint={gop}:scenecut=0:open-gop={draw(st.integers(0, 1))}"
    options = {"bf": str(b_frames)} if codec.startswith("mpeg") else {}
    if codec == "libx264":
        extra = draw(st.sampled_from(["b-pyramid=none", "b-pyramid=normal", "intra-refresh=1"]))
        options = {"x264-params": f"{flags}:b-adapt=0:{extra}"}
    elif codec == "libx265":
        options = {"x265-params": f"{flags}:log-level=none:pools=none", "preset": "ultrafast"}
    return draw(st.sampled_from(CONTAINERS[codec])), {
        "codec": codec,
        "gop": gop,
        "options": options,
    }


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(encodings(), st.booleans(), st.lists(st.integers(0, FRAMES - 1), min_size=6, max_size=6))
def test_over_codecs_containers_and_gops(tmp_path_factory, encoding, restamps, numbers):
    (container, options), folder = encoding, tmp_path_factory.mktemp("video")
    path = write_video(folder / f"a.{container}", FRAMES, **options)
    if restamps and container in ("mp4", "mkv"):  # in the order of decoding, as out of an AVI
        path = copied(path, folder / f"b.{container}")
    assert_exact(path, [numbers, *([number] for number in numbers), [-1]])


def test_slow_videos_are_known_as_such(tmp_path):
    plain = write_video(tmp_path / "plain.mp4", FRAMES)
    part = write_video(tmp_path / "part.ts", FRAMES)
    (joined := tmp_path / "joined.ts").write_bytes(2 * part.read_bytes())
    refresh = {"x264-params": "intra-refresh=1:keyint=12:scenecut=0"}
    slow = [
        joined,
        copied(plain, tmp_path / "decoding order.mp4"),
        write_video(tmp_path / "refresh.mp4", FRAMES, options=refresh),
        write_video(tmp_path / "b.avi", FRAMES, codec="mpeg4", options={"bf": "2"}),
    ]
    for path in [plain, *slow]:
        info = assert_exact(path, [[number] for number in range(-1, 2 * FRAMES, 3)])
        assert seeks_exactly(path, info) == (path == plain), path


@pytest.mark.parametrize("rotation", [0, 90])
def test_pixels_that_are_not_square(tmp_path, rotation):
    options = {"x264-params": "sar=2/1" if not rotation else "sar=1/2"}
    path = write_video(tmp_path / "a.mp4", 3, size=(64, 64), rotation=rotation, options=options)
    info = probe_video(path)
    assert info.width == 2 * info.height
    (crop,) = read_frames(path, info, np.array([[1]]), Scaler(), SIZE, [View(side=1, across=0)])[0]
    assert read_marks(np.hstack([crop, crop * (np.arange(32) >= 16)[:, None, None]]))[1] == 1


@pytest.mark.parametrize("colorspace", [3, 8, 14])  # reserved, YCgCo and ICtCp
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p"])
def test_odd_colour_tags_cost_no_video(tmp_path, colorspace, pixels):
    with av.open(str(write_video(tmp_path / "a.mp4", 2, pixels=pixels))) as container:
        frame = next(container.decode(video=0))
    frame.colorspace = colorspace
    Scaler().scale(frame, Orientation.UPRIGHT, out := np.empty((*SIZE, 3), np.uint8))
    assert out[4, 2].max() < 128 < out[20, 16].max()


@pytest.mark.parametrize("changes_at", [[], [7, 20]], ids=["one palette", "three palettes"])
@pytest.mark.parametrize(("name", "codec"), [("a.avi", "rawvideo"), ("a.gif", "gif")])
def test_a_palette_outlives_a_seek(tmp_path, name, codec, changes_at):
    random = np.random.default_rng(0)
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 25)
        stream.width, stream.height, stream.pix_fmt = *SIZE, "pal8"
        for number in range(FRAMES):
            if number in (0, *changes_at):
                palette = random.integers(0, 256, (256, 4), np.uint8)
                palette[:, 0] = 255  # opaque
            indices = random.integers(0, 256, SIZE, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray((indices, palette), "pal8")))
        container.mux(stream.encode())
    assert_exact(tmp_path / name, [[number] for number in range(FRAMES)])


@pytest.mark.parametrize("container", ["mkv", "flv", "mp4"])
def test_new_codec_parameters_outlive_a_seek(tmp_path, container):
    parts = [
        write_video(tmp_path / f"{cabac}.mp4", 30, options={"x264-params": f"bframes=0:{cabac=}"})
        for cabac in (0, 1)
    ]
    path, number = tmp_path / f"joined.{container}", 0
    with av.open(str(parts[0])) as a, av.open(str(parts[1])) as b, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(a.streams.video[0])
        extradata = b.streams.video[0].codec_context.extradata
        for packet in (packet for old in (a, b) for packet in old.demux(video=0) if packet.size):
            if number == 30:
                packet = with_parameters(packet, extradata, in_band=container == "mkv")
            packet.time_base, packet.duration, packet.stream = Fraction(1, 30), 1, stream
            packet.pts = packet.dts = number
            new.mux(packet)
            number += 1
    assert assert_exact(path, [[number] for number in range(0, 60, 7)]).frames == 60


def with_parameters(keyframe, extradata, in_band):
    """Give a keyframe the SPS and PPS in an MP4's extradata, in its own data or as side data."""
    if in_band:
        end = 8 + int.from_bytes(extradata[6:8], "big")
        pps_size = int.from_bytes(extradata[end + 1 : end + 3], "big")
        sps, pps = extradata[6:end], extradata[end + 1 : end + 3 + pps_size]
        data = bytes(2) + sps + bytes(2) + pps + bytes(keyframe)
        (keyframe := av.Packet(len(data))).update(data)
        keyframe.is_keyframe = True
        return keyframe
    if not hasattr(keyframe, "set_sidedata"):
        pytest.skip("this PyAV can't write side data")
    kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
    (side_data := av.packet.PacketSideData(kind, len(extradata))).update(extradata)
    keyframe.set_sidedata(side_data)
    return keyframe


@pytest.mark.parametrize("view", [View(), View(side=0.5)], ids=["whole", "cropped"])
@pytest.mark.parametrize(
    ("transfer", "code", "level"),
    # BT.2408's grey card and reference white, and the brightest code
    [(16, 0.38, 108), (16, 0.58, 226), (16, 1, 255), (18, 0.38, 108), (18, 0.75, 226)],
)
def test_hdr_is_tone_mapped(tmp_path, transfer, code, level, view):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30)
        stream.width, stream.height, stream.pix_fmt = 64, 64, "yuv420p10le"
        encoder = stream.codec_context
        encoder.color_trc, encoder.colorspace, encoder.color_primaries = transfer, 9, 9
        frame = av.VideoFrame(64, 64, "yuv420p10le")
        for plane, value in zip(frame.planes, (64 + 876 * code, 512, 512), strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    info = probe_video(tmp_path / "a.mp4")
    pixels = read_frames(tmp_path / "a.mp4", info, np.array([[0]]), Scaler(), SIZE, [view])
    assert np.abs(pixels.astype(int) - level).max() <= 3
    assert not info.plain_colour
