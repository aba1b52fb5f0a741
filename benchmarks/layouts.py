"""Layouts: random clips of 16 frames at stride 4, cropped to 224² from a short side of 256.

The source is 720p H.264 at 3 Mbit/s, with a keyframe every 128 frames. It is real dashcam footage
if HARNESS_SAMPLES has it, and else a generated scene, on which sizes and PSNR mean little.
"""

import os
import shutil
import tempfile
import time
from itertools import chain, cycle, islice

import av
import cv2
import numpy as np

from benchmarks import torchcodec_peer
from benchmarks.rig import DATA, Claim, alternate, in_fresh_process, ratio
from benchmarks.video_speed import decode_seconds
from harness import open_loader
from harness.config.compose import compose
from harness.loading.data.bdd_video.samples import scene
from harness.storage.atomic import replacing
from harness.system.processes import memory_bytes, process_tree
from harness.system.progress import Progress
from harness.system.resources import usable_cores

FILES, FRAMES, SECONDS = 8, 384, 8
CLIP = "data.sequence_length=16", "data.stride=4", "data.short_side=256", "batch_size=8"
# Under this sampler each clip is read alone, as when an epoch takes one from each of many videos.
RANDOM = "data.clips_per_video=2000", "sampler=distributed", "data.fit=random_crop"
# For each layout: the least rate over torchcodec's, the greatest size and the least PSNR.
TARGETS = {"source": (1.7, None, None), "h264": (30, 0.3, 38), "jpeg": (50, 2, 40)}
TARGETS["raw"] = 120, None, None


def encode(path, frames, size, options):
    with replacing(path) as draft, av.open(str(draft), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 30, options=options)
        stream.width, stream.height = size
        for number, frame in enumerate(frames):
            scaled = frame.reformat(*size, "yuv420p", interpolation="BICUBIC")
            planes = av.VideoFrame.from_ndarray(scaled.to_ndarray(), "yuv420p")
            planes.pts = number
            container.mux(stream.encode(planes))
        container.mux(stream.encode())


