"""Correct loops that look like faulty ones. Watch must fail none, and should warn of none."""

import itertools
import os
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    DistributedSampler,
    Subset,
    TensorDataset,
    get_worker_info,
    random_split,
)

from benchmarks.accuracy.loop import case, sleep_ms
from benchmarks.accuracy.samples import document, vocabulary
from benchmarks.accuracy.training import (
    BATCH,
    CLASSES,
    IGNORED,
    MEAN,
    STD,
    STEP_MS,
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
    validate,
    waveform,
)


@case()
def raw_uint8_pictures(run):
    """The pictures have their channels last, as they were decoded."""
    fit(
        *loaders(
            *picture_splits(lambda x: random_crop(x).permute(1, 2, 0), lambda x: x[4:36, 4:36])
        )
    )


@case()
def model_normalises_on_the_gpu(run):
    """The loader gives float32 from 0 to 255, as detectron2's and Keras's models expect."""
    fit(
        *loaders(
            *picture_splits(lambda x: random_crop(x).float(), lambda x: centre_crop(x).float())
        )
    )


@case()
def sparse_masks(run):
    """Four masks in five are empty, and a lesion covers under 1% of the others."""

    def read(number):
        mask = torch.zeros(1, 32, 32)
        if number % 5 == 0:
            mask[0, number % 29 : number % 29 + 3, 8:11] = 1
        return {"image": prepare(picture(number)), "mask": mask, "label": mask[0].long()}

    fit(*loaders(*row_splits(read)))


@case()
def scans_in_hounsfield_units(run):
    def read(number):
        scan = torch.from_numpy(picture(number)[None, ..., 0]) * 10.0 - 1000
        return {"image": scan, "label": number % 2}

    fit(*loaders(*row_splits(read)))


@case()
def regression_targets(run):
    """The prices are whole numbers, and validation has prices that training never has."""
    features = torch.randn(TRAIN + VALIDATION, 12) * torch.logspace(-3, 4, 12)
    prices = (torch.randn(len(features)) * 0.5 + 12).exp().long()
    splits = random_split(TensorDataset(features, prices), [TRAIN, VALIDATION])
    fit(*loaders(*splits, num_workers=0))


@case()
def rare_positives(run):
    """One sample in 50 is a fraud, so most batches have only one class."""

    def read(number):
        return np.random.default_rng(number).standard_normal(30, np.float32), int(number % 50 == 7)

    fit(*loaders(*row_splits(read)))


@case()
def quiet_audio(run):
    def read(number):
        sound = waveform(number, 3000 + number * 37 % 1000) / 100
        return pad(sound, (0, 4000 - len(sound)))[None], number % CLASSES

    fit(*loaders(*row_splits(read)))


@case()
def spectrograms_in_decibels(run):
    """They have the shape of a grey picture, and values from -100 to 20."""

    def read(number):
        return 10 * power_spectrum(waveform(number)).clamp(1e-10).log10()[None], number % CLASSES

    fit(*loaders(*row_splits(read)))


@case()
def masked_prompts(run):
    """Over 90% of the labels are masked, and all samples begin with the same system prompt."""

    def read(number):
        prompt = torch.cat([tokens(9999, 40, 40), tokens(number, 50, 80)])
        answer = tokens(number + 1000, 2, 10)
        return torch.cat([prompt, answer]), torch.cat([torch.full_like(prompt, IGNORED), answer])

    def collate(samples):
        texts, answers = zip(*samples, strict=True)
        ids, labels = pad_sequence(texts, True), pad_sequence(answers, True, IGNORED)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    fit(*loaders(*row_splits(read), collate_fn=collate))


@case()
def packed_tokens(run):
    """The attention mask is causal and keeps documents apart, so its zeros are not padding."""
    mask = torch.block_diag(*[torch.ones(16, 16)] * 4).tril().bool()[None]

    def read(number):
        ids = tokens(number, 64, 64)
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}

    fit(*loaders(*row_splits(read)))


@case()
def detection_boxes(run):
    """As in torchvision's tutorial, there is one class of object. Some pictures have none."""

    def read(number):
        count = number % 4
        corners = torch.from_numpy(np.random.default_rng(number).uniform(0, 20, (count, 2))).float()
        target = {
            "boxes": torch.cat([corners, corners + 12], 1),
            "labels": torch.ones(count, dtype=torch.int64),
            "iscrowd": torch.zeros(count, dtype=torch.int64),
            "image_id": number,
        }
        return torch.from_numpy(picture(number, 40 + number % 9)).permute(2, 0, 1) / 255, target

    fit(*loaders(*row_splits(read), collate_fn=lambda batch: tuple(zip(*batch, strict=True))))


@case()
def ten_crops_at_test_time(run):
    def ten_crops(image):
        shifts = (0, 0), (4, 4), (4, -4), (-4, 4), (-4, -4)
        crops = torch.stack([prepare(np.roll(image, shift, (0, 1))) for shift in shifts])
        return torch.cat([crops, crops.flip(3)])

    fit(*loaders(*picture_splits(augment, ten_crops)))


