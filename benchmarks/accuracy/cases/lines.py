"""Loops whose lines or transforms have known times, which timers take in an unwatched run.

Under watch the timers do nothing, and the transforms are the libraries' own objects.
"""

import json
import os
import random
import re
import subprocess
import sys
import time

import numpy as np
import torch
from PIL import Image, ImageFilter

from benchmarks.accuracy import samples
from benchmarks.accuracy.loop import case
from benchmarks.accuracy.samples import loader_of
from benchmarks.accuracy.scoring import DECODING


def train_on(run, read, count, workers):
    """Run a loop that always waits. One worker leaves a core free, which keeps the times steady."""
    run.train(loader_of(read, count // 4, 4, num_workers=workers), step=2, epochs=1)


def pure_python(run, workers):
    timed, words = run.timers.block, samples.document(20_000).split()

    def read(index):
        with timed("arithmetic loop"):
            total = 0
            for number in range(60_000):
                total += number * number % 7
        with timed("comprehension"):
            lengths = [len(word.upper()) for word in words]
        with timed("counting in a dict"):
            counts = {}
            for word in words:
                counts[word] = counts.get(word, 0) + 1
        return total + len(lengths) + len(counts)

    train_on(run, read, 200, workers)


@case("lines")
def python_lines(run):
    pure_python(run, workers=0)


@case("lines")
def python_lines_in_workers(run):
    pure_python(run, workers=2)


@case("lines")
def native_holding_the_gil(run):
    timed, text = run.timers.block, samples.document(12_000)
    numbers = np.random.default_rng(0).random(15_000).tolist()
    record = json.dumps(numbers)

    def read(index):
        with timed("json.loads"):
            values = json.loads(record)
        with timed("re.sub"):
            cleaned = re.sub(r"[aeiou]+\b", "_", text)
        with timed("sorted"):
            ordered = sorted(numbers)
        return len(values) + len(cleaned) + len(ordered)

    train_on(run, read, 160, workers=1)


@case("lines", needs=("cv2",))
def native_releasing_the_gil(run):
    """An operator such as `@` is no call, so that a tracer of calls can't see it."""
    import cv2

    cv2.setNumThreads(0)
    timed, tile = run.timers.block, np.asarray(samples.photo(640, 480))
    a, b = np.random.default_rng(0).random((2, 400, 400))

    def read(index):
        with timed("a @ b"):
            product = a @ b
        with timed("cv2.GaussianBlur"):
            blurred = cv2.GaussianBlur(tile, (21, 21), 0)
        with timed("a ** b"):
            powers = a**b
        return product[0, 0] + blurred[0, 0, 0] + powers[0, 0]

    train_on(run, read, 180, workers=1)


def blocking(run, workers):
    timed, text = run.timers.block, samples.document(12_000)
    # A server that takes 4 ms over each line of its input. Only one process asks it at a time.
    script = "import sys, time\nfor line in sys.stdin: time.sleep(0.004); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-I", "-c", script], **pipes)

    def read(index):
        with timed("reading a pipe"):
            os.write(server.stdin.fileno(), b"\n")
            os.read(server.stdout.fileno(), 1)
        with timed("comprehension"):
            lengths = [len(word.title()) for word in text.split()]
        with timed("time.sleep"):
            time.sleep(0.002)
        return len(lengths)

    with server:
        train_on(run, read, 280, workers)


@case("lines")
def blocking_reads(run):
    blocking(run, workers=0)


@case("lines")
def blocking_reads_in_a_worker(run):
    blocking(run, workers=1)


def cheap_call(run, workers):
    """A sampling thread gets the GIL only at the cheap calls, and so blames them."""
    timed = run.timers.block

    def read(index):
        with timed("first loop"):
            total = 0
            for number in range(50_000):
                total += number % 3
        with timed("os.stat"):
            size = os.stat(__file__).st_size
        with timed("second loop"):
            for number in range(25_000):
                total += number % 5
        with timed("torch.zeros"):
            sample = torch.zeros(4)
        return sample, total + size

    train_on(run, read, 400, workers)


