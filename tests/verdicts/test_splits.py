"""Overlapping splits and random validation, on real datasets and in real scripts."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from harness.adapters.inspection import MadeBatch
from harness.adapters.loader_keys import keys_of
from harness.adapters.loader_settings import traits_of
from harness.adapters.random_transforms import RepeatInspector, random_transforms
from harness.adapters.reports import REPEATS
from harness.evidence.epoch_log import Column, EpochLog, Report
from harness.evidence.samples import SampleEvidence, SkippedCheck
from harness.evidence.splits import RankKeys, Split, SplitPair
from harness.verdicts.splits import check_splits
from tests.support.command import run

FAILS, WARNS, NOT_MADE, CLEAN = "failure", "warning", "not made", None


class Made(Dataset):
    def __init__(self, size=100, transform=None):
        self.size, self.transform = size, transform

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        sample = torch.arange(4.0) + index
        return self.transform(sample) if self.transform else sample


class Wrapper(Dataset):
    def __init__(self, base, chosen):
        self.base, self.labels, self.chosen = base, list(range(len(chosen))), np.array(chosen)

    def __len__(self):
        return len(self.chosen)

    def __getitem__(self, index):
        row = int(self.chosen[index])
        return self.base[row], self.labels[index]


class Tail(Dataset):
    def __init__(self, base, start):
        self.base, self.start = base, start

    def __len__(self):
        return len(self.base) - self.start

    def __getitem__(self, index):
        return self.base[self.start + index]


class Listed(Dataset):
    def __init__(self, records, root=""):
        self.records, self.root = records, root

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


class Framed(Listed):
    def __getitem__(self, index):
        return self.records.iloc[index]["path"]


class Clips(Listed):
    def __init__(self, starts):
        self.records, self.starts = ["/data/long.mp4"] * len(starts), list(starts)

    def __getitem__(self, index):
        return self.records[index], self.starts[index]


class Cifar(Dataset):
    def __init__(self, train):
        self.root, self.train = "/", train
        self.data = np.random.default_rng(int(train)).integers(0, 255, (100, 8, 8), np.uint8)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.data[index]


class Windows(Dataset):
    def __init__(self, text):
        self.text = text

    def __len__(self):
        return len(self.text) - 8

    def __getitem__(self, index):
        return self.text[index : index + 8]


def split(name, *by_rank, is_sharded=False):
    ranks = []
    for rank, each in enumerate(by_rank):
        loader = each if isinstance(each, DataLoader) else DataLoader(each)
        keys = keys_of(loader, traits_of(loader).indices, rank, len(by_rank))
        column = Column(np.hstack([*keys.chunks()]))
        ranks.append(RankKeys(rank, keys.facts, column, keys.indices, keys.contents()))
    return Split(name, name == "training", ranks, is_sharded=is_sharded)


def outcome(kind, training, validation, others=(), epochs=None):
    epochs = epochs or [[EpochLog(0)]]
    evidence = SampleEvidence(epochs, None, splits=[SplitPair(training, validation, others)])
    for each in check_splits(evidence):
        if isinstance(each, SkippedCheck) and each.name == kind:
            return NOT_MADE, each
        if getattr(each, "kind", None) == kind:
            return each.severity, each
    return CLEAN, None


def overlap(training, validation):
    severity, found = outcome("split_overlap", split("training", training), split("v", validation))
    return severity, found.count if severity in (FAILS, WARNS) else None


def files(numbers, folder="/data"):
    return [f"{folder}/{number}.jpg" for number in numbers]


def sampled(dataset, indices):
    return DataLoader(dataset, sampler=SubsetRandomSampler(list(indices)))


BASE, ROWS, TEXT = Made(), torch.arange(800.0).reshape(100, 8), torch.arange(200)
NUMBERS = list(range(100))
PARTS = {
    "subsets": lambda part: Subset(BASE, part),
    "of numbers": lambda part: Subset(NUMBERS, part),
    "samplers": lambda part: sampled(BASE, part),
    "nested": lambda part: ConcatDataset([Subset(Subset(BASE, part), range(len(part))), Made(0)]),
    "wrappers": lambda part: Wrapper(BASE, part),
    "two objects": lambda part: Subset(Cifar(train=True), torch.tensor(part)),
    "lists": lambda part: Listed([(path, 1) for path in files(part)]),
    "records": lambda part: Listed([{"id": n, "file": f} for n, f in enumerate(files(part))]),
    "frames": lambda part: Framed(pd.DataFrame({"path": files(part), "fold": len(part)})),
    "views": lambda part: TensorDataset(ROWS[part.start : part.stop]),
    "clips": Clips,
}


@pytest.mark.parametrize("part_of", PARTS.values(), ids=PARTS)
def test_shared_samples_are_counted(part_of):
    assert overlap(part_of(range(80)), part_of(range(70, 100))) == (FAILS, 10)
    assert overlap(part_of(range(80)), part_of(range(80, 100))) == (CLEAN, None)


def test_an_offset_is_followed():
    assert overlap(Subset(BASE, range(80)), Tail(BASE, 77)) == (FAILS, 3)
    assert overlap(Subset(BASE, range(80)), Tail(BASE, 80)) == (CLEAN, None)


@pytest.mark.parametrize(
    "datasets",
    [
        lambda: (Made(), Made()),
        lambda: (Cifar(train=True), Cifar(train=False)),
        lambda: (Windows(TEXT[:100]), Windows(TEXT[100:])),
        lambda: (TensorDataset(torch.zeros(50, 9)), TensorDataset(torch.zeros(50, 9))),
        lambda: (Listed(["1.jpg", "2.jpg"], "no/train"), Listed(["1.jpg"], "no/val")),
    ],
)
def test_equal_indices_into_other_data_prove_nothing(datasets):
    assert overlap(*datasets()) == (NOT_MADE, None)


def test_base_names_are_placed_in_their_folders(tmp_path):
    names = [f"{number}.jpg" for number in range(10)]
    for folder in ("train", "val"):
        (tmp_path / folder).mkdir()
        for name in names:
            (tmp_path / folder / name).touch()
    (tmp_path / "link").symlink_to(tmp_path / "train")
    training = Listed(names, tmp_path / "train")
    assert overlap(training, Listed(names[:4], tmp_path / "val")) == (CLEAN, None)
    assert overlap(training, Listed(files(range(7, 12), tmp_path / "link"))) == (FAILS, 3)


@pytest.mark.slow
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_selections_of_one_hugging_face_table(tmp_path, is_on_disk):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(100)]})
    if is_on_disk:
        table.save_to_disk(tmp_path)
        table = datasets.load_from_disk(tmp_path)
    assert overlap(table.select(range(80)), table.select([99, 3, 85, 79])) == (FAILS, 2)
    assert overlap(table.select(range(80)), table.select(range(75, 100))) == (FAILS, 5)
    assert overlap(*table.train_test_split(0.2, seed=0).values()) == (CLEAN, None)


def test_a_split_that_differs_by_rank():
    parts = [random_split(BASE, [80, 20], torch.Generator().manual_seed(n)) for n in (0, 1)]
    training, validation = zip(*parts, strict=True)
    pair = split("training", *training, is_sharded=True), split("v", *validation)
    severity, finding = outcome("split_overlap", *pair)
    assert severity == FAILS and "differs by rank" in finding.fix and finding.ranks == [0, 1]


def test_evaluating_on_the_training_set_is_not_failed():
    data = Subset(BASE, range(80))
    assert overlap(data, data) == (WARNS, 80)
    training, held_out = split("training", data), split("v", Subset(BASE, range(80, 100)))
    assert outcome("split_overlap", training, split("v", data), [held_out])[0] == NOT_MADE
    some = split("v", Subset(data, range(9)))
    assert outcome("split_overlap", training, some, [held_out])[0] == WARNS
    assert outcome("split_overlap", training, some)[0] == FAILS


def test_a_fold_whose_training_loader_took_an_earlier_number():
    first, second = (split("training", Subset(BASE, range(n, 100))) for n in (0, 30))
    last = split("v", Subset(BASE, range(60, 100)))
    assert outcome("split_overlap", second, last, [first])[0] == FAILS
    first.ranks[0].facts.replaced_at = last.ranks[0].facts.began_at - 1
    assert outcome("split_overlap", second, last, [first])[0] == NOT_MADE


class Histories(Dataset):
    def __init__(self, target, transform=None):
        self.rows, self.target, self.transform = ROWS, target, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index][: self.target], self.rows[index][self.target]


def test_a_shared_row_is_proof_only_if_it_is_read_alike():
    assert overlap(Histories(-2), Histories(-1)) == (NOT_MADE, None)
    assert overlap(Histories(-2), Subset(Histories(-1), range(40))) == (NOT_MADE, None)
    training = Subset(Histories(-2), range(80))
    assert overlap(training, Subset(Histories(-1), range(70, 100))) == (WARNS, 10)
    assert overlap(training, Subset(Histories(-2, abs), range(70, 100))) == (FAILS, 10)


def test_links_are_matched_by_their_real_files(tmp_path):
    def linked(name, numbers):
        (tmp_path / name).mkdir()
        for number in numbers:
            (tmp_path / f"{number}.jpg").touch()
            (tmp_path / name / f"{number}.jpg").symlink_to(f"../{number}.jpg")
        return Listed(files(numbers, tmp_path / name))

    training = linked("train", range(20))
    assert overlap(training, linked("val", range(15, 30))) == (FAILS, 5)
    assert overlap(training, Listed(files(range(18, 30), tmp_path))) == (FAILS, 2)
    assert overlap(training, linked("test", range(20, 30))) == (CLEAN, None)


def stored(folder, contents):
    folder.mkdir()
    for number, content in enumerate(contents):
        (folder / f"{number}.jpg").write_text(str(content))
    return Listed(files(range(len(contents)), folder))


def test_copied_files_are_found_by_their_bytes(tmp_path):
    training = stored(tmp_path / "train", [*range(20), "blank", "blank"])
    copied = stored(tmp_path / "val", range(17, 30))
    assert overlap(training, copied) == (WARNS, 3)
    assert overlap(ConcatDataset([Subset(training, range(19))]), copied) == (WARNS, 2)
    assert overlap(training, stored(tmp_path / "test", [*range(20, 30), "blank"])) == (CLEAN, None)


COPIES = """
import glob, torch
from torch.utils.data import DataLoader

