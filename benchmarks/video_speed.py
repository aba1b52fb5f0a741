"""Video speed: 4-frame clips at 224², from 720p H.264 with a keyframe every 30 frames."""

import multiprocessing
import time

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch.utils.data import DataLoader, Dataset, Subset

from benchmarks import torchcodec_peer
from benchmarks.rig import Claim, alternate, drives, ratio
from harness import open_loader
from harness.system.resources import usable_cores

LENGTH, SIZE, BATCH, FPS, FRAMES = 4, 224, 32, 30, 240


class SeekPerClip(Dataset):
    """The ordinary dataset, done well: files stay open, and a worker decodes on one thread."""

    def __init__(self, folder):
        self.clips = [
            (p, f) for p in sorted(folder.glob("*.mov")) for f in range(0, FRAMES, LENGTH)
        ]
        self.readers = {}

    def __len__(self):
        return len(self.clips)


class WithPyav(SeekPerClip):
    def __getitem__(self, index):
        path, first = self.clips[index]
        if path not in self.readers:
            self.readers[path] = av.open(str(path)), VideoReformatter()
            self.readers[path][0].streams.video[0].codec_context.thread_count = 1
        container, scaler = self.readers[path]
        stream = container.streams.video[0]
        start = int(first / FPS / stream.time_base)
        container.seek(start, stream=stream)
        frames = []
        for frame in container.decode(stream):
            if frame.pts >= start:
                image = scaler.reformat(frame, SIZE, SIZE, "rgb24", threads=1).to_ndarray()
                frames.append(np.rot90(image, frame.rotation // 90))
                if len(frames) == LENGTH:
                    break
        return torch.from_numpy(np.stack(frames))


class WithPyavReopening(WithPyav):
    """Opens the file for each clip, as a loader must that has more files than it can keep open."""

    def __getitem__(self, index):
        clip = super().__getitem__(index)
        self.readers.popitem()[1][0].close()
        return clip


class WithDecord(SeekPerClip):
    def __getitem__(self, index):
        import decord

        path, first = self.clips[index]
        if path not in self.readers:
            self.readers[path] = decord.VideoReader(
                str(path), width=SIZE, height=SIZE, num_threads=1
            )
        return torch.from_numpy(
            self.readers[path].get_batch(range(first, first + LENGTH)).asnumpy()
        )


def seeking(kind, folder, batches_each):
    """Return a dataset's clips/s on a random sample that gives each worker whole batches."""
    clips, workers = kind(folder), usable_cores()
    chosen = np.random.default_rng(0).integers(len(clips), size=batches_each * BATCH * workers)
    loader = DataLoader(
        Subset(clips, chosen.tolist()), BATCH, num_workers=workers, multiprocessing_context="fork"
    )
    batches = iter(loader)
    began = time.perf_counter()
    return sum(len(batch) for batch in batches) / (time.perf_counter() - began)


def built_in(folder, backend):
    """Return the harness's clips/s over a whole epoch, with the wait for its first batch."""
    with open_loader(f"data.path={folder}", f"backend={backend}", "device=cpu") as loader:
        began = time.perf_counter()
        clips = sum(int((batch["sample_id"] >= 0).sum()) for batch in loader)
        return clips / (time.perf_counter() - began)


def decode(path):
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return sum(1 for _ in container.decode(video=0))


def decode_seconds(folder):
    """Return the time to decode every frame once on all cores, and do nothing else."""
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        began = time.perf_counter()
        pool.map(decode, sorted(folder.iterdir()), chunksize=1)
        return time.perf_counter() - began


def decode_only(folder):
    return len(SeekPerClip(folder)) / decode_seconds(folder)


def fewest_files(folder):
    """Return the fewest distinct files in any batch of 20 epochs."""
    with open_loader(f"data.path={folder}", "backend.workers=0") as loader:
        return min(
            len({loader.describe(id_)["path"] for id_ in ids})
            for epoch in range(20)
            for ids in loader.batcher.planned(epoch, 0)
        )


def claims():
    folder = drives()
    rates = alternate(
        {
            "PyAV, seek per clip": (seeking, WithPyav, folder, 3),
            "PyAV, open and seek per clip": (seeking, WithPyavReopening, folder, 2),
            "decord, seek per clip": (seeking, WithDecord, folder, 1),
            "torchcodec, seek per clip": torchcodec_peer.fastest(folder, "dense"),
            "torch_loader": (built_in, folder, "torch_loader"),
            "decode only": (decode_only, folder),
            "dali_cpu": (built_in, folder, "dali_cpu"),
        },
        "clips/s",
    )
    for seeker in (name for name in rates if "seek" in name):
        yield Claim(f"torch_loader / {seeker}", ratio(rates, "torch_loader", seeker), at_least=4)
    yield Claim("torch_loader / decode only", ratio(rates, "torch_loader", "decode only"), 0.75)
    yield Claim("dali_cpu / torch_loader", ratio(rates, "dali_cpu", "torch_loader"), 0.75)
    yield Claim("fewest of 16 files in a batch of 32, over 20 epochs", fewest_files(folder), 8)