@case()
def a_test_pass_for_each_flip(run):
    """Each pass over the validation set has another fixed transform, and new workers."""
    train, validation = loaders(*picture_splits())
    fit(train)
    for axes in (), (1,), (0,):
        validation.dataset.transform = lambda image, axes=axes: prepare(np.flip(image, axes))
        validate(validation)


@case(needs=("timm.data",))
def repeated_augmentation(run):
    """DeiT's sampler gives a third of the pictures three times each."""
    from timm.data.distributed_sampler import RepeatAugSampler

    train, held_out = picture_splits()
    sampler = RepeatAugSampler(train, num_replicas=1, rank=0)
    fit(loader(train, sampler=sampler), loader(held_out), before_epoch=sampler.set_epoch)


@case(needs=("webdataset",))
def resampled_shards(run):
    """Each worker draws shards with replacement, as in open_clip."""
    import webdataset as wds

    stream = wds.WebDataset(picture_shards(run.folder), resampled=True, shardshuffle=False)
    stream = stream.shuffle(32).decode("pil").to_tuple("jpg", "cls").map_tuple(augment, int)
    fit(wds.WebLoader(stream.batched(BATCH).with_epoch(8), batch_size=None, num_workers=2))


@case()
def k_fold(run):
    """Each fold trains a new model, on samples that other folds validate on."""
    augmented, plain = Pictures(augment, 192), Pictures(prepare, 192)
    folds = torch.randperm(192).view(3, -1).tolist()
    for held_out in folds:
        rest = [index for fold in folds if fold is not held_out for index in fold]
        fit(*loaders(Subset(augmented, rest), Subset(plain, held_out)))


@case()
def two_views_of_one_folder(run):
    """Both datasets list every file, and samplers give each its own part."""
    paths = picture_files(run.folder)
    order = torch.randperm(len(paths)).tolist()
    sampler = torch.utils.data.SubsetRandomSampler(order[:TRAIN])
    train = loader(PictureFiles(paths, augment), sampler=sampler)
    fit(train, loader(PictureFiles(paths, prepare), sampler=order[TRAIN:]))


@case()
def accuracy_on_the_training_set(run):
    """The script evaluates on its training set too, to see whether the model overfits."""
    train, validation = loaders(*picture_splits())
    for _ in range(2):
        fit(train, validation, epochs=1)
        validate(train)


class CachedFiles(PictureFiles):
    """Keeps each picture once it is decoded, so the dataset changes as it is read."""

    def __init__(self, paths, transform):
        super().__init__(paths, transform)
        self.cache, self.hits = {}, 0

    def __getitem__(self, index):
        if index in self.cache:
            self.hits += 1
        else:
            self.cache[index] = np.array(Image.open(self.paths[index]))
        return self.transform(self.cache[index]), index % CLASSES


@case()
def cache_of_decoded_pictures(run):
    paths = picture_files(run.folder)
    splits = CachedFiles(paths[:TRAIN], augment), CachedFiles(paths[TRAIN:], prepare)
    fit(*loaders(*splits, persistent_workers=True), epochs=3)


@case()
def shared_file_read_by_position(run):
    """The workers share a file descriptor, and `pread` does not use its offset."""
    torch.randn(TRAIN + VALIDATION, 64).numpy().tofile(path := run.folder / "records.bin")
    with path.open("rb") as file:

        def read(number):
            return np.frombuffer(os.pread(file.fileno(), 256, 256 * number), np.float32).copy()

        fit(*loaders(*row_splits(read)))


class SharedEpoch(Pictures):
    """Keeps its epoch in shared memory, where persistent workers see it."""

    def __init__(self):
        super().__init__(augment, TRAIN)
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __getitem__(self, index):
        pixels, label = super().__getitem__(index)
        return pixels * (1 - 0.05 * self.epoch), label


@case()
def epoch_in_shared_memory(run):
    dataset = SharedEpoch()
    train = loader(dataset, shuffle=True, persistent_workers=True)
    fit(train, epochs=3, before_epoch=dataset.set_epoch)


@case()
def training_by_steps(run):
    """The script looks at a batch first, and then starts the loader again whenever it ends."""
    train, validation = loaders(*picture_splits())
    next(iter(train))
    batches = itertools.chain.from_iterable(itertools.repeat(train))
    for number, batch in enumerate(itertools.islice(batches, 40), 1):
        step(batch)
        if number % 20 == 0:
            validate(validation)


@case(ranks=2)
def same_split_on_each_rank(run):
    torch.manual_seed(42 + run.rank)
    sizes, generator = [2 * TRAIN, VALIDATION], torch.Generator().manual_seed(0)
    train, held_out = random_split(Pictures(prepare, sum(sizes)), sizes, generator)
    sampler = DistributedSampler(train)
    validation = loader(held_out, sampler=DistributedSampler(held_out, shuffle=False))
    fit(loader(train, sampler=sampler), validation, before_epoch=sampler.set_epoch)


def write_splits(folder):
    picture_files(folder / "train", TRAIN)
    picture_files(folder / "val", VALIDATION, first=TRAIN)
    return folder / "train", folder / "val"


