"""Any frame read after a seek equals that frame read from the start, in odd videos too."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.loading.media.orientation import Orientation
from harness.loading.media.video_decode import read_frames
from harness.loading.media.video_probe import probe_video
from harness.loading.media.video_scale import Scaler
from harness.loading.media.video_seek import seeks_exactly
from harness.loading.media.view import View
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
