"""Generated pictures, videos and text for the cases, and a dataset class to read them with."""

import io
import os
import random
import string

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

VIDEO_FRAMES = 120


class Samples(torch.utils.data.Dataset):
    """A map-style dataset whose `__getitem__` is the given function."""

    def __init__(self, length, read):
        self._length, self._read = length, read

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return self._read(index)


def loader_of(read, steps, batch_size, **options):
    """Return a DataLoader of this many batches. By default it has a worker for each core."""
    return DataLoader(Samples(steps * batch_size, read), batch_size, **{"num_workers": 2} | options)


def photo(width, height):
    """Return smooth shapes with grain, which compress about as well as a photograph."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(0, 240, (24, 32, 3), np.uint8))
    shapes = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(shapes + rng.integers(0, 12, (height, width, 1), np.uint8))


def jpeg_bytes(width, height):
    photo(width, height).save(content := io.BytesIO(), "JPEG", quality=88)
    return content.getvalue()


def jpeg_file(run, width, height):
    name = f"{width}x{height}.jpg"
    return run.made_once(name, lambda path: path.write_bytes(jpeg_bytes(width, height)))


def image_folder(run, count, width, height):
    """Return a folder of two classes. Its files are links to one JPEG, which is quick to write."""

    def write(folder):
        for number in range(count):
            path = folder / ("cat", "dog")[number % 2] / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(jpeg_file(run, width, height), path)

    return run.made_once("images", write)


def video_frames(width, height):
    """Return a pan across a photo, as uint8 of shape (frames, height, width, 3)."""
    wide = np.asarray(photo(width + VIDEO_FRAMES, height))
    return np.stack([wide[:, start : start + width] for start in range(VIDEO_FRAMES)])


def video_file(run, width, height):
    """Return an H.264 file with one key frame, as encoders make of a few seconds by default."""
    import av

    def write(path):
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
            stream.width, stream.height = width, height
            for pixels in video_frames(width, height):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())

    return run.made_once("video.mp4", write)


def vocabulary(size=2000):
    rng = random.Random(0)
    words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(size))
    return {word: number for number, word in enumerate(dict.fromkeys(words))}


def document(words, seed=0):
    return " ".join(random.Random(seed).choices(list(vocabulary()), k=words))