def frames_of(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def footage():
    """Return the folder of source videos, and that of a copy shrunk with FFmpeg's defaults."""
    real = os.environ.get("HARNESS_SAMPLES")
    source, shrunk = (DATA / f"{name}-{bool(real)}" for name in ("footage", "shrunk"))
    if not (shrunk / f"{FILES - 1}.mp4").exists():
        source.mkdir(parents=True, exist_ok=True)
        shrunk.mkdir(exist_ok=True)
        if real:
            frames = frames_of(f"{real}/video/solidWhiteRight.mp4")
        else:
            view = cv2.GaussianBlur(scene(np.random.default_rng(0)), (0, 0), 2)
            zooms = (view[n : 720 - n, 2 * n : 1280 - 2 * n].copy() for n in range(128))
            frames = [av.VideoFrame.from_ndarray(zoom, "rgb24") for zoom in zooms]
        there_and_back = islice(cycle(chain(frames, reversed(frames))), FRAMES)
        settings = {"x264-params": "keyint=128:scenecut=0:bitrate=3000"}
        encode(source / "0.mp4", there_and_back, (1280, 720), settings)
        encode(shrunk / "0.mp4", frames_of(source / "0.mp4"), (456, 256), {})
        for number in range(1, FILES):
            for folder in (source, shrunk):
                shutil.copy(folder / "0.mp4", folder / f"{number}.mp4")
    print(f"        The footage is {'real' if real else 'generated'}.")
    return source, shrunk


def settings(folder, layout, cache):
    return f"data.path={folder}", f"data.layout={layout}", f"cache_dir={cache}", "device=cpu", *CLIP


def rate(folder, layout, cache):
    """Return the clips a second, from a cold start."""
    with open_loader(*settings(folder, layout, cache), *RANDOM) as loader:
        began, clips = time.perf_counter(), 0
        for batch in loader:
            clips += len(batch["video"])
            if time.perf_counter() - began > SECONDS:
                break
        return clips / (time.perf_counter() - began)


def build(folder, layout, cache):
    """Build a copy, and return the seconds that took and its `details.layout`."""
    config = compose([*settings(folder, layout, cache), *RANDOM])
    workload, began = config.index_workload(Progress(), True, False), time.perf_counter()
    workload.open_copy(cache, Progress())
    return time.perf_counter() - began, workload.notes.details["layout"]


def first_clip(folder, layout, cache):
    in_order = "sampler=sequential", "data.fit=center_crop"
    with open_loader(*settings(folder, layout, cache), *in_order) as loader:
        return next(iter(loader))["video"][0].numpy()


def peak_mb(folder, cache, files):
    with open_loader(*settings(folder, "raw", cache), *RANDOM, f"data.limit={files}") as loader:
        steps = (step for step, _ in enumerate(islice(loader, 250)) if step % 10 == 0)
        return max(memory_bytes(p.pid for p in process_tree(os.getpid())) for _ in steps) / 1e6


def index_seconds(folder, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with tempfile.TemporaryDirectory() as cache:
        config, began = compose([f"data.path={folder}", f"cache_dir={cache}"]), time.perf_counter()
        config.open_workload(Progress(), refresh=True)
        return time.perf_counter() - began


def building_claims(source, cache):
    for layout, (_, most_size, least_psnr) in list(TARGETS.items())[1:]:
        decoding_s = in_fresh_process(decode_seconds, source)
        seconds, copy = in_fresh_process(build, source, layout, cache)
        yield Claim(f"building {layout} / one full decode", seconds / decoding_s, at_most=3)
        size = copy["bytes"] / copy["source_bytes"]
        if most_size:
            yield Claim(f"size of {layout} / source", size, at_most=most_size)
            yield Claim(f"PSNR of {layout}, in dB", copy["psnr_db"], least_psnr)
        else:
            print(f"        size of {layout} / source: {size:.3g}")


def rate_claims(source, shrunk, cache):
    peer = torchcodec_peer.fastest(source, "random")
    theirs = torchcodec_peer.first_clip(source, peer[2]).astype(int)
    gap = max(
        np.abs(in_fresh_process(first_clip, source, layout, cache) - theirs).mean()
        for layout in TARGETS
    )
    yield Claim("a layout's greatest mean difference from torchcodec, in levels", gap, at_most=4)
    contenders = {layout: (rate, source, layout, cache) for layout in TARGETS}
    contenders["torchcodec"] = peer
    contenders["torchcodec, shrunk"] = torchcodec_peer.rate, shrunk, "torch", "random"
    rates = alternate(contenders, "clips/s")
    for layout, (least, _, _) in TARGETS.items():
        yield Claim(f"{layout} / torchcodec", ratio(rates, layout, "torchcodec"), least)
    yield Claim("h264 / torchcodec, shrunk", ratio(rates, "h264", "torchcodec, shrunk"), 2.5)


def scaling_claims(source, cache):
    sizes = {f"{files} files": (peak_mb, source, cache, files) for files in (FILES, FILES // 4)}
    memory = alternate(sizes, "MB")
    yield Claim("memory with raw, all files / a quarter", ratio(memory, *sizes), at_most=1.05)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(200):
            os.symlink(source / "0.mp4", f"{folder}/{number}.mp4")
        cores = usable_cores()
        ways = {"one core": (index_seconds, folder, 1), "all": (index_seconds, folder, cores)}
        seconds = alternate(ways, "s")
    yield Claim(f"indexing on {cores} cores / on one", ratio(seconds, *ways), 0.8 * cores)


def claims():
    source, shrunk = footage()
    cache = DATA / "copies"
    shutil.rmtree(cache, ignore_errors=True)
    try:
        yield from building_claims(source, cache)
        yield from rate_claims(source, shrunk, cache)
        yield from scaling_claims(source, cache)
    finally:
        shutil.rmtree(cache, ignore_errors=True)
