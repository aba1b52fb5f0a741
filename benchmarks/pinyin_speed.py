"""Time making input-method samples from Chinese text, in batches of 1,024."""

import json
import os
import random
import re
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import torch
from pypinyin import lazy_pinyin
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.rig import DATA, Claim, alternate, ratio
from harness import open_loader
from harness.loading.data.pinyin_stream.files import json_lines
from harness.loading.data.pinyin_stream.vocabulary import load_vocabulary
from harness.system.processes import memory_bytes, process_tree
from harness.system.resources import usable_cores

BATCH = 1024
FIELDS = "input_ids", "token_type_ids", "attention_mask", "history", "labels"
PHRASE = re.compile("[\u4e00-\u9fff]+")


def corpus(megabytes, files=1):
    """Write a corpus that repeats generated text, or with HARNESS_SAMPLES real sentences."""
    real = os.environ.get("HARNESS_SAMPLES")
    folder = DATA / f"text-{megabytes}-{files}-{bool(real)}"
    if not folder.exists():
        text = json_lines(1500, 0)
        if real:
            with open(f"{real}/text/polyphones.sent", encoding="utf-8") as file:
                lines = file.read().replace("▁", "").splitlines()
            records = ({"content": "".join(lines[n : n + 10])} for n in range(0, len(lines), 10))
            text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        folder.mkdir(parents=True)
        for number in range(files):
            with (folder / f"{number}.jsonl").open("wb") as file:
                file.writelines(
                    [text.encode()] * -(-megabytes * 10**6 // files // len(text.encode()))
                )
    return folder


def texts_of(path):
    with path.open(encoding="utf-8") as file:
        yield from (json.loads(line)["content"] for line in file)


class PerSample(IterableDataset):
    """The baseline: each worker reads whole files, and makes tensors for each sample."""

    def __init__(self, folder):
        self.files, self.ids = sorted(folder.iterdir()), load_vocabulary(None, None).ids.tolist()

    def __iter__(self):
        worker = get_worker_info()
        for path in self.files[worker.id :: worker.num_workers]:
            for text in texts_of(path):
                tokens = [self.ids[ord(c)] for c in text]
                for phrase in PHRASE.finditer(text):
                    readings = lazy_pinyin(phrase[0])
                    offset = 0
                    while offset < len(readings):
                        span = readings[offset : offset + random.randint(1, 7)]
                        yield from self.samples(tokens, phrase.start() + offset, span)
                        offset += len(span)

    def samples(self, tokens, start, readings):
        (short,) = random.choices([0, 1, 0.5], [6, 2, 2])
        letters = "".join(
            syllable[0] if random.random() < short else syllable for syllable in readings
        )
        typed, end = [self.ids[ord(c)] for c in letters], start + len(readings)
        after = tokens[end : end + 32]
        before = tokens[max(0, start - (124 - len(typed) - len(after))) : start]
        row = [2, *before, 3, *typed, 3, *after, 3]
        kinds = [0] * (len(before) + 2) + [1] * (len(typed) + 1) + [2] * (len(after) + 1)
        padding = [0] * (128 - len(row))
        for chosen, label in enumerate([*tokens[start:end], 0]):
            yield {
                "input_ids": torch.tensor(row + padding),
                "token_type_ids": torch.tensor(kinds + padding),
                "attention_mask": torch.tensor([1] * len(row) + padding, dtype=torch.bool),
                "history": torch.tensor(tokens[start : start + chosen] + [0] * (8 - chosen)),
                "labels": torch.tensor(label),
            }


def rate(batches, count):
    """Return samples a second from a cold start, so that nothing was read ahead for free."""
    began = time.perf_counter()
    return sum(len(b["labels"]) for b in islice(batches, count)) / (time.perf_counter() - began)


def ordinary(folder):
    options = {"num_workers": usable_cores(), "multiprocessing_context": "fork"}
    return rate(iter(DataLoader(PerSample(folder), BATCH, **options)), 100)


def built_in(folder, *overrides):
    with open_loader(
        "data=pinyin_stream", f"data.path={folder}", "device=cpu", *overrides
    ) as loader:
        return rate(loader, 3000)


def pypinyin_alone(folder):
    texts = islice(texts_of(folder / "0.jsonl"), 1000)
    phrases = [phrase for text in texts for phrase in PHRASE.findall(text)]
    began = time.perf_counter()
    return sum(len(lazy_pinyin(phrase)) for phrase in phrases) / (time.perf_counter() - began)


def first_batch_s(folder):
    began = time.perf_counter()
    with open_loader("data=pinyin_stream", f"data.path={folder}", "device=cpu") as loader:
        next(iter(loader))
        return time.perf_counter() - began


def peak_mb(folder):
    with open_loader("data=pinyin_stream", f"data.path={folder}", "device=cpu") as loader:
        steps = (step for step, _ in enumerate(islice(loader, 1500)) if step % 100 == 0)
        return max(memory_bytes(p.pid for p in process_tree(os.getpid())) for _ in steps) / 1e6


def summary(batches):
    """Return the fields' shapes, the count of each character as a label, and of all samples."""
    batches = list(batches)
    shapes = {key: batches[0][key].shape[1:] for key in FIELDS}
    labels = torch.cat([batch["labels"][batch["attention_mask"][:, 0]] for batch in batches])
    return shapes, Counter(labels[labels > 0].tolist()), len(labels)


def output_claims():
    """Compare the two loaders' epochs. Their spans are random, so they agree only in sum."""
    with tempfile.TemporaryDirectory() as folder:
        with (corpus(200) / "0.jsonl").open("rb") as lines:
            Path(folder, "0.jsonl").write_bytes(b"".join(islice(lines, 100)))
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        shapes, labels, samples = summary(DataLoader(PerSample(Path(folder)), BATCH, **options))
        with open_loader("data=pinyin_stream", f"data.path={folder}", "device=cpu") as loader:
            our_shapes, our_labels, our_samples = summary(loader)
    assert shapes == our_shapes, (shapes, our_shapes)
    shared = (labels & our_labels).total() / (labels | our_labels).total()
    yield Claim("labels in common with the ordinary loader", shared, 0.999)
    yield Claim("samples in an epoch / the ordinary loader's", our_samples / samples, 0.98, 1.02)


def claims():
    yield from output_claims()
    many, one, huge = corpus(200, 4 * usable_cores()), corpus(200), corpus(2000)
    contenders = {
        "tensors for each sample": (ordinary, many),
        "torch_loader": (built_in, many),
        "dali_cpu": (built_in, many, "backend=dali_cpu"),
        "one file": (built_in, one),
        "one file, one worker": (built_in, one, "backend.workers=1"),
    }
    rates = alternate(contenders, "samples/s")
    alternate({"pypinyin alone, on one core": (pypinyin_alone, one)}, "characters/s")
    yield Claim(
        "torch_loader / ordinary", ratio(rates, "torch_loader", "tensors for each sample"), 10
    )
    yield Claim("one file / many files", ratio(rates, "one file", "torch_loader"), 0.9)
    for what, figure, unit in (("first batch", first_batch_s, "s"), ("memory", peak_mb, "MB")):
        figures = alternate(
            {"200 MB": (figure, one), "2 GB": (figure, huge)}, unit, start_method="spawn"
        )
        yield Claim(f"{what}, 2 GB / 200 MB", ratio(figures, "2 GB", "200 MB"), 0.8, 1.2)