@case("lines")
def cheap_call_after_loop(run):
    cheap_call(run, workers=0)


@case("lines")
def cheap_call_in_workers(run):
    cheap_call(run, workers=2)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, run, count, transform):
        self.path, self.count = samples.jpeg_file(run, 500, 375), count
        self.timed, self.transform = run.timers.block, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with self.timed(DECODING):
            image = Image.open(self.path).convert("RGB")
        return self.transform(image)


def train_on_pictures(run, dataset, steps, workers=1):
    random.seed(0)
    run.timers.add_to(steps)
    run.train(torch.utils.data.DataLoader(dataset, 4, num_workers=workers), step=2, epochs=1)


def imagenet_steps(library):
    return [
        library.RandomResizedCrop(224),
        library.RandomHorizontalFlip(),
        library.ColorJitter(0.4, 0.4, 0.4),
    ]


@case("transforms", needs=("torchvision",))
def torchvision_v1_compose(run):
    from torchvision import transforms as v1

    steps = [*imagenet_steps(v1), v1.ToTensor(), v1.Normalize([0.45] * 3, [0.225] * 3)]
    train_on_pictures(run, Pictures(run, 320, v1.Compose(steps)), steps)


@case("transforms", needs=("torchvision.transforms.v2",))
def torchvision_v2_compose(run):
    from torchvision.transforms import v2

    steps = [v2.ToImage(), *imagenet_steps(v2), v2.ToDtype(torch.float32, scale=True)]
    steps.append(v2.GaussianBlur(5))
    train_on_pictures(run, Pictures(run, 280, v2.Compose(steps)), steps, workers=0)


@case("transforms", needs=("albumentations",))
def albumentations_compose(run):
    import albumentations as alb
    import cv2

    class Arrays(Pictures):
        def __getitem__(self, index):
            with self.timed(DECODING):
                image = cv2.imread(str(self.path))
            return self.transform(image=image)["image"]

    cv2.setNumThreads(0)
    steps = [alb.Rotate(30, p=1), alb.Resize(256, 256), alb.HueSaturationValue(p=1)]
    steps += [alb.GaussNoise(p=0.5), alb.Normalize()]
    train_on_pictures(run, Arrays(run, 240, alb.Compose(steps, seed=0)), steps)


@case("transforms", needs=("timm.data",))
def timm_create_transform(run):
    from timm.data import create_transform

    transform = create_transform(224, is_training=True, auto_augment="rand-m9", re_prob=0.25)
    train_on_pictures(run, Pictures(run, 320, transform), transform.transforms)


class Spectrogram(torch.nn.Module):
    def forward(self, sound):
        return torch.stft(sound, 512, 128, window=torch.hann_window(512), return_complex=True).abs()


@case("transforms")
def sequential_of_modules(run):
    steps = [Spectrogram(), torch.nn.Conv1d(257, 128, 5), torch.nn.GELU(), torch.nn.Dropout(0.1)]
    transform, sound = torch.nn.Sequential(*steps).requires_grad_(False), torch.rand(80_000)
    dataset = samples.Samples(220, lambda index: transform(sound))
    train_on_pictures(run, dataset, steps)


class Shrink:
    def __call__(self, image):
        return image.resize((192, 192))


class Sharpen:
    def __call__(self, image):
        return image.filter(ImageFilter.SHARPEN)


class Speckle:
    def __call__(self, image):
        pixels = np.array(image)
        for _ in range(1500):
            pixels[random.randrange(192), random.randrange(192)] = 0
        return pixels


class Chain:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, image):
        for step in self.steps:
            image = step(image)
        return image


@case("transforms")
def own_transform_classes(run):
    steps = [Shrink(), Sharpen(), Speckle()]
    train_on_pictures(run, Pictures(run, 360, Chain(steps)), steps, workers=2)
