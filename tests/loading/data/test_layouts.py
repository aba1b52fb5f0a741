"""`data.layout`: a copy gives what the source gives, and its build survives what can go wrong."""

import csv
import errno
import os
import shutil
import signal
from collections import namedtuple

import numpy as np
import pytest

from harness import HarnessError
from harness.loading.data import copy_builder, copy_shards
from tests.support.caches import make_old
from tests.support.command import ONE_EPOCH, Command, run, wait_for, with_startup_code
from tests.support.images import by_path, images, photos, write_files
from tests.support.loading import CPU_BACKENDS, ids_of, real_ids, small_loader
from tests.support.videos import damage_frames, read_marks, write_video

LAYOUTS = ["h264", "jpeg", "raw"]
AUGMENTED = "data.clips_per_video=3", "data.stride=5", "data.flip=0.5", "data.labels=folders"


def epoch(path, cache, *overrides):
    with small_loader(path, f"cache_dir={cache}", *overrides) as loader:
        return list(loader)


def shards_in(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("*/*-v[0-9]*-*/*.arrow")}


def wrong_frames(path, cache, *overrides):
    """Return the frames whose marks are not those of the file and frame that `describe` names."""
    with small_loader(path, f"cache_dir={cache}", *overrides) as loader:
        return [
            (origin, read_marks(frame))
            for batch in loader
            for id_, clip in zip(batch["sample_id"].tolist(), batch["video"], strict=True)
            if id_ >= 0 and (origin := loader.describe(id_))
            for number, frame in zip(origin["frames"], clip, strict=True)
            if read_marks(frame) != (int(origin["path"][-5]), number)
        ]


@pytest.fixture
def videos(tmp_path):
    for tag in range(6):
        path = tmp_path / f"videos/{'ab'[tag % 2]}/{tag}.mp4"
        write_video(path, 37 + 5 * tag, tag=tag, rotation=90 * (tag % 4))
    return tmp_path / "videos"


@pytest.fixture
def _a_shard_for_each_file(monkeypatch):
    monkeypatch.setattr(copy_builder, "_LEAST_PIXELS", 1)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_frame_is_the_one_described(videos, tmp_path, layout, backend):
    options = f"data.layout={layout}", f"backend={backend}", "data.stride=3", "data.step=1"
    assert wrong_frames(videos, tmp_path / "cache", *options, "data.size=33") == []


@pytest.mark.parametrize("fit", ["stretch", "center_crop", "random_crop", "random_resized_crop"])
def test_ids_labels_and_augmentation_are_those_of_the_source(videos, tmp_path, fit):
    options = *AUGMENTED, f"data.fit={fit}", "backend.workers=0"
    options += ("data.short_side=40",) if fit == "random_crop" else ()
    source = epoch(videos, tmp_path / "cache", *options)
    for layout in LAYOUTS:
        copy = epoch(videos, tmp_path / "cache", *options, f"data.layout={layout}")
        assert ids_of(copy) == ids_of(source)
        for ours, theirs in zip(copy, source, strict=True):
            assert ours["label"].equal(theirs["label"])
            # The marks are all sharp edges, at which a crop that is half a pixel off shows.
            gap = (ours["video"].float() - theirs["video"]).abs().mean(dim=(1, 2, 3, 4)).max()
            assert gap <= (0 if (layout, fit) == ("raw", "stretch") else 9)


