"""Videos in tar, zip and Parquet shards work with all that loose videos work with."""

from itertools import islice

import pytest

from harness import HarnessError
from tests.support.command import run
from tests.support.images import write_files
from tests.support.loading import ids_of, real_ids, small_loader
from tests.support.packing import labelled_samples, pack
from tests.support.ranks import audit
from tests.support.s3 import point_at, serving, upload
from tests.support.videos import read_marks, write_video

KINDS = ["tar", "stored_zip", "deflated_zip", "parquet"]
NAMES = ["run/a.mp4", "run/b 街.mkv", "walk/c.mp4", "walk/d.mp4"]
CLIPS = 5  # in each video
LABELLED = "data.labels=folders", "backend.workers=0"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Return videos that DALI's CPU reader would decode if they were loose."""
    folder = tmp_path_factory.mktemp("videos")
    return {
        name: write_video(folder / name, 4 * CLIPS, tag=tag, codec="libvpx-vp9").read_bytes()
        for tag, name in enumerate(NAMES)
    }


def shards_of(folder, kind, files):
    return pack(folder / "shards", kind, files, 2, "video")[0].parent


def read(path, *options):
    with small_loader(path, *LABELLED, *options) as loader:
        return labelled_samples(loader, "video")


def tags(loader):
    """Read an epoch, and return the videos that it shows."""
    return {read_marks(clip[0])[0] for batch in loader for clip in batch["video"]}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("tar", ["data.layout=h264"]),
        ("deflated_zip", ["data.layout=raw"]),
        ("parquet", ["data.layout=jpeg"]),
        ("stored_zip", ["data.fps=10"]),
        ("parquet", ["backend.workers=2"]),
    ],
)
def test_settings_give_the_same_clips_as_from_loose_files(tmp_path, files, kind, options):
    expected = read(write_files(tmp_path / "loose", files), *options)
    assert read(shards_of(tmp_path, kind, files), *options) == expected != []


@pytest.mark.parametrize(
    ("extension", "codec"), [("mjpeg", "mjpeg"), ("m2v", "mpeg2video"), ("h264", "libx264")]
)
def test_a_stream_without_a_header_is_recognised_in_a_shard(tmp_path, extension, codec):
    name = f"run/a.{extension}"
    video = write_video(tmp_path / "loose" / name, 12, codec=codec)
    (shard,) = pack(tmp_path, "tar", {name: video.read_bytes()})
    assert read(shard) == read(tmp_path / "loose") != []


def test_stored_labels_come_unasked_and_take_names_from_the_classes(tmp_path, files):
    path = shards_of(tmp_path, "webdataset", files)
    with small_loader(path, "backend.workers=0", "data.classes=[run,walk]") as loader:
        assert labelled_samples(loader, "video") == read(write_files(tmp_path / "loose", files))
        assert loader.classes == ["run", "walk"]
        content = loader.workload.content_fingerprint()
    with small_loader(tmp_path / "loose", "backend.workers=0") as loader:
        assert loader.workload.content_fingerprint() == content
    with pytest.raises(HarnessError, match="needs labels"):
        small_loader(shards_of(tmp_path / "plain", "tar", files), "data.classes=[run,walk]")


@pytest.mark.dali
@pytest.mark.slow
def test_dali_leaves_shards_to_pyav_and_says_why(tmp_path, files):
    path = shards_of(tmp_path, "tar", files)
    with small_loader(path, "data.labels=folders", "backend=dali_cpu") as loader:
        assert labelled_samples(loader, "video") == read(path)
        assert "opens only whole files" in loader.notes.details["decoder_reason"]


@pytest.mark.s3
@pytest.mark.slow
def test_shards_in_s3_give_the_same_clips(tmp_path, files, monkeypatch):
    expected = read(write_files(tmp_path / "loose", files))
    for name in ("AWS_ENDPOINT_URL", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "")  # so that it is put back
    with serving(tmp_path) as server:
        point_at(server)
        for kind in KINDS:
            path = upload(server, shards_of(tmp_path / kind, kind, files), "data/")
            assert read(path) == expected, kind
        assert len(read(path, "data.layout=raw")) == len(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_resumes_on_a_copy_of_the_shards_but_not_on_other_videos(tmp_path, files, kind):
    options = *LABELLED, "batch_size=4"
    with small_loader(shards_of(tmp_path, kind, files), *options) as loader:
        batches = iter(loader)
        list(islice(batches, 2))
        state, rest = loader.state_dict(), ids_of(batches)
    with small_loader(shards_of(tmp_path / "copy", kind, files), *options) as loader:
        loader.load_state_dict(state)
        assert ids_of(loader) == rest != []
    others = shards_of(tmp_path / "others", kind, files | {NAMES[0]: files[NAMES[3]]})
    with small_loader(others, *options) as loader, pytest.raises(HarnessError, match="data"):
        loader.load_state_dict(state)


def test_a_list_chooses_and_labels_members(tmp_path, files):
    (tmp_path / "list.txt").write_text("run/a.mp4 7\nwalk/d.mp4 2\n")
    option = f"data.labels={tmp_path / 'list.txt'}"
    samples = read(shards_of(tmp_path, "tar", files), option)
    assert [label for label, _ in samples] == [2] * CLIPS + [7] * CLIPS
    assert samples == read(write_files(tmp_path / "loose", files), option)


def test_a_shard_that_is_written_again_is_probed_again(tmp_path, files):
    read(shards_of(tmp_path, "tar", files))
    swapped = dict(zip(NAMES, reversed(files.values()), strict=True))
    expected = read(write_files(tmp_path / "loose", swapped))
    assert read(shards_of(tmp_path, "tar", swapped)) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_shard_is_a_named_bad_file(tmp_path, files, kind):
    _, second = pack(tmp_path, kind, files, 2, "video")
    second.write_bytes(second.read_bytes()[:2000])
    with pytest.raises(HarnessError, match=second.name):
        small_loader(tmp_path, *LABELLED)
    skipping = "data.on_error=skip", "data.classes=[run,walk]"
    with small_loader(tmp_path, *LABELLED, *skipping) as loader:
        assert tags(loader) == {0, 1}
        assert loader.skipped and all(second.name in name for name in loader.skipped)


@pytest.mark.slow
def test_a_scan_names_bad_members_and_shards_and_its_list_excludes_them(tmp_path, files):
    path = shards_of(tmp_path, "tar", files | {NAMES[2]: files[NAMES[2]][:500]})
    (path / "train-0002.tar").write_bytes(b"no archive" * 100)
    details = run(tmp_path, "task=scan", f"data.path={path}", "data.size=32").result["details"]
    member, shard = sorted(details["bad_files"])
    assert "train-0001.tar" in member and NAMES[2] in member
    assert shard == str(path / "train-0002.tar")
    excluding = f"data.exclude={details['scan']['exclude']}", "data.classes=[run,walk]"
    with small_loader(path, *LABELLED, *excluding) as loader:
        assert (tags(loader), loader.skipped) == ({0, 1, 3}, {})
        assert len(real_ids(loader)) == 3 * CLIPS


@pytest.mark.slow
def test_the_audit_passes(tmp_path, files):
    path = shards_of(tmp_path, "deflated_zip", files)
    report = audit(f"data.path={path}", *LABELLED, "data.size=32", "batch_size=4")
    assert report.audit.verdict == "pass", report.audit.findings
