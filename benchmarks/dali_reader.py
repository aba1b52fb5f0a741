"""DALI's video reader on 40 s VP9 files: bytes read, pauses between pipelines, and memory."""

import os
import tempfile
import threading
import time

import numpy as np
import psutil

from benchmarks.rig import DATA, Claim, in_fresh_process
from harness import open_loader
from tests.support.videos import write_long_video

STEP_S = 0.05  # slower than the loader, so that any wait is the fault of changing pipelines
MANY = 3000
FRAME_BYTES = 15_000  # 3.6 Mbit/s, as in dashcam footage


def videos(count, frame_bytes):
    """Return a folder of so many 40 s videos. They are links to one file, to spare the disk."""
    folder = DATA / f"vp9-{count}"
    first = folder / "0.mp4"
    if not first.exists():
        write_long_video(first, 40, frame_bytes)
    for number in range(1, count):
        if not (folder / f"{number}.mp4").exists():
            os.link(first, folder / f"{number}.mp4")
    return folder


def dali_loader(folder, *overrides):
    common = "backend=dali_cpu", "device=cpu", "data.size=32", "backend.workers=2"
    loader = open_loader(f"data.path={folder}", *common, *overrides)
    assert loader.notes.details["decoder"] == "dali"
    return loader


def times_read(folder):
    """Return the bytes that each of two epochs reads, over the size of the data."""
    size = sum(path.stat().st_size for path in folder.iterdir())
    totals = []
    with dali_loader(folder) as loader:
        totals.append(psutil.Process().io_counters().read_chars)
        for _ in range(2):
            for _ in loader:
                pass
            totals.append(psutil.Process().io_counters().read_chars)
    return np.diff(totals) / size


def longest_pauses_ms(folder):
    """Return the longest wait for a batch, and the longest time for which Python stood still.

    It is the first epoch, in which DALI indexes the files. The waits of its start are left out.
    """
    pauses, done = [], threading.Event()

    def tick():
        while not done.is_set():
            began = time.perf_counter()
            time.sleep(0.001)
            pauses.append(time.perf_counter() - began)

    waits = []
    with dali_loader(folder, "batch_size=16") as loader:
        batches = iter(loader)
        for _ in range(2 * loader.queue_depth):
            next(batches)
            time.sleep(STEP_S)
        ticker = threading.Thread(target=tick)
        ticker.start()
        asked = time.perf_counter()
        for _ in batches:
            waits.append(time.perf_counter() - asked)
            time.sleep(STEP_S)
            asked = time.perf_counter()
        done.set()
        ticker.join()
    return 1000 * max(waits), 1000 * max(pauses)


def memory_mb(folder):
    """Return the process's memory at the first batch, and after each of three epochs."""
    sizes = []
    with (
        tempfile.TemporaryDirectory() as cache,
        dali_loader(folder, "data.clips_per_video=1", f"cache_dir={cache}") as loader,
    ):
        for _ in range(3):
            for _ in loader:
                sizes = sizes or [psutil.Process().memory_info().rss / 1e6]
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes


def byte_claims():
    first, second = in_fresh_process(times_read, videos(24, FRAME_BYTES))
    yield Claim("bytes read in the first epoch / the data's", first, at_most=3)
    yield Claim("bytes read in the second epoch / the data's", second, at_most=2)


def pause_claims():
    wait_ms, pause_ms = in_fresh_process(longest_pauses_ms, videos(24, FRAME_BYTES))
    yield Claim("longest wait for a batch within an epoch, in ms", wait_ms, at_most=20)
    yield Claim("longest pause of another Python thread, in ms", pause_ms, at_most=20)


def memory_claims():
    start, first, _, third = in_fresh_process(memory_mb, videos(MANY, 0))
    # DALI keeps an index of 24 bytes for each frame of every file that it has met.
    yield Claim(f"growth in a first epoch of {MANY:,} files, in MB", first - start, at_most=150)
    yield Claim("growth in the next two epochs, in MB", third - first, at_most=20)


PARTS = {"bytes": byte_claims, "pauses": pause_claims, "memory": memory_claims}


def claims():
    for part in PARTS.values():
        yield from part()
