"""Other libraries' own loaders and trainers, on tiny generated data."""

import io
import tarfile

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.accuracy.loop import BATCH_SIZE, case, sleep_ms

STEPS = 24  # in an epoch
STEP_MS = 20
READ_MS = 40  # for a batch, in the one worker, to which the library's own work adds a little
WORKER = {"num_workers": 1, "persistent_workers": True}


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def write_images(folder, classes=("cat", "dog")):
    for number in range(STEPS * BATCH_SIZE):
        path = folder / classes[number % len(classes)] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(number))
    return folder


def slowly(value):
    """A transform that stands for slow storage."""
    sleep_ms(READ_MS / BATCH_SIZE)
    return value


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS * BATCH_SIZE

    def __getitem__(self, index):
        tokens = torch.arange(index, index + 8)
        return slowly({"input_ids": tokens, "labels": tokens})


class SleepingModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        sleep_ms(STEP_MS)
        return {"loss": (self.weight * input_ids - labels).mean()}


@case(0.51, needs=("torchvision",))
def torchvision(run):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    to_float = v2.ToDtype(torch.float32, scale=True)
    transform = v2.Compose([slowly, v2.RandomResizedCrop(32), v2.ToImage(), to_float])
    dataset = ImageFolder(write_images(run.folder), transform)
    run.train(run.switch(DataLoader(dataset, BATCH_SIZE, shuffle=True, **WORKER)), STEP_MS)


@case(0.51, needs=("timm.data",))
def timm(run):
    """timm's `PrefetchLoader` reads one batch ahead of the loop."""
    from timm.data import create_dataset, create_loader

    dataset = create_dataset("", str(write_images(run.folder)), target_transform=slowly)
    options = {"is_training": True, "device": torch.device("cpu"), **WORKER}
    run.train(run.switch(create_loader(dataset, (3, 32, 32), BATCH_SIZE, **options)), STEP_MS)


@case(0.52, needs=("webdataset",))
def webdataset(run):
    import webdataset as wds

    shard = run.folder / "shard.tar"
    with tarfile.open(shard, "w") as archive:
        for number in range(STEPS * BATCH_SIZE):
            for suffix, content in (("jpg", jpeg(number)), ("cls", b"%d" % (number % 2))):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    samples = wds.WebDataset(str(shard), shardshuffle=False).shuffle(8).decode("rgb8")
    batches = samples.to_tuple("jpg", "cls").map(slowly).batched(BATCH_SIZE)
    run.train(run.switch(wds.WebLoader(batches, batch_size=None, **WORKER), STEPS), STEP_MS)


@case(0.5, needs=("accelerate",))
def accelerate(run):
    """accelerate's wrapper reads one batch ahead, and the first step stands for compiling."""
    from accelerate import Accelerator

    loader = DataLoader(Tokens(), BATCH_SIZE, shuffle=True, **WORKER)
    loader = run.switch(Accelerator(cpu=True).prepare(loader))
    run.train(loader, lambda: sleep_ms(STEP_MS if run.step else 700))


@case(0.46, needs=("transformers.trainer",))
def transformers(run):
    import transformers as hf

    class Trainer(hf.Trainer):
        def get_train_dataloader(self):
            loader = super().get_train_dataloader()
            return DataLoader(run.switch(loader), batch_size=None) if run.is_free else loader

    class Clock(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            run.begin()

        def on_step_end(self, *_, **__):
            run.end_step()

    arguments = hf.TrainingArguments(
        str(run.folder),
        num_train_epochs=2,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(SleepingModel(), arguments, train_dataset=Tokens(), callbacks=[Clock()]).train()


@case(0.47, needs=("lightning", "torch._dynamo"))
def lightning(run):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = SleepingModel()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

        def training_step(self, batch):
            return self.model(**batch)

        def on_train_start(self):
            run.begin()

        def on_train_batch_end(self, *_):
            run.end_step()

    loader = DataLoader(Tokens(), BATCH_SIZE, shuffle=True, **WORKER)
    if run.is_free:  # Lightning would take a plain list for a list of loaders
        loader = DataLoader(run.switch(loader), batch_size=None)
    pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(Module(), loader)


@case(0.57, needs=("ultralytics.data",))
def ultralytics(run):
    """YOLO's loader makes one endless iterator when it is built, and cuts that into epochs.

    Its trainer is not used: `check_det_dataset` downloads a font, even with YOLO_OFFLINE set.
    """
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    images = write_images(run.folder / "images", classes=["train"]) / "train"
    (labels := run.folder / "labels" / "train").mkdir(parents=True)
    for path in images.iterdir():
        (labels / f"{path.stem}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    data = {"names": {0: "thing"}, "nc": 1, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), str(images), BATCH_SIZE, data)
    dataset.transforms.append(slowly)
    run.train(run.switch(build_dataloader(dataset, BATCH_SIZE, workers=1)), STEP_MS)