class Files:
    def __init__(self, folder): self.files = sorted(glob.glob(f"{folder}/*.jpg"))
    def __len__(self): return len(self.files)
    def __getitem__(self, i): return int(open(self.files[i]).read())

train, val = DataLoader(Files("train"), 4, shuffle=True), DataLoader(Files("val"), 4)
for batch in train: pass
with torch.no_grad():
    for batch in val: pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("task", ["watch", "audit"])
def test_a_script_that_validates_on_copies(tmp_path, task):
    stored(tmp_path / "train", range(20))
    stored(tmp_path / "val", range(15, 30))
    (tmp_path / "train.py").write_text(COPIES)
    result = run(tmp_path, f"task={task}", "--", sys.executable, "train.py").result
    found = [(each["kind"], each["count"]) for each in result["audit"]["findings"]]
    assert found == [("split_overlap", 5)]


def test_another_fixed_transform_for_each_pass_is_not_random():
    data = Made()
    pair = split("training", Subset(data, range(60))), split("v", Subset(data, range(60, 100)))
    epochs = []
    for data.transform in (torch.neg, torch.exp):
        epochs += passes(data, 1)
    assert outcome("random_validation", *pair, epochs=epochs)[0] == NOT_MADE


def passes(dataset, count):
    epochs = []
    for _ in range(count):
        log, inspector = EpochLog(0), RepeatInspector()
        for number in (1, 2):
            indices = list(range(8 * number, 8 * number + 8))
            samples = [dataset[index] for index in indices]
            made = MadeBatch(None, samples, indices, dataset, number, lambda: 1)
            log.add_report(REPEATS, Report(0, 0, json.loads(json.dumps(inspector.inspect(made)))))
        epochs.append([log])
    return epochs


