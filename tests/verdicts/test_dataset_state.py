"""The checks of a dataset's state, from its inspectors to their findings."""

import multiprocessing
import random
import sys
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from harness.adapters.base import LoaderTraits
from harness.adapters.dataset_state import WorkersCopy
from harness.adapters.observing import observe_new_loaders
from harness.adapters.reports import WORKER_MEMORY, WorkerMemory
from harness.evidence.epoch_log import EpochLog, Report
from harness.evidence.samples import SampleEvidence
from harness.results.result import Result
from harness.tasks.watch import files
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.sources import Sources
from harness.tasks.watch.watcher import Watcher
from harness.verdicts.judge import judge
from tests.support import stateful_datasets as datasets
from tests.support.ranks import audit, custom

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
slow = pytest.mark.slow
KINDS = ("wrong_sample", "stale_epoch", "memory_growth", "same_order_every_epoch")


def by_kind(report):
    return {each.kind: each for each in report.findings if each.kind in KINDS}


def audited(name, *overrides, **args):
    return audit(*custom(f"{datasets.__file__}:{name}", *overrides, **args))


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Return a function that watches a loader's epochs, and returns the findings by kind."""
    monkeypatch.setattr("harness.system.usage._is_timing", True)

    def watch(loader, epochs=2, before_epoch=lambda epoch: None):
        sources = Sources(files.Instructions(str(tmp_path), None, None, None, None))
        observe_new_loaders(Watcher(sources))
        for epoch in range(epochs):
            before_epoch(epoch)
            for _ in loader:
                pass
        sources.recording._finish()
        result = Result()
        add_figures(result, files.read_figures(tmp_path, 0), tmp_path)
        assert not [warning for warning in result.warnings if "raised" in warning]
        return by_kind(result.audit)

    yield watch
    observe_new_loaders(None)


@needs_proc
@pytest.mark.parametrize(
    ("how", "noisy", "severity", "words"),
    [
        ("shared", False, "failure", "one offset in `records.bin`"),
        ("shared", True, "failure", "other content in `value` in the workers"),
        ("scratch", True, "failure", "take turns"),
        ("shifted", False, "warning", "content of other indices"),
    ],
)
@slow
def test_an_audit_finds_wrong_samples(tmp_path, how, noisy, severity, words):
    report = audited("records", path=tmp_path / "records.bin", how=how, noisy=noisy)
    finding = by_kind(report.audit)["wrong_sample"]
    assert finding.severity == severity and words in finding.message and finding.examples


@pytest.mark.parametrize("how", ["lazy", "locked", "seeded"])
@slow
def test_an_audit_passes_workers_that_keep_apart(tmp_path, how):
    report = audited("records", path=tmp_path / "records.bin", how=how, noisy=how != "seeded")
    assert not by_kind(report.audit) and report.notes.details["unchecked"] == ["split_overlap"]


@needs_proc
@pytest.mark.parametrize("how", ["shared", "pread", "reopened", "lazy", "locked"])
def test_a_watch_warns_of_a_shared_offset(watch, tmp_path, how):
    found = watch(datasets.records(tmp_path / "records.bin", how), epochs=1)
    expected = {"wrong_sample": "warning"} if how == "shared" else {}
    assert {kind: finding.severity for kind, finding in found.items()} == expected


def test_changing_stored_data_fails_an_audit_and_is_not_called_random():
    report = audited("stored", how="scaled")
    assert "`dataset.pixels[i]`" in by_kind(report.audit)["wrong_sample"].message
    assert report.audit.verdict == "fail"
    assert not any("random" in warning for warning in report.notes.warnings)


def test_a_watch_follows_changed_data_through_subsets(watch):
    parts = ConcatDataset([datasets.Stored("plain"), datasets.Stored("boxes")])
    found = watch(DataLoader(Subset(parts, range(0, 128, 2)), 8, shuffle=True))
    assert "`dataset.dataset.datasets[1].rows[i]['boxes']`, so" in found["wrong_sample"].message


@pytest.mark.parametrize(("how", "workers"), [("plain", 0), ("clamped", 0), ("scaled", 1)])
def test_counters_caches_and_changes_that_do_not_add_up_are_no_fault(watch, how, workers):
    assert not watch(DataLoader(datasets.Stored(how), 8, shuffle=True, num_workers=workers))


@pytest.mark.parametrize("persistent", [True, False])
def test_an_audit_finds_an_epoch_that_workers_miss(persistent):
    report = audited("by_epoch", "data.set_epoch=true", persistent=persistent)
    assert set(by_kind(report.audit)) == ({"stale_epoch"} if persistent else set())


def test_a_watch_finds_a_change_in_a_late_epoch(watch):
    loader = datasets.by_epoch(persistent=True)
    found = watch(loader, 4, lambda epoch: loader.dataset.set_epoch(epoch // 3))
    assert "`dataset.epoch` before epoch 3" in found["stale_epoch"].message


class Shuffled(datasets.ByEpoch, IterableDataset):
    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(100), 100))