@case(needs=("torchvision",))
def torchvision_recipe(run):
    """MixUp makes the training labels soft, while those of validation stay whole numbers."""
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    strong = [v2.RandomResizedCrop(32), v2.TrivialAugmentWide(), *last, v2.RandomErasing(0.1)]
    train, held_out = write_splits(run.folder)
    mix = v2.MixUp(alpha=0.2, num_classes=CLASSES)

    def collate(samples):
        return mix(*torch.utils.data.default_collate(samples))

    train = loader(ImageFolder(train, v2.Compose(strong)), shuffle=True, collate_fn=collate)
    fit(train, loader(ImageFolder(held_out, v2.Compose([v2.CenterCrop(32), *last]))))


@case(needs=("timm.data",))
def timm_recipe(run):
    """The workers give uint8, which timm's `PrefetchLoader` normalises."""
    from timm.data import create_dataset, create_loader

    train, held_out = (create_dataset("", str(folder)) for folder in write_splits(run.folder))
    create = partial(create_loader, num_workers=2, device=torch.device("cpu"))
    strong = {"is_training": True, "auto_augment": "rand-m9-mstd0.5", "re_prob": 0.25}
    fit(create(train, (3, 32, 32), BATCH, **strong), create(held_out, (3, 32, 32), BATCH))


@case(needs=("ultralytics.data",))
def ultralytics_recipe(run):
    """Mosaics read other samples from a buffer, and the loaders never end.

    It has one worker, since several would truly share the random numbers of albumentations.
    """
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    write_splits(run.folder / "images")
    for path in (run.folder / "images").rglob("*.jpg"):
        labels = run.folder / "labels" / path.relative_to(run.folder / "images")
        labels.parent.mkdir(parents=True, exist_ok=True)
        labels.with_suffix(".txt").write_text(f"{int(path.stem) % 2} 0.5 0.5 0.4 0.4\n")
    settings = get_cfg(overrides={"imgsz": 64})
    data = {"names": {0: "cat", 1: "dog"}, "nc": 2, "channels": 3}

    def build(mode):
        folder = str(run.folder / "images" / mode)
        dataset = build_yolo_dataset(settings, folder, BATCH, data, mode, rect=mode == "val")
        return build_dataloader(dataset, BATCH, workers=1, shuffle=mode == "train")

    fit(build("train"), build("val"))


@case(needs=("albumentations",))
def albumentations_recipe(run):
    """Each worker seeds its pipeline, which has a random generator of its own."""
    import albumentations as A

    last = [A.Normalize(), A.ToTensorV2()]
    strong = A.Compose([A.RandomCrop(32, 32), A.HorizontalFlip(), A.ColorJitter(), *last])
    plain = A.Compose([A.CenterCrop(32, 32), *last])

    def read(pipeline, number):
        image = picture(number)
        return pipeline(image=image, mask=(image[..., 0] > 150).astype(np.uint8))

    def seed(_worker):
        strong.set_random_seed(get_worker_info().seed % 2**32)

    train = loader(Rows(range(TRAIN), partial(read, strong)), shuffle=True, worker_init_fn=seed)
    fit(train, loader(Rows(range(TRAIN, TRAIN + VALIDATION), partial(read, plain))))


@case(needs=("datasets", "transformers.data.data_collator", "tokenizers"))
def datasets_with_a_collator(run):
    """`train_test_split` gives two views of one Arrow table."""
    import datasets
    import tokenizers
    import transformers as hf

    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", *vocabulary()])}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")
    numbers, text = range(TRAIN + VALIDATION), document(20_000).split()
    texts = [" ".join(text[60 * number :][: 35 + number % 25]) for number in numbers]
    table = datasets.Dataset.from_dict({"text": texts, "label": [n % 2 for n in numbers]})
    table = table.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
    splits = table.train_test_split(VALIDATION, seed=0)
    fit(*loaders(splits["train"], splits["test"], collate_fn=hf.DataCollatorWithPadding(tokenizer)))


@case(needs=("webdataset",))
def webdataset_recipe(run):
    import webdataset as wds

    def build(stream, transform):
        samples = stream.decode("pil").to_tuple("jpg", "cls").map_tuple(transform, int)
        return wds.WebLoader(samples.batched(BATCH), batch_size=None, num_workers=2)

    train = wds.WebDataset(picture_shards(run.folder), shardshuffle=8).shuffle(64)
    held_out = wds.WebDataset(picture_shards(run.folder, 2, first=8), shardshuffle=False)
    fit(build(train, augment), build(held_out, prepare))


@case(needs=("lightning", "torch._dynamo"))
def lightning_recipe(run):
    """The trainer's sanity check reads two validation batches before training begins."""
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(3 * 32 * 32, CLASSES)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

        def training_step(self, batch):
            sleep_ms(STEP_MS)
            return torch.nn.functional.cross_entropy(self.model(batch[0].flatten(1)), batch[1])

        def validation_step(self, batch):
            self.model(batch[0].flatten(1))

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, **quiet)
    trainer.fit(Module(), *loaders(*picture_splits(), persistent_workers=True))
