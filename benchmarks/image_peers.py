"""Other loaders of tar shards, each doing a random resized crop to 224² and a flip."""

import io
import random
import time
from functools import partial

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from harness.loading.media.view import View
from harness.system.resources import usable_cores

BATCH, SIZE, EPOCHS = 32, 224, 2


def warm_rate(epoch_of):
    """Return the images/s of whole epochs, after one that starts the workers and warms the caches.

    `epoch_of` takes an epoch's number, and yields its batches of images.
    """
    expected = EPOCHS * sum(map(len, epoch_of(0)))
    began = time.perf_counter()
    images = sum(len(batch) for epoch in range(EPOCHS) for batch in epoch_of(1 + epoch))
    assert images == expected
    return images / (time.perf_counter() - began)


def by_turboloader(tar):
    """Return the images/s of TurboLoader's fast path, which crops and flips in C++."""
    import turboloader

    loader = turboloader.DataLoader(
        str(tar),
        batch_size=BATCH,
        num_workers=usable_cores(),
        shuffle=True,
        image_size=SIZE,
        output_format="pytorch",
        antialias=True,
        train_aug=True,
    )

    def epoch_of(epoch):
        loader.set_epoch(epoch)
        for images, details in loader:
            assert not details["decode_failures"]
            yield images

    return warm_rate(epoch_of)


def crop_with_pillow(data, view, drafts):
    """Return a view of a JPEG. With `drafts`, it is decoded at the smallest scale that will do."""
    image = Image.open(io.BytesIO(data))
    width, height = image.size
    top, left, side, _ = view.box(height, width)
    if drafts:
        image.draft("RGB", (-(-width * SIZE // side), -(-height * SIZE // side)))
    top, left, side = (round(number * image.height / height) for number in (top, left, side))
    image = image.crop((left, top, min(left + side, image.width), min(top + side, image.height)))
    if image.mode != "RGB":
        image = image.convert("RGB")
    image = image.resize((SIZE, SIZE), Image.BILINEAR)
    return np.array(image.transpose(Image.FLIP_LEFT_RIGHT) if view.flip else image)


def _augmented(drafts, sample):
    area, flip = random.uniform(0.08, 1), random.random() < 0.5
    view = View(area=area, down=random.random(), across=random.random(), flip=flip)
    return crop_with_pillow(sample["jpg"], view, drafts), int(sample["cls"])


def by_webdataset(folder, drafts):
    """Return the images/s of webdataset, which shuffles, decodes and batches in its workers."""
    import webdataset

    urls = sorted(map(str, folder.glob("*.tar")))
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000)
    loader = DataLoader(
        samples.map(partial(_augmented, drafts)).batched(BATCH),
        batch_size=None,
        num_workers=usable_cores(),
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return warm_rate(lambda epoch: (images for images, _ in loader))