class RandomNoise:
    __module__ = "torchvision.transforms"

    def __init__(self, p):
        self.p = p

    def __call__(self, sample):
        return sample + torch.rand(4) * (torch.rand(()) < self.p)


@pytest.mark.parametrize(
    ("transform", "count", "expected"),
    [
        (RandomNoise(1), 2, WARNS),
        (RandomNoise(1), 1, WARNS),
        (RandomNoise(0), 2, CLEAN),
        (RandomNoise(0), 1, NOT_MADE),
        (lambda x: x + np.random.default_rng().random(), 2, WARNS),
        (lambda x: torch.stack([x, x.flip(0)]), 2, CLEAN),
    ],
)
def test_random_validation(transform, count, expected):
    data = Made(transform=transform)
    training, validation = Subset(data, range(60)), Subset(data, range(60, 100))
    pair = split("training", training), split("v", validation)
    severity, finding = outcome("random_validation", *pair, epochs=passes(validation, count))
    assert severity == expected
    assert severity != WARNS or "shares one dataset" in finding.fix


def test_a_transform_that_never_applies_is_not_random():
    assert random_transforms(Made(transform=[RandomNoise(0)])) == []
    assert random_transforms(Made(transform=[RandomNoise(0.5)])) == ["RandomNoise"]


SCRIPT = """
import sys, torch
from torch.utils.data import DataLoader, Subset

class Data:
    def __len__(self): return 60
    def __getitem__(self, i): return torch.rand(2) if sys.argv[1] == "leaks" else torch.ones(2) * i

data = Data()
for fold in range(1 if sys.argv[1] == "leaks" else 3):
    held = range(20 * fold, 20 * fold + 20)
    rest = [i for i in range(60) if i not in held or (sys.argv[1] == "leaks" and i < 5)]
    train = DataLoader(Subset(data, rest), 4, shuffle=True)
    val = DataLoader(Subset(data, held), 4)
    for epoch in range(2 if sys.argv[1] == "leaks" else 1):
        for batch in train: pass
        with torch.no_grad():
            for batch in val: pass
"""
BOTH = {("split_overlap", FAILS), ("random_validation", WARNS)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "job", "expected"),
    [("watch", "leaks", BOTH), ("audit", "leaks", BOTH), ("watch", "folds", set())],
)
def test_a_script(tmp_path, task, job, expected):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    status = {"expect": 3} if task == "audit" else {}
    result = run(tmp_path, f"task={task}", "--", sys.executable, script, job, **status).result
    assert {(each["kind"], each["severity"]) for each in result["audit"]["findings"]} == expected
