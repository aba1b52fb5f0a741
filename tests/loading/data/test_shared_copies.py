"""A copy on a shared file system: damage, other jobs' cleaning, and locks that do nothing."""

import ctypes
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress
from itertools import count

import cv2
import numpy as np
import pyarrow as pa
import pytest

from harness import HarnessError
from harness.config.compose import compose
from harness.loading.data import copies, copy_builder, copy_shards
from harness.loading.media.view import View
from harness.storage import leases
from harness.system.progress import Progress
from tests.support.caches import make_old

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses glibc")
SIDE, FRAMES, FILES = 16, 20, 6


def frame(file, version, number):
    return np.random.default_rng([file, version, number]).integers(1, 255, (SIDE, SIDE, 3), "u1")


def config_of(layout):
    return compose([f"data.layout={layout}", f"data.size={SIDE}", "data.fit=stretch"]).data


def open_copy(folder, config, version=0, files=FILES, on_frame=lambda: None):
    """Open the copy of some videos whose pixels tell their file, version and frame."""

    def frames(file):
        for number in range(FRAMES):
            on_frame()
            yield number, frame(file, version, number)

    facts = {"size": 1, "mtime": version, "frames": FRAMES, "height": SIDE, "width": SIDE}
    table = pa.Table.from_pylist([facts | {"name": b"%d" % file} for file in range(files)])
    originals = copy_builder.Originals(
        folder / "videos", table, lambda file, *_: copy_builder.Original(SIDE, SIDE, frames(file))
    )
    return copies.Copy(config, originals, folder / "cache", Progress())


def read(copy, file):
    out = np.zeros((1, FRAMES, SIDE, SIDE, 3), np.uint8)
    copy.read(file, np.arange(FRAMES)[None], [View()], lambda *_: 1, out)
    return out[0]


def is_right(copy, file, version=0):
    return np.array_equal(read(copy, file), [frame(file, version, n) for n in range(FRAMES)])


@pytest.fixture(autouse=True)
def _a_shard_for_each_file_and_no_workers(monkeypatch):
    monkeypatch.setattr(copy_builder, "_LEAST_PIXELS", 1)
    monkeypatch.setattr(
        copy_builder, "in_parallel", lambda work, items, *_, **__: (work(i) for i in items)
    )


@pytest.mark.parametrize("layout", ["h264", "jpeg", "raw"])
def test_damage_anywhere_in_a_shard_is_never_delivered_and_is_repaired(tmp_path, layout):
    config, chance, refusals = config_of(layout), random.Random(0), []
    expected = read(open_copy(tmp_path, config, files=1), 0)
    for _ in range(40):
        copy = open_copy(tmp_path, config, files=1)
        (shard,) = copy.shards()
        with shard.open("rb+") as file:
            size = shard.stat().st_size
            file.seek(chance.randrange(chance.choice([700, size - 64])))
            file.write(chance.choice([bytes(64), chance.randbytes(1)]))
        try:
            assert np.array_equal(read(copy, 0), expected)
        except HarnessError as error:
            refusals.append(str(error).replace(str(shard), "SHARD"))
        assert np.array_equal(read(open_copy(tmp_path, config, files=1), 0), expected)
    assert len(refusals) > 10 and all("is damaged in SHARD" in text for text in refusals)


def test_a_sound_shard_of_other_files_is_not_taken_for_ours(tmp_path):
    copy = open_copy(tmp_path, config_of("raw"))
    first, second, *_ = copy.shards()
    second.replace(first)
    with pytest.raises(HarnessError, match="is damaged"):
        read(copy, 0)


def test_outdated_shards_stay_while_their_reader_lives_and_then_go(tmp_path):
    config = config_of("raw")
    running = open_copy(tmp_path, config)
    (draft := running.folder / ".killed.part").touch()
    latest = open_copy(tmp_path, config, version=1)
    assert draft.exists()

    make_old(tmp_path)
    leases.renew_all()
    open_copy(tmp_path, config, version=1)
    assert all(is_right(running, file) for file in range(FILES))
    assert not draft.exists()

    make_old(tmp_path)
    open_copy(tmp_path, config, version=1)
    assert set(latest.folder.glob("*.arrow")) == set(latest.shards())


def test_a_build_opens_each_shard_a_fixed_number_of_times(tmp_path, monkeypatch):
    opened, open_file = count(), pa.ipc.open_file
    monkeypatch.setattr(pa.ipc, "open_file", lambda file: (next(opened), open_file(file))[1])
    assert len(open_copy(tmp_path, config_of("raw"), files=30).shards()) == 30
    assert next(opened) <= 2 * 30


def test_h264_does_not_depend_on_what_was_in_memory():
    noise = np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8)
    scene = cv2.resize(noise, (600, 400))
    frames = {n: scene[2 * n :, 3 * n :][:224, :398].copy() for n in range(16)}
    builds = []
    for filler in (1, 77, 128, 200, 0):  # 0 switches it off again
        ctypes.CDLL(None).mallopt(-6, filler)  # M_PERTURB, which fills what malloc returns
        builds.append(copy_shards.H264().encode(frames))
    assert all(build == builds[0] for build in builds)


def job(folder, config, seed):
    """Build, read, clean and damage the copy as one node, and perhaps die in the middle."""
    chance = random.Random(seed)
    steps_left = count(chance.randrange(1, 400), -1)

    def step(*_):
        time.sleep(chance.random() / 2000)
        if not next(steps_left):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.modules["fcntl"].flock = step  # so a lock always succeeds
    os.fsync = step
    copy_builder.socket.gethostname = lambda: str(seed % 3)
    if is_cleaner := seed % 4 == 0:  # to whom all is old, even the others' leases
        leases._is_old = lambda path: path.suffix != ".part"
    version = chance.randrange(3)
    try:
        copy = open_copy(folder, config, version, on_frame=step)
        for file in chance.choices(range(FILES), k=12):
            step()
            outcome = "right" if is_right(copy, file, version) else "wrong"
            with (folder / "reads").open("a") as log:
                print(outcome, file=log)
    except HarnessError as error:
        if "made anew" not in str(error) and "vanish" not in str(error):
            raise
        return
    if is_cleaner:
        shard = chance.choice(copy.shards())
        with suppress(FileNotFoundError):  # another cleaner has been there
            data = shard.read_bytes()
            (damaged := folder / str(seed)).write_bytes(data[:2000] + bytes(99) + data[2099:])
            damaged.replace(shard)


def test_no_pixel_is_wrong_among_builders_readers_and_cleaners_without_locks(tmp_path):
    config, codes = config_of("raw"), []
    for wave in range(5):
        jobs = [
            multiprocessing.get_context("fork").Process(target=job, args=(tmp_path, config, seed))
            for seed in range(6 * wave, 6 * wave + 6)
        ]
        for each in jobs:
            each.start()
        for each in jobs:
            each.join()
            codes.append(each.exitcode)
    assert set(codes) == {0, -signal.SIGKILL}
    reads = (tmp_path / "reads").read_text().split()
    assert set(reads) == {"right"} and len(reads) > 30
    for version in range(3):  # one run finds the damage that is left, and the next repairs it
        copy = open_copy(tmp_path, config, version)
        for file in range(FILES):
            try:
                assert is_right(copy, file, version)
            except HarnessError:
                assert is_right(open_copy(tmp_path, config, version), file, version)
