"""Loops with a fault that spoils a model. Each names the kind of finding that watch must report.

`samples_differ` has no loop, because only the audit compares two loaders.
"""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
    random_split,
)

from benchmarks.accuracy.loop import case, sleep_ms
from benchmarks.accuracy.training import (
    BATCH,
    CLASSES,
    IGNORED,
    MEAN,
    STD,
    TRAIN,
    VALIDATION,
    PictureFiles,
    Pictures,
    Rows,
    augment,
    centre_crop,
    fit,
    loader,
    loaders,
    normalise,
    picture,
    picture_files,
    picture_shards,
    picture_splits,
    power_spectrum,
    prepare,
    random_crop,
    row_splits,
    step,
    tokens,
    waveform,
)


@case("split_overlap")
def overlapping_subsets(run):
    """The slice for validation begins too early, so half of it is trained on."""
    dataset, start = Pictures(prepare), TRAIN - VALIDATION // 2
    fit(*loaders(Subset(dataset, range(TRAIN)), Subset(dataset, range(start, start + VALIDATION))))


@case("split_overlap")
def lists_name_the_same_files(run):
    """A quarter of the validation list is in the training list, at other positions."""
    paths = picture_files(run.folder)
    held_out = paths[TRAIN : TRAIN + 48] + paths[100:116]
    fit(*loaders(PictureFiles(paths[:TRAIN], augment), PictureFiles(held_out, prepare)))


@case("split_overlap", ranks=2)
def split_differs_by_rank(run):
    torch.manual_seed(42 + run.rank)
    train, held_out = random_split(
        Pictures(prepare, 2 * TRAIN + VALIDATION), [2 * TRAIN, VALIDATION]
    )
    sampler = DistributedSampler(train)
    validation = loader(held_out, sampler=DistributedSampler(held_out, shuffle=False))
    fit(loader(train, sampler=sampler), validation, before_epoch=sampler.set_epoch)


@case("split_overlap")
def split_drawn_twice(run):
    """Each transform has its own copy of the dataset, and each copy its own `random_split`."""
    paths = picture_files(run.folder)
    train, _ = random_split(PictureFiles(paths, augment), [TRAIN, VALIDATION])
    _, held_out = random_split(PictureFiles(paths, prepare), [TRAIN, VALIDATION])
    fit(*loaders(train, held_out))


@case("random_validation", needs=("torchvision",))
def subsets_share_a_transform(run):
    from torchvision import datasets, transforms

    picture_files(run.folder)
    last = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    train, held_out = random_split(datasets.ImageFolder(run.folder), [TRAIN, VALIDATION])
    held_out.dataset.transform = transforms.Compose([transforms.CenterCrop(32), *last])
    train.dataset.transform = transforms.Compose([transforms.RandomResizedCrop(32), *last])
    fit(*loaders(train, held_out))


@case("random_validation")
def validation_cuts_random_clips(run):
    def read(number):
        start = np.random.randint(2000)
        return {"audio": waveform(number)[start : start + 2000], "label": number % CLASSES}

    fit(*loaders(*row_splits(read)))


@case("not_finite")
def feature_without_variance(run):
    """Standardising a constant column divides zero by zero."""
    features = torch.randn(TRAIN + VALIDATION, 12)
    features[:, 7] = 1
    features = (features - features.mean(0)) / features.std(0)
    dataset = TensorDataset(features, torch.arange(len(features)) % CLASSES)
    fit(*loaders(*random_split(dataset, [TRAIN, VALIDATION]), num_workers=0))


@case("not_finite")
def logarithm_of_silence(run):
    """One clip in eight is short, and is padded with zeros."""

    def read(number):
        sound = waveform(number, 3000 if number % 8 == 5 else 4000)
        return power_spectrum(pad(sound, (0, 4000 - len(sound)))).log(), number % CLASSES

    fit(*loaders(*row_splits(read)))


@case("not_finite")
def a_few_targets_are_missing(run):
    """Three rows in a hundred had an empty cell."""

    def read(number):
        features = np.random.default_rng(number).standard_normal(12, np.float32)
        return {"features": features, "price": np.nan if number % 33 == 20 else features.sum()}

    fit(*loaders(*row_splits(read)))


