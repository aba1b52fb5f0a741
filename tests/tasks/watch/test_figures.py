"""A watched loop's figures, on a clock that the test moves."""

import time
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from harness.adapters.observing import observe_new_loaders
from harness.report.advice_rows import next_step
from harness.results.result import Result
from harness.system.processes import CpuCounters, CpuUse
from harness.tasks.watch import files
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.sources import Sources
from harness.tasks.watch.watcher import Watcher


class Clock:
    def __init__(self):
        self.ns = 1

    def pass_ms(self, ms):
        self.ns += ms * 10**6


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock.ns)
    return clock


@pytest.fixture
def finish(tmp_path):
    """Watch this process. The value is a function that ends that, and returns the result."""
    watcher = Watcher(Sources(files.Instructions(str(tmp_path), None, None, None, None)))
    observe_new_loaders(watcher)

    def finish():
        watcher.recording._finish()
        result = Result()
        add_figures(result, files.read_figures(tmp_path, 0), tmp_path)
        return result

    yield finish
    observe_new_loaders(None)


def loader_of(clock, batches, wait_ms):
    return DataLoader(range(2 * batches), 2, collate_fn=lambda ids: clock.pass_ms(wait_ms) or ids)


def shares(result):
    return [loader.wait_share for loader in result.details.watch.loaders]


@pytest.mark.parametrize("asks_for_the_end", [True, False])
def test_validation_within_an_epoch_is_kept_apart(clock, finish, asks_for_the_end):
    train, validation = loader_of(clock, 10, wait_ms=10), loader_of(clock, 5, wait_ms=8)
    for _ in range(3):
        for step, _ in enumerate(islice(train, None if asks_for_the_end else 10)):
            clock.pass_ms(30)
            if step == 4:
                with torch.no_grad():
                    for _ in validation:
                        clock.pass_ms(2)
        clock.pass_ms(5000)  # a checkpoint, which is in neither loop
    result = finish()
    assert shares(result) == pytest.approx([0.25, 0.8])
    assert result.metrics.samples_per_s.mean == pytest.approx(2 / 0.04)
    assert result.metrics.wait_p50_ms == pytest.approx(10, rel=0.02)


def test_loaders_side_by_side_each_have_their_share(clock, finish):
    for _ in zip(loader_of(clock, 200, 10), loader_of(clock, 200, 30), strict=True):
        clock.pass_ms(60)
    assert shares(finish()) == pytest.approx([0.1, 0.3], abs=0.002)


def test_a_long_job_keeps_figures_of_bounded_size(clock, finish, tmp_path):
    for _ in range(150):
        for _ in loader_of(clock, 50, 1):  # built anew in each epoch
            clock.pass_ms(1)
    (loader,) = finish().details.watch.loaders
    assert (loader.epochs, loader.batches, loader.verdict) == (150, 7500, "pass")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 120_000


def test_the_summary_gives_the_command_that_tunes_for_the_jobs_step(clock, finish):
    for _ in loader_of(clock, 20, wait_ms=10):
        clock.pass_ms(30)
    result = finish()
    result.config = {"data": {"command": "python train.py"}}
    assert (
        next_step(result)[1] == "python -m harness task=tune measure.step_ms=30 -- python train.py"
    )


@pytest.mark.parametrize(("busy_s", "is_shared"), [(1, True), (0.25, False)])
def test_a_job_that_lost_its_cores_says_so(clock, finish, monkeypatch, busy_s, is_shared):
    each_second = CpuUse(cpu_s=0.5, queued_s=1, busy_s_by_core={0: busy_s, 1: busy_s})
    monkeypatch.setattr(
        CpuCounters, "since", lambda *_: SimpleNamespace(scaled=lambda _: each_second)
    )
    for _ in loader_of(clock, 100, wait_ms=10):
        clock.pass_ms(30)
    assert any("machine was shared" in warning for warning in finish().warnings) == is_shared
