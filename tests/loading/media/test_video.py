"""Frame i is the i-th frame that a player shows, however the file stores it."""

import av
import numpy as np
import pytest
from av.video.reformatter import Interpolation

from harness.loading.media.pyav_versions import FULL_CHROMA
from harness.loading.media.source import MediaError
from harness.loading.media.video_decode import _decode_from, read_frames
from harness.loading.media.video_probe import probe_video
from harness.loading.media.video_scale import Scaler
from harness.loading.media.view import Orientation
from tests.support.videos import COLOUR, damage_frames, read_marks, write_video

FRAMES = 64
UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 6, FRAMES)).tolist()
OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0:bframes=3"}
X265 = {"x265-params": "log-level=none:keyint=10:open-gop=1:bframes=3:pools=none"}
LAYOUTS = {
    "b-frames.mp4": {},
    "open gop.mp4": {"options": OPEN_GOP},
    "open gop.mkv": {"options": OPEN_GOP},
    "open gop.ts": {"options": OPEN_GOP},
    "hevc.mp4": {"codec": "libx265", "options": X265},
    "variable rate.mp4": {"times": UNEVEN},
    "variable rate.webm": {"codec": "libvpx-vp9", "times": UNEVEN},
    "late start.mov": {"times": list(range(250, 250 + FRAMES))},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "header counts one fragment.mp4": {"muxer": {"movflags": "frag_keyframe"}},
    "negative offsets.mp4": {"muxer": {"movflags": "negative_cts_offsets"}},
    "b-frames.avi": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "vp8.webm": {"codec": "libvpx"},
    "one gop.mp4": {"gop": 250},
    "a:colon.mp4": {},
}


def numbers_read(path, wanted):
    frames = read_frames(path, probe_video(path), np.array(wanted), Scaler(), (32, 32))
    return [read_marks(frame)[1] for frame in frames]


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_frame_equals_decoding_from_the_start(tmp_path, name):
    path = write_video(tmp_path / name, FRAMES, **LAYOUTS[name])
    info = probe_video(path)
    assert info.frames == FRAMES
    assert info.variable_rate == name.startswith("variable")
    scaler = Scaler()
    everything = read_frames(path, info, np.arange(FRAMES), scaler, (32, 32))
    assert [read_marks(frame)[1] for frame in everything] == list(range(FRAMES))
    for wanted in [[63, 2, 41, 41], *([first] for first in reversed(range(FRAMES)))]:
        assert np.array_equal(
            read_frames(path, info, np.array(wanted), scaler, (32, 32)), everything[wanted]
        )


def test_unwanted_frames_that_nothing_refers_to_are_not_decoded(tmp_path):
    """Of each four frames here, the second and fourth are such B-frames."""
    path = write_video(tmp_path / "a.mp4", 13, gop=250)
    decoded = _decode_from(path, probe_video(path), 0, frozenset({5, 12}))
    assert [number for number, _ in decoded] == [0, 2, 4, 5, 6, 8, 10, 12]


@pytest.mark.parametrize("hidden", [3, 15])
def test_frames_hidden_by_an_edit_list_are_not_counted(tmp_path, hidden):
    path = write_video(tmp_path / "cut.mp4", 40, times=list(range(-hidden, 40 - hidden)))
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 40
    assert probe_video(path).frames == 40 - hidden
    for number in range(40 - hidden):
        assert numbers_read(path, [number]) == [number + hidden]


def test_a_stream_cut_in_mid_gop_starts_at_its_first_whole_frame(tmp_path):
    whole = write_video(tmp_path / "whole.ts", 60, options=OPEN_GOP)
    path = tmp_path / "cut.ts"
    path.write_bytes(whole.read_bytes()[188 * 20 :])
    with av.open(str(path)) as container:
        shown = [read_marks(f.to_ndarray(format="rgb24"))[1] for f in container.decode(video=0)]
    assert 0 < len(shown) == probe_video(path).frames < 60
    assert [numbers_read(path, [number])[0] for number in range(len(shown))] == shown


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, rotation, mirror):
    path = write_video(tmp_path / "a.mov", 6, rotation=rotation, mirror=mirror)
    assert numbers_read(path, [1, 5]) == [1, 5]


@pytest.mark.parametrize("size", [16, 48], ids=["halved first", "direct"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("colorspace", [None, "bt709"])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv422p"])
def test_colour_tags_are_honoured(tmp_path, pixels, colorspace, full_range, size):
    tags = {"colorspace": colorspace, "full_range": full_range, "pixels": pixels}
    path = write_video(tmp_path / "a.mp4", 2, **tags)
    info = probe_video(path)
    frame = read_frames(path, info, np.array(0), Scaler(), (size, size))
    assert np.abs(frame[size * 5 // 8, size // 2].astype(int) - COLOUR).max() <= 3
    assert info.plain_colour == (not full_range)


def test_metadata_that_is_not_utf8_is_tolerated(tmp_path):
    path = write_video(tmp_path / "a.mp4", 6)
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert numbers_read(path, [4]) == [4]


@pytest.mark.parametrize("size", [50, 200])
def test_scaling_is_antialiased(size):
    stripes = np.zeros((360, 644, 3), np.uint8)
    stripes[:, ::2] = 255
    frame = av.VideoFrame.from_ndarray(stripes, "rgb24").reformat(format="yuv420p")
    scaled = np.empty((size, size, 3), np.uint8)
    Scaler().scale(frame, Orientation.UPRIGHT, scaled)
    assert np.abs(scaled[:, 2:-2].astype(int) - 128).max() < 12


@pytest.mark.parametrize("pixels", ["yuv420p", "yuvj420p", "yuv420p10le", "yuv422p"])
@pytest.mark.parametrize("size", [224, 300], ids=["halved first", "direct"])
def test_scaling_is_within_a_level_and_a_half_of_ffmpegs_best(pixels, size):
    noise = np.random.default_rng(0).integers(40, 216, (36, 64, 3), np.uint8)
    frame = av.VideoFrame.from_ndarray(noise, "rgb24").reformat(1280, 720, pixels)
    best = Interpolation.BILINEAR.value | FULL_CHROMA | 0x40000  # and accurate rounding
    expected = frame.reformat(size, size, "rgb24", interpolation=best).to_ndarray()
    scaled = np.empty_like(expected)
    Scaler().scale(frame, Orientation.UPRIGHT, scaled)
    assert np.abs(scaled.astype(int) - expected).mean() < 1.5


@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("a.mov", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
    ],
)
def test_a_truncated_file_is_refused(tmp_path, name, muxer):
    path = write_video(tmp_path / name, 200, muxer=muxer, options={"crf": "1"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(MediaError, match="cut short"):
        probe_video(path)


def test_a_damaged_frame_is_an_error_and_never_another_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", 40)
    damage_frames(path, 21, 3)
    assert numbers_read(path, [5, 35]) == [5, 35]
    with pytest.raises(MediaError):
        numbers_read(path, list(range(20, 30)))