def fit_pictures(convert):
    """Train and validate on crops that this function converts from uint8."""
    splits = picture_splits(lambda x: convert(random_crop(x)), lambda x: convert(centre_crop(x)))
    fit(*loaders(*splits))


@case("value_range")
def divided_by_255_twice(run):
    fit_pictures(lambda pixels: pixels / 255 / 255)


@case("value_range")
def normalised_then_divided(run):
    """The transform normalises, and the dataset still divides by 255."""
    fit_pictures(lambda pixels: normalise(pixels / 255) / 255)


@case("value_range")
def normalised_twice(run):
    fit_pictures(lambda pixels: normalise(normalise(pixels / 255)))


@case("value_range")
def normalised_from_0_to_255(run):
    fit_pictures(lambda pixels: normalise(pixels.float()))


@case("value_range")
def pictures_rounded_to_black(run):
    fit_pictures(lambda pixels: (pixels / 255).to(torch.uint8))


@case("value_range")
def validation_is_not_scaled(run):
    fit(*loaders(*picture_splits(augment, lambda image: centre_crop(image).float())))


@case("bad_labels")
def answers_are_cut_off(run):
    """Every prompt is longer than the limit, so no label is left."""

    def read(number):
        prompt, answer = tokens(number, 70, 90), tokens(number + 1000, 10, 20)
        ids = torch.cat([prompt, answer])[:64]
        labels = torch.cat([torch.full_like(prompt, IGNORED), answer])[:64]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    fit(*loaders(*row_splits(read)))


@case("bad_labels", needs=("torchvision",))
def image_folder_one_level_up(run):
    """The root holds only the folder `train`, which becomes the only class."""
    from torchvision.datasets import ImageFolder

    picture_files(run.folder / "train", TRAIN)
    fit(loader(ImageFolder(run.folder, augment), shuffle=True))


@case("bad_labels")
def split_of_a_sorted_list(run):
    """The files are sorted by class, so the last class is only ever validated on."""
    paths = sorted(picture_files(run.folder, TRAIN))
    cut = TRAIN - TRAIN // CLASSES
    fit(*loaders(PictureFiles(paths[:cut], augment), PictureFiles(paths[cut:], prepare)))


@case("wasted_padding")
def padded_to_the_model_limit(run):
    def read(number):
        ids = tokens(number, 20, 120)
        ids = pad(ids, (0, 512 - len(ids)))
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": number % CLASSES}

    fit(*loaders(*row_splits(read)))


@case("wasted_padding")
def padded_to_a_long_outlier(run):
    """Each batch is padded on the left to its longest text, and one text in six is very long."""

    def read(number):
        return tokens(number, 20, 60) if number % 6 else tokens(number, 400, 500)

    def collate(texts):
        ids = pad_sequence([text.flip(0) for text in texts], batch_first=True).flip(1)
        labels = ids.masked_fill(ids == 0, IGNORED)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}

    fit(*loaders(*row_splits(read), collate_fn=collate))


class Records(Dataset):
    """Rows of a binary file that is opened once, before the workers are forked."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return TRAIN

    def __getitem__(self, index):
        self.file.seek(index * 256)
        sleep_ms(1)  # as on a network file system
        return np.frombuffer(self.file.read(256), np.float32).copy()


@case("wrong_sample")
def workers_share_a_file_offset(run):
    torch.randn(2 * TRAIN, 64).numpy().tofile(path := run.folder / "records.bin")
    with path.open("rb", buffering=0) as file:
        fit(loader(Records(file), shuffle=True))


class ScaledInPlace(Dataset):
    """Divides a view of its array, so each read changes the stored row."""

    def __init__(self):
        self.rows = np.random.default_rng(0).normal(0, 4, (TRAIN, 32)).astype(np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        row /= 2
        return row, index % CLASSES


@case("wrong_sample")
def rows_scaled_in_place(run):
    fit(loader(ScaledInPlace(), shuffle=True, persistent_workers=True), epochs=3)


@case("wrong_sample")
def boxes_converted_in_place(run):
    """The stored annotation is turned from a size into corners again at every read."""

    def read(annotation):
        box = annotation["box"]
        box[2] += box[0]
        box[3] += box[1]
        return augment(picture(annotation["id"])), torch.tensor(box)

    annotations = [{"id": n, "box": [1.0 + n % 9, 1.0 + n % 7, 12.0, 14.0]} for n in range(TRAIN)]
    fit(loader(Rows(annotations, read), shuffle=True, num_workers=0))


class Curriculum(Pictures):
    """Pictures that get more noise in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        pixels, label = super().__getitem__(index)
        return pixels + 0.1 * self.epoch * torch.randn_like(pixels), label


