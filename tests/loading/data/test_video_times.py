"""`data.fps` takes the frames that FFmpeg's `fps` filter takes, and a state knows its clips."""

from contextlib import suppress

import av
import numpy as np
import pytest

from harness import HarnessError
from harness.config.compose import compose
from harness.loading.media.video_file import read_timeline
from harness.loading.media.video_probe import probe_video
from harness.system.progress import Progress
from tests.support.loading import CPU_BACKENDS, small_loader
from tests.support.videos import read_marks, write_video

ENCODINGS = {
    "b-frames.mp4": {},
    "b-frames.mkv": {},
    "b-frames.ts": {},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "mjpeg.avi": {"codec": "mjpeg"},
    "mpeg4.avi": {"codec": "mpeg4"},
    "b-frames.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
}
PAUSE = [*range(14), *range(60, 86)]
TIMES = {  # in 1/30 s
    "even": list(range(40)),
    "pause": PAUSE,
    "pause before the last frame": [*range(39), 70],
    "slowing": [n * n // 16 + n for n in range(40)],
    "half the stated rate": list(range(0, 80, 2)),
    "late start": [100 + time for time in PAUSE],
}
EVERY_FRAME = "data.sequence_length=1", "sampler=sequential"


def filtered(path, fps):
    """Return the numbers of the frames that FFmpeg's filter gives."""
    with av.open(str(path)) as container:
        stream, graph = container.streams.video[0], av.filter.Graph()
        frames = list(container.decode(stream))
        source = graph.add_buffer(template=stream)
        graph.link_nodes(source, graph.add("fps", f"{fps}:round=up"), graph.add("buffersink"))
        graph.configure()
        start, numbers = frames[0].pts, []
        for frame in frames:
            frame.pts -= start
            graph.push(frame)
        frames[-1].pts += 1000 * round(1 / stream.time_base)  # keeps the last frame on screen
        graph.push(frames[-1])
        graph.push(None)
        with suppress(av.EOFError):
            while len(numbers) < 5 * fps:
                numbers.append(read_marks(graph.pull().to_ndarray(format="rgb24"))[1])
    return numbers


def delivered(loader):
    clips = (clip for batch in loader for clip in batch["video"][batch["sample_id"] >= 0])
    return [read_marks(clip[0])[1] for clip in clips]


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("name", ENCODINGS)
def test_frames_are_those_of_ffmpegs_filter(tmp_path, name, times):
    stamps = TIMES[times]
    if name.endswith(".avi"):  # it has no start time
        stamps = [stamp - stamps[0] for stamp in stamps]
    path = write_video(tmp_path / name, 40, times=stamps, **ENCODINGS[name])
    workload = compose([f"data.path={path}", "data.fps=10", *EVERY_FRAME]).open_workload(
        Progress(), refresh=True
    )
    frames = [workload.describe(id_)["frames"][0] for id_ in range(workload.catalog.size)]
    assert frames == filtered(path, 10)[: len(frames)]
    end = stamps[-3 if name == "b-frames.avi" else -1]  # such a file lacks its last frames' times
    assert (end - stamps[0]) // 3 < len(frames) <= (stamps[-1] - stamps[0]) // 3 + 1


@pytest.mark.parametrize("layout", ["source", "raw"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_pause_on_every_path(tmp_path, backend, layout):
    path = write_video(tmp_path / "a.webm", 40, times=PAUSE, codec="libvpx-vp9")
    with small_loader(path, "backend.workers=0"):
        pass  # leaves an index without the times
    options = f"backend={backend}", f"data.layout={layout}", "backend.workers=1"
    with small_loader(path, "data.fps=5", *EVERY_FRAME, *options) as loader:
        assert delivered(loader) == [0, 6, 12, *[13] * 7, 14, 20, 26, 32, 38]


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_constant_rate_needs_no_timeline(tmp_path, name):
    path = write_video(tmp_path / name, 40, **ENCODINGS[name])
    assert read_timeline(path, probe_video(path)) is None


def test_joined_streams_play_one_after_the_other(tmp_path):
    part = write_video(tmp_path / "part.ts", 40, times=PAUSE)
    (joined := tmp_path / "joined.ts").write_bytes(2 * part.read_bytes())
    assert read_timeline(joined, probe_video(joined)).seconds == pytest.approx(172 / 30, abs=0.1)


@pytest.mark.parametrize(
    ("name", "times", "is_same"),
    [("b-frames.mkv", "even", True), ("vp9.webm", "pause", False), ("mjpeg.avi", "pause", False)],
)
def test_a_state_of_version_1_resumes_only_the_same_clips(tmp_path, name, times, is_same):
    path = write_video(tmp_path / name, 40, times=TIMES[times], **ENCODINGS[name])
    options = f"data.path={path}", "data.fps=10", "data.clips_per_video=3"
    workload = compose(list(options)).open_workload(Progress(), refresh=True)
    assert bool(workload.v1_fingerprints()) == is_same


def test_a_state_is_refused_after_two_videos_of_one_size_swap_names(tmp_path):
    a, b = (write_video(tmp_path / f"{n}.avi", 8, tag=n, codec="rawvideo") for n in (1, 2))
    assert a.stat().st_size == b.stat().st_size
    with small_loader(tmp_path, "backend.workers=0") as loader:
        state = loader.state_dict()
    first, second = a.read_bytes(), b.read_bytes()
    a.write_bytes(second)
    b.write_bytes(first)
    with small_loader(tmp_path, "backend.workers=0") as loader:
        with pytest.raises(HarnessError, match="another data"):
            loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.MPG", "mpeg2video"),
        ("a.m2ts", "libx264"),
        ("a.vob", "mpeg2video"),
        ("a.m2v", "mpeg2video"),
        ("a.flv", "libx264"),
        ("a.flv", "flv"),
        ("a.wmv", "wmv2"),
        ("a.3gp", "libx264"),
        ("a.ogv", "libvpx"),
        ("a.ivf", "libvpx-vp9"),
        ("a.nut", "libx264"),
        ("a.y4m", "rawvideo"),
        ("a.h264", "libx264"),
        ("a.mjpeg", "mjpeg"),
    ],
)
def test_other_formats_are_read(tmp_path, name, codec):
    write_video(tmp_path / name, 70, codec=codec)
    options = "data.sequence_length=1", "sampler=distributed", "backend.workers=0"
    with small_loader(tmp_path, *options) as loader:
        assert sorted(delivered(loader)) == list(range(70))
    if name != "a.mjpeg":  # it states no rate
        with small_loader(tmp_path, "data.fps=10", *EVERY_FRAME, "backend.workers=0") as loader:
            assert np.array_equal(delivered(loader), range(0, 70, 3))


def test_a_video_in_a_format_that_ffmpeg_lacks_is_a_bad_file(tmp_path):
    write_video(tmp_path / "a.mp4", 8)
    (tmp_path / "b.yuv").write_bytes(bytes(1000))
    with pytest.raises(HarnessError, match=r"b\.yuv"):
        small_loader(tmp_path)