def test_a_checkpoint_moves_between_layouts(videos, tmp_path):
    with small_loader(videos) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), ids_of(batches)
    with small_loader(videos, "data.layout=h264", f"cache_dir={tmp_path}/cache") as loader:
        loader.load_state_dict(state)
        assert ids_of(loader) == rest


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("fit", ["stretch", "random_crop", "random_resized_crop"])
def test_images_are_those_of_the_source(tmp_path, fit, backend):
    folder = write_files(tmp_path / "images", photos() | {"dog/bad.jpg": b"no image"})
    options = f"cache_dir={tmp_path}/c", f"data.fit={fit}", "data.flip=0.5", "data.on_error=skip"
    with images(folder, *options) as loader:
        source = by_path(loader)
    for layout in ("jpeg", "raw"):
        with images(folder, *options, f"data.layout={layout}", f"backend={backend}") as loader:
            copy = by_path(loader)
            assert "is not an image" in loader.skipped[f"{folder}/dog/bad.jpg"]
        assert list(copy) == list(source)
        gap = max(np.abs(copy[path].astype(int) - source[path]).mean() for path in source)
        assert gap <= (0 if (layout, fit) == ("raw", "stretch") else 6)


def test_damage_costs_only_the_clips_that_it_touches(tmp_path):
    damage_frames(write_video(tmp_path / "videos/0.mp4", 100), 40, 3)
    with pytest.raises(HarnessError, match=r"0\.mp4: "):
        epoch(tmp_path / "videos", tmp_path / "cache", "data.layout=h264")
    options = "data.layout=h264", "data.on_error=skip", "sampler=distributed"
    ids = set(real_ids(epoch(tmp_path / "videos", tmp_path / "cache", *options)))
    assert 10 not in ids and ids >= set(range(25)) - {9, 10, 11, 12}
    assert wrong_frames(tmp_path / "videos", tmp_path / "cache", *options) == []