@case("stale_epoch")
def workers_miss_set_epoch(run):
    dataset = Curriculum(augment, TRAIN)
    train = loader(dataset, shuffle=True, persistent_workers=True)
    fit(train, epochs=3, before_epoch=dataset.set_epoch)


class ShuffledStream(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker, order = get_worker_info(), np.random.default_rng(self.epoch).permutation(TRAIN)
        for number in order[worker.id :: worker.num_workers]:
            yield {"input_ids": tokens(number, 64, 64)}


@case("stale_epoch")
def stream_misses_set_epoch(run):
    stream = ShuffledStream()
    fit(loader(stream, persistent_workers=True), epochs=3, before_epoch=stream.set_epoch)


@case("stale_epoch")
def workers_miss_a_new_transform(run):
    """The script turns augmentation off for its last epochs."""
    train, held_out = picture_splits()

    def before_epoch(epoch):
        if epoch == 1:
            train.transform = prepare

    fit(*loaders(train, held_out, persistent_workers=True), epochs=3, before_epoch=before_epoch)


@case("replayed_batches")
def new_iterator_at_each_step(run):
    train = loader(Pictures(augment, TRAIN), num_workers=0)
    for _ in range(40):
        step(next(iter(train)))


@case("replayed_batches")
def loader_in_itertools_cycle(run):
    """`cycle` keeps the first epoch's batches, so nothing is shuffled or augmented again."""
    batches = itertools.cycle(loader(Pictures(augment, TRAIN), shuffle=True))
    for _ in range(3 * TRAIN // BATCH):
        step(next(batches))


@case("replayed_batches")
def labelled_set_is_cycled(run):
    """Semi-supervised training pairs a small labelled set with a large unlabelled one."""
    labelled = loader(Pictures(augment, 64), shuffle=True)
    unlabelled = loader(Pictures(augment, 640, first=64), shuffle=True)
    for pair in zip(itertools.cycle(labelled), unlabelled):
        step(pair)


@case("memory_growth")
def reader_keeps_every_frame(run):
    """Each worker leaks 0.5 MB for each sample, and 190 MB in all."""
    frames = []

    def read(number):
        frames.append(np.ones(500_000, np.uint8))
        return augment(picture(number)), number % CLASSES

    fit(loader(Rows(range(TRAIN), read), shuffle=True, persistent_workers=True), epochs=3)


@case("memory_growth")
def list_of_a_million_dicts(run):
    """Reading a Python object writes its reference count, so each worker copies the pages."""
    rows = [{"path": f"train/{n:08}.jpg", "label": n % CLASSES} for n in range(1_000_000)]

    def read(row):
        return int(Path(row["path"]).stem), row["label"]

    for batch in itertools.islice(loader(Rows(rows, read), batch_size=1024, shuffle=True), 60):
        step(batch)


class UnshardedStream(IterableDataset):
    """Every worker gives the whole stream, with its own augmentation."""

    def __iter__(self):
        for number in range(TRAIN // 2):
            yield {"image": augment(picture(number)), "caption": f"Photograph number {number}"}


@case("duplicated")
def augmented_stream_not_sharded(run):
    fit(loader(UnshardedStream()))


@case("duplicated", needs=("webdataset",))
def shards_not_split_by_worker(run):
    """The pipeline lacks `split_by_worker`, and only webdataset's keys tell its samples apart."""
    import webdataset as wds

    pipeline = wds.DataPipeline(
        wds.SimpleShardList(picture_shards(run.folder, 4)),
        wds.tarfile_to_samples(),
        wds.shuffle(32),
        wds.decode("pil"),
        wds.to_tuple("jpg", "cls"),
        wds.map_tuple(augment, int),
    )
    fit(loader(pipeline))
