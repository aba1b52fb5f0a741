"""Scale: time and memory on large collections, and how soon the command answers."""

import os
import subprocess
import sys
import time
from functools import partial

import av
import numpy as np

from benchmarks.rig import DATA, Claim, alternate, in_fresh_process, peak_bytes, ratio
from harness.config.compose import compose
from harness.loading.plan import Catalog, Locality, Sharding
from harness.loading.resizing import resized_plan
from harness.system.processes import memory_bytes, process_tree
from harness.system.progress import Progress


def collection(files):
    """Return an indexed folder of links to one 40 s video, so tiny that decoding hides nothing."""
    folder, source = DATA / f"collection-{files}", DATA / "tiny.mov"
    folder.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        with av.open(str(source), "w") as container:
            stream = container.add_stream("libx264", 30, options={"g": "30", "sc_threshold": "0"})
            stream.width, stream.height = 128, 72
            for number in range(1200):
                image = np.full((72, 128, 3), number % 256, np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            container.mux(stream.encode())
    for number in range(len(os.listdir(folder)), files):
        os.link(source, folder / f"{number:05}.mov")
    compose([f"data.path={folder}"]).open_workload(Progress(), refresh=True)
    return folder


def first_batch_s(folder, backend):
    """Return the seconds to the first batch, with the listing and checking of every file."""
    import nvidia.dali  # noqa: F401

    from harness import open_loader

    began = time.perf_counter()
    with open_loader(f"data.path={folder}", f"backend={backend}") as loader:
        next(iter(loader))
        return time.perf_counter() - began


def memory_growth(folder, backend):
    """Return the peak memory while reading the last 500 of 2,000 files, over the second 500's."""
    from harness import open_loader

    peaks = [0] * 4
    with open_loader(f"data.path={folder}", f"backend={backend}", "data.size=64") as loader:
        steps = 2000 * loader.batcher.sampler.footprint.chunk // 32
        for step, _ in zip(range(steps), loader, strict=False):
            if step % 20 == 0:
                used = memory_bytes(process.pid for process in process_tree(os.getpid()))
                peaks[4 * step // steps] = max(peaks[4 * step // steps], used)
    return peaks[3] / peaks[1]


def large_catalog():
    """Return a catalog of 100,000 files of 300 clips."""
    bounds = np.arange(0, 30_000_001, 15)
    return Catalog(30_000_000, 602_112, "", Locality(bounds, bounds[:-1] // 300))


def plan_epoch(sampler):
    """Return the seconds and GB to plan one of 64 ranks' epoch."""
    catalog, config = large_catalog(), compose([f"sampler={sampler}"]).sampler
    began = time.perf_counter()
    for _ in config.build(catalog, Sharding(32, rank=17, world_size=64)).plan(0).walk(0):
        pass
    return time.perf_counter() - began, peak_bytes() / 1e9


def resize_s(sampler):
    """Return the seconds to plan what an epoch owes, after going from 64 ranks to 48 to 40."""
    catalog, config = large_catalog(), compose([f"sampler={sampler}"]).sampler
    sharding, earlier = Sharding(32, rank=17, world_size=40), [[64, 32, 3000], [48, 32, 1000]]
    began = time.perf_counter()
    for _ in resized_plan(partial(config.build, catalog), catalog, sharding, 0, earlier).walk(0):
        pass
    return time.perf_counter() - began


def answer_s(argument):
    """Return the seconds that the command takes to answer this argument."""
    command = [sys.executable, "-m", "harness", argument, f"hydra.run.dir={DATA / 'mistake'}"]
    began = time.perf_counter()
    subprocess.run(command, capture_output=True)
    return time.perf_counter() - began


def claims():
    for argument in ("--help", "backend.wrkers=2", "batch_size=0"):
        seconds = sorted(answer_s(argument) for _ in range(3))[1]
        yield Claim(f"seconds to answer {argument}", seconds, at_most=2)
    for sampler in ("chunked", "distributed", "sequential"):
        seconds, gigabytes = in_fresh_process(plan_epoch, sampler)
        yield Claim(f"{sampler}: seconds to plan 30 million clips", seconds, at_most=10)
        yield Claim(f"{sampler}: GB to plan them", gigabytes, at_most=2)
        seconds = in_fresh_process(resize_s, sampler)
        yield Claim(f"{sampler}: seconds to resize their plan twice", seconds, at_most=30)
    few, many = collection(200), collection(20_000)
    for backend in ("torch_loader", "dali_cpu"):
        times = alternate(
            {"200": (first_batch_s, few, backend), "20,000": (first_batch_s, many, backend)},
            "s",
            start_method="spawn",
        )
        what = f"{backend}: first batch from 20,000 files / from 200"
        yield Claim(what, ratio(times, "20,000", "200"), at_most=2)
        growth = in_fresh_process(memory_growth, many, backend)
        yield Claim(f"{backend}: memory after 2,000 files / after 1,000", growth, at_most=1.05)
