"""The checks that run in a watched job's workers: what they find, and what they may cost."""

import gc
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from harness.adapters.batch_contents import quick_hashes
from harness.adapters.batch_size import SizeGuesser
from harness.adapters.observing import observe_new_loaders
from harness.adapters.random_states import generator_states, stream_id
from harness.results.result import Result
from harness.system.copied_memory import python_bytes
from harness.tasks.watch import files, probe
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.sources import Sources
from harness.tasks.watch.watcher import Watcher


@pytest.fixture
def watch(tmp_path, monkeypatch):
    """Return a function that watches one epoch of a loader, and returns the result."""
    monkeypatch.setattr("harness.system.usage._is_timing", True)

    def watch(loader):
        sources = Sources(files.Instructions(str(tmp_path), None, None, None, None))
        observe_new_loaders(Watcher(sources))
        for _ in loader:
            pass
        sources.recording._finish()
        result = Result()
        add_figures(result, files.read_figures(tmp_path, 0), tmp_path)
        return result

    yield watch
    observe_new_loaders(None)


def kinds(result):
    return {finding.kind for finding in result.audit.findings}


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return max(self.rows[index])


class Collecting(Rows):
    def __getitem__(self, index):
        if index == 5:
            gc.collect()
        return super().__getitem__(index)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which pages are shared")
@pytest.mark.parametrize("holds_lists", [True, False])
def test_only_copies_of_the_datasets_records_are_reported(watch, monkeypatch, holds_lists):
    monkeypatch.setattr(probe, "_FIRST_BUDGET_NS", -(10**10))  # other checks have spent it
    array = np.random.default_rng(0).random((20_000, 128))
    libraries = [[] for _ in range(1_000_000)]  # a collection in the worker copies these
    dataset = Collecting(array.tolist() if holds_lists else array)
    result = watch(DataLoader(dataset, 500, num_workers=1, multiprocessing_context="fork"))
    del libraries
    assert kinds(result) == ({"memory_growth"} if holds_lists else set())


def test_the_size_of_records_leaves_out_arrays_and_shared_objects():
    paths = [f"/data/{number:09}.jpg" for number in range(100_000)]
    assert python_bytes(Rows(paths)) == pytest.approx(sum(map(sys.getsizeof, paths)), rel=0.1)
    assert python_bytes(Rows([paths[0]] * 100_000)) < 50_000
    assert python_bytes(Rows(np.zeros(10**7))) < 50_000


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(200))


def test_a_slow_check_stops_at_its_budget_and_is_charged_to_no_stage(watch, monkeypatch):
    hashed, extra_ns = [], 0
    for name in ("thread_time_ns", "process_time_ns", "perf_counter_ns"):
        monkeypatch.setattr(time, name, lambda: 1 + extra_ns)
    monkeypatch.setattr(time, "monotonic_ns", lambda: 0)

    def slow_hashes(sample):
        nonlocal extra_ns
        extra_ns += probe._FIRST_BUDGET_NS // 10
        hashed.append(sample)
        return [sample, 0]

    def collate(samples):
        nonlocal extra_ns
        extra_ns += 1000
        return samples

    def with_steps(loader):
        nonlocal extra_ns
        for batch in loader:
            yield batch
            extra_ns += 10**6

    monkeypatch.setattr(probe, "quick_hashes", slow_hashes)
    result = watch(with_steps(DataLoader(Numbers(), 2, collate_fn=collate)))
    assert hashed == list(range(10))
    amounts = result.trials[0].amounts
    assert amounts["busy_ns"] == amounts["collate_ns"] and not amounts["transform_ns"]
    assert result.details.watch.loaders[0].wait_share < 0.01


@pytest.mark.parametrize("is_quick", [True, False])
def test_a_generator_that_drew_is_told_from_one_that_was_seeded(is_quick):
    dataset = Rows(random.Random(1))

    def state():
        return generator_states(dataset)["dataset.rows"]

    origin, ids = state(), set()
    for _ in range(3):
        dataset.rows.randbytes(10_000)
        ids.add(stream_id(state(), origin, is_quick))
    assert len(ids) == 1 and ids.pop() > 0
    dataset.rows.seed(2)
    assert stream_id(state(), origin, is_quick) < 0


def test_quick_hashes_tell_content_from_labels():
    first, second = torch.arange(2 * 3 * 224 * 224.0).reshape(2, 3, 224, 224)
    content, labels = quick_hashes({"image": first, "tokens": [1, 2]})
    assert quick_hashes({"image": first.clone(), "tokens": [1, 2]}) == [content, labels]
    other_image = quick_hashes({"image": second, "tokens": [1, 2]})
    assert other_image[0] != content and other_image[1] == labels
    assert quick_hashes({"image": first, "tokens": [1, 3]})[1] != labels
    assert quick_hashes(torch.empty(3, device="meta")) is None


class RarelySlow:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.05 if index % 10 == 9 else 0)
        return index


def test_a_slow_batch_counts_even_if_it_is_not_among_the_timed_ones(watch):
    amounts = watch(DataLoader(RarelySlow())).trials[0].amounts
    assert amounts["busy_ns"] >= 4 * 0.05e9


def test_a_guessed_size_follows_a_short_last_batch():
    guess = SizeGuesser()
    batches = [{"x": torch.zeros(rows, 3), "y": torch.zeros(rows)} for rows in [8] * 6 + [5]]
    assert list(map(guess, batches)) == [8] * 6 + [5]


class Noisy:
    def __init__(self, way):
        self.way, self.generator = way, None
        self.noise = np.random.default_rng(0).normal if way == "method" else None

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if not (self.noise or self.generator):
            seed = torch.utils.data.get_worker_info().seed if self.way == "seeded" else 0
            self.generator = np.random.default_rng(seed)
        return index + (self.noise or self.generator.normal)()


@pytest.mark.parametrize("way", ["method", "made in the worker", "seeded"])
def test_a_generator_is_found_behind_a_method_or_when_a_worker_makes_it(watch, way):
    result = watch(DataLoader(Noisy(way), 4, shuffle=True, num_workers=2))
    assert kinds(result) == (set() if way == "seeded" else {"same_random_across_workers"})
