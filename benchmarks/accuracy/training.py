"""The datasets, transforms and training loop that the `faulty` and `correct` cases share.

They are plain PyTorch, because importing torchvision takes longer than a case's whole loop.
"""

import io
import tarfile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.accuracy.loop import sleep_ms

TRAIN, VALIDATION = 256, 64  # samples
BATCH, CLASSES, STEP_MS = 16, 4, 25
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IGNORED = -100  # the label that the loss leaves out


def fit(train, validation=(), epochs=2, before_epoch=None):
    """Run the usual loop, which validates without gradients after each epoch."""
    for epoch in range(epochs):
        if before_epoch:
            before_epoch(epoch)
        for batch in train:
            step(batch)
        validate(validation)


def step(batch):
    sleep_ms(STEP_MS)
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(torch.zeros(1))


@torch.no_grad()
def validate(loader):
    for _batch in loader:
        sleep_ms(STEP_MS / 3)


def loader(dataset, **options):
    return DataLoader(dataset, **{"batch_size": BATCH, "num_workers": 2} | options)


def loaders(train, validation, **options):
    """Return a shuffled loader for training, and an ordered one for validation."""
    return loader(train, shuffle=True, **options), loader(validation, **options)


def picture(number, side=40):
    """Return uint8 of shape (side, side, 3): smooth shapes with grain, and new for each number."""
    rng = np.random.default_rng(number)
    coarse = Image.fromarray(rng.integers(0, rng.integers(160, 244), (5, 5, 3), np.uint8))
    shapes = np.asarray(coarse.resize((side, side), Image.Resampling.BILINEAR))
    return shapes + rng.integers(0, 12, (side, side, 1), np.uint8)


def picture_files(folder, count=TRAIN + VALIDATION, first=0):
    """Write JPEGs in a folder for each class, and return their paths."""
    paths = [folder / f"class{n % CLASSES}" / f"{n}.jpg" for n in range(first, first + count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(int(path.stem))).save(path)
    return paths


def picture_shards(folder, shards=8, first=0):
    """Write webdataset's tar files, of 32 pictures each, and return their paths."""
    paths = [str(folder / f"shard{first + number}.tar") for number in range(shards)]
    for shard, path in enumerate(paths, first):
        with tarfile.open(path, "w") as archive:
            for number in range(32 * shard, 32 * (shard + 1)):
                Image.fromarray(picture(number)).save(jpeg := io.BytesIO(), "JPEG")
                for suffix, content in (
                    ("jpg", jpeg.getvalue()),
                    ("cls", b"%d" % (number % CLASSES)),
                ):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return paths


def random_crop(image, side=32):
    """Crop and flip at random, and return uint8 of shape (3, side, side)."""
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    top, left = torch.randint(pixels.shape[1] - side + 1, (2,)).tolist()
    crop = pixels[:, top : top + side, left : left + side]
    return crop.flip(2) if torch.rand(()) < 0.5 else crop


def centre_crop(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[:, 4:36, 4:36]


def normalise(pixels):
    return (pixels - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)


def augment(image):
    return normalise(random_crop(image) / 255)


def prepare(image):
    return normalise(centre_crop(image) / 255)


class Pictures(Dataset):
    """Pictures in one array, as torchvision's CIFAR10 holds them."""

    def __init__(self, transform, count=TRAIN + VALIDATION, first=0):
        self.data = np.stack([picture(number) for number in range(first, first + count)])
        self.targets = [number % CLASSES for number in range(count)]
        self.transform = transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.transform(self.data[index]), self.targets[index]


def picture_splits(for_training=augment, for_validation=prepare):
    """Return two datasets that have no picture in common."""
    return Pictures(for_training, TRAIN), Pictures(for_validation, VALIDATION, first=TRAIN)


class PictureFiles(Dataset):
    """A list of files, each labelled by its folder."""

    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return self.transform(Image.open(path).convert("RGB")), int(path.parent.name[-1])


class Rows(Dataset):
    """The samples that a function makes from a list of rows."""

    def __init__(self, rows, read):
        self.rows, self.read = list(rows), read

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.read(self.rows[index])


def row_splits(read):
    """Return two datasets that give the function different numbers."""
    return Rows(range(TRAIN), read), Rows(range(TRAIN, TRAIN + VALIDATION), read)


def waveform(number, length=4000):
    """Return a tone with noise, as float32 between -1 and 1."""
    rng = np.random.default_rng(number)
    tone = rng.uniform(0.01, 0.3) * np.sin(np.arange(length) * rng.uniform(0.05, 0.5))
    return torch.from_numpy((tone + rng.normal(0, 0.003, length)).astype(np.float32))


def power_spectrum(sound):
    return torch.stft(sound, 126, 62, window=torch.hann_window(126), return_complex=True).abs() ** 2


def tokens(number, shortest, longest):
    """Return token ids with a natural skew. The id 0 is left for padding."""
    rng = np.random.default_rng(number)
    return torch.from_numpy(rng.zipf(1.2, rng.integers(shortest, longest + 1)) % 31_999 + 1)