def test_the_times_of_an_uneven_video_are_in_the_copy(tmp_path):
    write_video(tmp_path / "videos/0.mp4", 40, times=[n * n // 8 + n for n in range(40)])
    options = "data.fps=5", "data.layout=raw", "backend.workers=0"
    source = epoch(tmp_path / "videos", tmp_path / "cache", "data.fps=5")
    with small_loader(tmp_path / "videos", f"cache_dir={tmp_path}/cache", *options) as loader:
        shutil.rmtree(tmp_path / "videos")
        assert all(a["video"].equal(b["video"]) for a, b in zip(loader, source, strict=True))


@pytest.mark.usefixtures("_a_shard_for_each_file")
def test_only_a_changed_source_or_a_damaged_shard_is_made_again(videos, tmp_path):
    cache = tmp_path / "cache"
    epoch(videos, cache, "data.layout=jpeg")
    before = shards_in(cache)
    write_video(videos / "a/2.mp4", 70, tag=2)
    assert wrong_frames(videos, cache, "data.layout=jpeg") == []
    after = shards_in(cache)
    assert (len(before), len(after), len(before.items() & after.items())) == (6, 7, 6)

    os.truncate(min(after.keys() - before.keys()), 1000)
    assert wrong_frames(videos, cache, "data.layout=jpeg") == []
    assert (len(shards_in(cache)), len(after.items() & shards_in(cache).items())) == (8, 6)


def test_a_small_disk_is_refused_before_any_work(videos, tmp_path, monkeypatch):
    usage = namedtuple("Usage", "free")(2 * 10**6)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(HarnessError, match=r"needs about 45 MB more in .* has 2 MB free"):
        epoch(videos, tmp_path / "cache", "data.layout=raw", "data.size=224")
    assert not shards_in(tmp_path / "cache")


@pytest.mark.usefixtures("_a_shard_for_each_file")
def test_a_disk_that_fills_up_is_named_and_what_was_built_is_kept(videos, tmp_path, monkeypatch):
    cache, add = tmp_path / "cache", copy_shards.ShardWriter.add

    def add_until_full(writer, *segment):
        if len(shards_in(cache)) >= 2:
            raise OSError(errno.ENOSPC, "full")
        add(writer, *segment)

    with monkeypatch.context() as patch:
        patch.setattr(copy_shards.ShardWriter, "add", add_until_full)
        with pytest.raises(HarnessError, match=f"copy in {cache}.*No space left on device"):
            epoch(videos, cache, "data.layout=raw")
    kept = shards_in(cache)
    assert wrong_frames(videos, cache, "data.layout=raw") == []
    assert kept and kept.items() < shards_in(cache).items()
    assert not list(cache.rglob("*.part"))


def slow_builds(folder, host="one"):
    """An environment in which each file is a shard, takes a while, and is logged."""
    return with_startup_code(
        folder,
        f"""
import socket, sys, time
if "harness.trials.rank" not in sys.orig_argv:
    from harness.loading.data import copy_builder
    copy_builder._LEAST_PIXELS, store = 1, copy_builder.Builder._store
    socket.gethostname = lambda: {host!r}
    def slowly(*arguments):
        print({host!r}, file=open({str(folder.parent / "stored.txt")!r}, "a"), flush=True)
        time.sleep(1.5)
        return store(*arguments)
    copy_builder.Builder._store = slowly
""",
    )


@pytest.mark.slow
def test_a_killed_build_goes_on_where_it_stopped(videos, tmp_path):
    cache = tmp_path / "cache"
    options = f"data.path={videos}", f"cache_dir={cache}", "data.layout=h264", *ONE_EPOCH
    command = Command(tmp_path / "killed", *options, env=slow_builds(tmp_path / "killed"))
    wait_for(lambda: shards_in(cache) and list(cache.rglob("*.part")))
    command.process.send_signal(signal.SIGKILL)
    command.finish()
    kept = shards_in(cache)
    assert run(tmp_path / "again", *options).result["audit"]["verdict"] == "pass"
    assert kept.items() < shards_in(cache).items()
    make_old(cache)
    assert wrong_frames(videos, cache, "data.layout=h264") == []
    assert not list(cache.rglob("*.part"))


@pytest.mark.slow
def test_jobs_on_two_nodes_share_the_work_of_one_build(videos, tmp_path):
    for tag in range(6, 10):
        write_video(videos / f"a/{tag}.mp4", 40, tag=tag)
    cache = tmp_path / "cache"
    options = f"data.path={videos}", f"cache_dir={cache}", "data.layout=jpeg", *ONE_EPOCH
    hosts = "one", "two"
    jobs = [Command(tmp_path / h, *options, env=slow_builds(tmp_path / h, h)) for h in hosts]
    assert [job.finish().code for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert len((tmp_path / "stored.txt").read_text().split()) == 10
    assert jobs[0].result["details"]["layout"] == jobs[1].result["details"]["layout"]
    assert wrong_frames(videos, cache, "data.layout=jpeg") == []


@pytest.mark.slow
def test_a_sweep_compares_layouts_and_projects_them(videos, tmp_path):
    options = f"data.path={videos}", "data.limit=3", "data.layout=source,h264,raw", *ONE_EPOCH
    sweep = run(tmp_path, "--multirun", *options)
    source, h264, raw = (result["details"]["layout"] for result in sweep.results)
    assert (source["build_s"], raw["psnr_db"]) == (0, None)
    assert h264["build_s"] > 0 and 20 < h264["psnr_db"] < 60
    assert raw["whole_bytes"] == 2 * raw["bytes"]
    for text in (sweep.output, (sweep.folder / "report.html").read_text()):
        assert "data.layout=h264: " in text and "pays for itself" in text
        assert "the whole dataset would take about" in text
    with (sweep.folder / "report.csv").open(encoding="utf-8-sig") as file:
        assert all(row["verdict"] and row["layout_bytes"] for row in csv.DictReader(file))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.layout=av1"], "use one of source, h264, jpeg, raw"),
        (["data=image_folder", "data.layout=h264"], "use one of source, jpeg, raw"),
        (["data=image_folder", "data.layout=raw", "data.decode=false"], "needs pixels"),
        (["data.layout=raw", "sampler=flop_balance", "sampler.buckets=default"], "data.layout"),
    ],
)
def test_what_a_copy_cannot_serve_is_refused(videos, overrides, message):
    with pytest.raises(HarnessError, match=message):
        small_loader(videos, *overrides)
