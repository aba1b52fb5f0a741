"""A careful torchcodec DataLoader. It runs in its own environment, so it imports nothing of ours.

    python torchcodec_loader.py FOLDER RESIZER dense|random SECONDS [FIRST_CLIP.npy]

It prints its clips a second. RESIZER is `torch` or `decoder`.
"""

import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset
from torchcodec.decoders import VideoDecoder
from torchcodec.transforms import Resize

SIZE, SHORT_SIDE, BATCH = 224, 256, 8
GOLDEN_RATIO = (1 + 5**0.5) / 2


class Clips(Dataset):
    """Files stay open, each worker decodes on one thread, and only kept pixels are resized."""

    def __init__(self, folder, resizer, is_dense):
        self.paths = sorted(path for path in Path(folder).iterdir() if path.suffix != ".part")
        self.resizer, self.is_dense, self.decoders = resizer, is_dense, {}
        self.first_place = random.random()

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        decoder = self.decoder(self.paths[index % len(self.paths)])
        length, stride = (4, 1) if self.is_dense else (16, 4)
        # A clip's cost depends on how far it lies from a keyframe. Steps of the golden ratio spread
        # the starts evenly, so that a few dozen clips give a steady mean.
        place = (self.first_place + index * GOLDEN_RATIO) % 1
        start = int(place * (len(decoder) - length * stride + 1))
        return self.clip(decoder, start, length, stride, random.random(), random.random())

    def decoder(self, path):
        if path not in self.decoders:
            options = {"num_ffmpeg_threads": 1, "seek_mode": "approximate"}
            stated = VideoDecoder(path, **options).metadata
            scale = SHORT_SIDE / min(stated.height, stated.width)
            size = round(stated.height * scale), round(stated.width * scale)
            if self.resizer == "decoder":
                options["transforms"] = [Resize((SIZE, SIZE) if self.is_dense else size)]
            self.decoders[path] = VideoDecoder(path, **options)
        return self.decoders[path]

    def clip(self, decoder, start, length, stride, down, across):
        frames = decoder.get_frames_in_range(start, start + length * stride, stride).data
        if not self.is_dense:
            height, width = frames.shape[2:]
            side = round(min(height, width) * SIZE / SHORT_SIDE)
            top, left = round(down * (height - side)), round(across * (width - side))
            frames = frames[:, :, top : top + side, left : left + side]
        if frames.shape[2:] != (SIZE, SIZE):
            frames = interpolate(frames, (SIZE, SIZE), mode="bilinear", antialias=True)
        return frames.permute(0, 2, 3, 1)


def main(folder, resizer, kind, seconds, first_clip=None):
    clips = Clips(folder, resizer, kind == "dense")
    if first_clip:
        np.save(first_clip, clips.clip(clips.decoder(clips.paths[0]), 0, 16, 4, 0.5, 0.5).numpy())
        return
    workers = int(os.environ["WORKERS"])
    batches = iter(DataLoader(clips, BATCH, num_workers=workers, multiprocessing_context="fork"))
    began, count = time.perf_counter(), 0
    # Workers finish their batches together, so the clock stops only after a batch from each.
    while time.perf_counter() - began < float(seconds):
        count += sum(len(next(batches)) for _ in range(workers))
    print(count / (time.perf_counter() - began))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
