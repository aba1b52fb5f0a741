import os
import sys

import psutil
import pytest

from harness import HarnessError
from harness.config.compose import compose
from harness.loading.data import indexing
from harness.loading.data.bdd_video import index
from harness.loading.data.bdd_video.samples import write_drive
from harness.loading.media.video_probe import probe_video
from harness.loading.workload import IndexContext
from harness.storage.parallel import in_parallel
from harness.system.progress import Progress
from tests.support.videos import write_video


@pytest.fixture
def folder(tmp_path):
    for tag in range(6):
        write_video(tmp_path / "videos" / f"{tag}.mov", 8 + 4 * tag, tag=tag)
    return tmp_path / "videos"


@pytest.fixture
def probed(monkeypatch):
    names = []

    def recording(work, items, name, *arguments, **options):
        rows = in_parallel(work, items, name, *arguments, **options)
        for item, row in zip(items, rows, strict=True):
            names.append(os.path.basename(name(item)))
            yield row

    monkeypatch.setattr(indexing, "in_parallel", recording)
    return names


def frames(folder, limit=None, seed=0, progress=None, refresh=True):
    context = IndexContext(folder.parent / "cache", progress or Progress(), refresh, seed)
    rows = index.index_videos(folder, limit, context)[1].to_pylist()
    return {os.fsdecode(row["name"]): row["frames"] for row in rows}


def test_only_changed_files_are_probed_again(folder, probed):
    first = frames(folder)
    assert first == {f"{tag}.mov": 8 + 4 * tag for tag in range(6)}
    probed.clear()
    assert (frames(folder), probed) == (first, [])

    write_video(folder / "2.mov", 33)
    write_video(folder / "new.mov", 9)
    (folder / "0.mov").unlink()
    del first["0.mov"]
    assert frames(folder) == first | {"2.mov": 33, "new.mov": 9}
    assert sorted(probed) == ["2.mov", "new.mov"]
    assert frames(folder, refresh=False) == frames(folder)


def test_interrupted_indexing_resumes(folder, probed):
    class Interrupting(Progress):
        def update(self, activity, done, total):
            if done == 4:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        frames(folder, progress=Interrupting())
    assert len(frames(folder)) == 6
    assert [probed.count(f"{tag}.mov") for tag in range(4)] == [1] * 4


def test_limit_is_a_seeded_subset_taken_before_indexing(folder, probed):
    subset = frames(folder, limit=2)
    assert sorted(probed) == list(subset) == list(frames(folder, limit=2, refresh=False))
    assert len({tuple(frames(folder, limit=2, seed=seed)) for seed in range(5)}) > 1


def test_a_damaged_cache_is_rebuilt_and_the_data_folder_is_left_alone(folder):
    before = sorted(folder.iterdir())
    expected = frames(folder)
    (entry,) = (folder.parent / "cache").rglob("*.arrow")
    entry.write_bytes(entry.read_bytes()[:200])
    assert frames(folder) == expected
    assert sorted(folder.iterdir()) == before


def test_long_indexing_gives_its_estimate_and_names_the_limit(folder, monkeypatch):
    notes, progress = [], Progress()
    progress.note = notes.append
    monkeypatch.setattr("harness.system.progress._ESTIMATE_AFTER_S", 0)
    monkeypatch.setattr("harness.system.progress._LONG_S", 0)
    frames(folder, progress=progress)
    assert len(notes) == 1
    assert "data.limit" in notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through /proc")
@pytest.mark.mp4_header
def test_a_generated_drive_is_realistic_and_indexed_from_a_sliver_of_it(tmp_path):
    path = tmp_path / "drive.mov"
    write_drive(path, seed=1, seconds=40)
    before = psutil.Process().io_counters().read_chars
    info = probe_video(path)
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 20
    assert (info.frames, info.codec, info.key_numbers[:3]) == (1200, "h264", [0, 30, 60])
    assert info.orientation
    assert 3 < path.stat().st_size * 8 / 40e6 < 4.2


def test_every_bad_file_is_named(folder):
    (folder / "empty.mp4").touch()
    (folder / "text.mov").write_text("not a video")
    (folder / "gone.mov").symlink_to(folder / "nowhere")
    (folder / "loop").symlink_to(folder)
    with pytest.raises(HarnessError, match=r"(?s)3 files.*empty.mp4.*gone.mov.*text.mov.*=skip"):
        compose([f"data.path={folder}"]).open_workload(Progress(), refresh=True)


@pytest.mark.parametrize(
    ("length", "stride", "step"), [(4, 1, 4), (3, 2, 1), (2, 3, 7), (20, 1, 5)]
)
def test_clip_counts_follow_the_formula(folder, length, stride, step):
    keys = [f"data.sequence_length={length}", f"data.stride={stride}", f"data.step={step}"]
    workload = compose([f"data.path={folder}", *keys]).open_workload(Progress(), refresh=True)
    counts = [max(0, (8 + 4 * tag - length * stride) // step + 1) for tag in range(6)]
    assert workload.catalog.size == sum(counts)
    assert workload.notes.details["files_too_short"] == counts.count(0)