@pytest.mark.parametrize("persistent", [True, False])
def test_a_stale_stream_also_repeats_its_order(watch, persistent):
    loader = DataLoader(Shuffled(), 10, num_workers=1, persistent_workers=persistent)
    expected = {"stale_epoch", "same_order_every_epoch"} if persistent else set()
    assert set(watch(loader, 2, loader.dataset.set_epoch)) == expected


class Resize:
    size = 8

    def __call__(self, value):
        return value * self.size


class Settings:
    def __init__(self):
        self.transforms, self.options = [Resize()], {"scale": 1, "name": "a"}
        self.order, self.weights = list(range(100)), np.ones(100)
        self.value, self.tensor = multiprocessing.Value("i"), torch.zeros(1).share_memory_()
        self.view = torch.zeros(1).share_memory_().numpy()
        self.unread, self.reads, self.seen, self.last = 0, 0, [], [None] * 100

    @property
    def shared(self):
        return self.value.value + self.tensor + float(self.view[0])

    def __getitem__(self, index):
        self.reads += 1
        self.seen.append(index)
        self.last[index] = self.order[index] * self.weights[index] * self.options["scale"]
        return self.transforms[0](self.shared)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda data: setattr(data.transforms[0], "size", 16), "dataset.transforms[0].size"),
        (lambda data: data.transforms.append(Resize()), "dataset.transforms"),
        (lambda data: data.options.update(scale=2), "dataset.options['scale']"),
        (lambda data: data.order.reverse(), "dataset.order"),
        (lambda data: data.weights.fill(2), "dataset.weights"),
        (lambda data: setattr(data, "transforms", [Resize()]), None),
        (lambda data: data.options.update(name="b"), None),
        (lambda data: setattr(data, "unread", 1), None),
        (lambda data: setattr(data.value, "value", 1), None),
        (lambda data: (data.tensor.add_(1), data.view.fill(1)), None),
        (lambda data: data[0], None),
    ],
)
def test_only_changes_that_loading_would_miss_are_stale(change, name):
    loader = SimpleNamespace(dataset=Settings(), collate_fn=None)
    copy = WorkersCopy(loader)
    assert copy.begin_epoch(loader) is None
    change(loader.dataset)
    assert copy.begin_epoch(loader) == (name and (1, [name]))


@pytest.mark.parametrize(
    ("megabytes", "size", "may_cache", "is_leak"),
    [
        (lambda batch: 5 * batch, 10_000, False, True),
        (lambda batch: 5 * batch, 10_000, True, False),
        (lambda batch: 5 * batch, 500, True, True),
        (lambda batch: 50 * batch, 10_000, True, True),
        (lambda batch: 5 * min(batch, 60), 10_000, False, False),
        (lambda batch: 900 * (1 - np.exp(-batch / 60)), 600, False, False),
        (lambda batch: 300 * (batch > 90), 10_000, False, False),
    ],
    ids=["leak", "cache", "second pass", "huge", "full cache", "filling cache", "one jump"],
)
def test_a_leak_is_told_from_a_cache(megabytes, size, may_cache, is_leak):
    batches = list(range(1, 101, 3))
    used = [int(1e6 * megabytes(batch)) for batch in batches]
    log = EpochLog(0)
    log.add_report(WORKER_MEMORY, Report(0, 0, WorkerMemory(batches, used, 10, may_cache, None)))
    found = by_kind(judge(SampleEvidence([[log]], LoaderTraits(size))).audit)
    assert ("memory_growth" in found) == is_leak


@lru_cache(maxsize=512)
def decode(index):
    return np.ones(10**6, np.uint8)


class Keeping:
    def __init__(self, how):
        self.how, self.frames, self.by_index = how, [], {}

    def __len__(self):
        return 160

    def __getitem__(self, index):
        if self.how == "list":
            self.frames.append(np.ones(10**6, np.uint8))
        elif self.how == "dict":
            self.by_index[index] = np.ones(10**6, np.uint8)
        else:
            decode(index)
        return index


@needs_proc
@pytest.mark.parametrize("how", ["list", "dict", "lru_cache"])
def test_a_watch_names_the_list_that_leaks(watch, how):
    found = watch(DataLoader(Keeping(how), 4, num_workers=1), epochs=1)
    assert ["`dataset.frames`" in each.fix for each in found.values()] == [True] * (how == "list")


class Augmenter:
    def weak(self, index):
        return index

    def strong(self, index):
        return -index


class Augmented:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(index)


def test_a_bound_method_has_changed_only_once_it_is_replaced():
    augmenter = Augmenter()
    loader = DataLoader(Augmented(augmenter.weak), num_workers=1, persistent_workers=True)
    copy = WorkersCopy(loader)
    assert [copy.begin_epoch(loader) for _ in range(2)] == [None, None]
    loader.dataset.transform = augmenter.strong
    assert copy.begin_epoch(loader).names == ["dataset.transform"]
