"""Loops whose loaders keep up. Most have something that would be a cause if the step waited."""

import gc
import re

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.accuracy import samples
from benchmarks.accuracy.cases.causes import annotations, object_store, pyav_clips, thumbnail
from benchmarks.accuracy.cases.gpu import asynchronous_step
from benchmarks.accuracy.cases.ranks import meeting_step
from benchmarks.accuracy.loop import case, sleep_ms
from benchmarks.accuracy.samples import loader_of


@case()
def fed_tensors_without_workers(run):
    dataset = TensorDataset(torch.rand(400, 32), torch.arange(400))
    run.train(DataLoader(dataset, 16, shuffle=True), step=40)


@case()
def fed_large_photos(run):
    path = samples.jpeg_file(run, 2400, 1600)
    run.train(loader_of(lambda index: thumbnail(path, 224), 24, 1), step=100, epochs=1)


@case()
def fed_from_object_store(run):
    with object_store(samples.jpeg_bytes(96, 96), lambda key: 0.02) as download:
        loader = loader_of(lambda index: thumbnail(download(index)), 70, 4, num_workers=6)
        run.train(loader, step=30, epochs=1)


@case(needs=("av",))
def fed_video(run):
    read = pyav_clips(samples.video_file(run, 160, 128), 4)
    run.train(loader_of(read, 45, 2), step=45, epochs=1)


@case(needs=("datasets",))
def fed_hugging_face_rows(run):
    import datasets

    rows = datasets.Dataset.from_dict({"input_ids": np.arange(480 * 512).reshape(480, 512)})

    def collate(batch):
        return torch.tensor([row["input_ids"] for row in batch])

    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": collate}
    run.train(DataLoader(rows, 16, shuffle=True, **options), step=35)


@case()
def fed_text_stream(run):
    words, text = samples.vocabulary(), samples.document(2048)

    class Stream(IterableDataset):
        def __iter__(self):
            for _ in range(320):
                yield torch.tensor([words[piece] for piece in re.findall(r"\w+", text)])

    run.train(DataLoader(Stream(), 8, num_workers=2), step=25, epochs=1)


@case(uses_gpu=True)
def fed_behind_the_gpu(run):
    """The host spends a third of its time in the loader, but the GPU never runs out of work."""
    path = samples.jpeg_file(run, 320, 240)
    loader = loader_of(lambda index: thumbnail(path), 50, 8, num_workers=0)
    run.train(loader, asynchronous_step(run, 40), epochs=1)


@case(ranks=2)
def fed_uneven_ranks(run):
    """One rank's pictures take several times as long, but both ranks keep up."""
    path = samples.jpeg_file(run, *((400, 300) if run.rank else (96, 96)))
    loader = loader_of(lambda index: thumbnail(path), 60, 4, num_workers=1)
    run.train(loader, meeting_step(35), epochs=1)


@case()
def fed_with_checkpoint(run):
    """The loop stops for a while, but not for its loader. The workers restart once."""
    path = samples.jpeg_file(run, 96, 96)
    loader = loader_of(lambda index: thumbnail(path), 40, 4, num_workers=1)
    run.train(loader, lambda: sleep_ms(800 if run.step == 55 else 35))


@case()
def fed_despite_collections(run):
    """A deep prefetch queue hides the samples that collect garbage."""
    gc.freeze()  # or each pass would walk torch's own objects, which no queue could hide
    rows, path = annotations(10_000), samples.jpeg_file(run, 96, 96)

    def read(index):
        if index % 100 == 99:
            gc.collect()
        return thumbnail(path), rows[index]["id"]

    run.train(loader_of(read, 75, 4, prefetch_factor=8), step=30, epochs=1)
