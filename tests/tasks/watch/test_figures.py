"""A watched loop's figures, on a clock that the test moves."""

import sys
import threading
import time
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from harness.adapters.base import LoaderTraits
from harness.adapters.observing import observe_new_loaders
from harness.report.advice_rows import next_step, stalls, waiting
from harness.results.result import Result
from harness.system.processes import CpuCounters, CpuUse
from harness.tasks.watch import files
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.live import progress_line
from harness.tasks.watch.loader_log import LoaderDescription
from harness.tasks.watch.progress import progress
from harness.tasks.watch.sources import Sources
from harness.tasks.watch.watcher import Watcher
from tests.support.gpu_queue import GpuQueue


class Clock:
    def __init__(self):
        self.ns = 1

    def pass_ms(self, ms):
        self.ns += round(ms * 10**6)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter_ns", lambda: clock.ns)
    return clock


@pytest.fixture
def watcher(tmp_path):
    """Watch this process."""
    watcher = Watcher(Sources(files.Instructions(str(tmp_path), None, None, None, None)))
    observe_new_loaders(watcher)
    yield watcher
    observe_new_loaders(None)


@pytest.fixture
def finish(watcher, tmp_path):
    """Return a function that ends the watching, and returns the result."""

    def finish():
        watcher.recording._finish()
        result = Result()
        add_figures(result, files.read_figures(tmp_path, 0), tmp_path)
        return result

    return finish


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


def test_loaders_side_by_side_share_their_loop(clock, finish):
    first, second = loader_of(clock, 10, 10), loader_of(clock, 10, 30)
    for _ in range(5):
        for _ in zip(first, second, strict=False):
            clock.pass_ms(60)
    result = finish()
    loaders = result.details.watch.loaders
    assert shares(result) == pytest.approx([0.4, 0.4], abs=0.005)
    assert [each.own_wait_share for each in loaders] == pytest.approx([0.1, 0.3], abs=0.005)
    assert [each.step_ms for each in loaders] == pytest.approx([60, 60])
    assert waiting(result)[1].startswith("loaders 0 and 1 share this loop")


def test_a_loader_that_is_restarted_inside_the_step_takes_the_blame(clock, finish):
    second = loader_of(clock, 7, wait_ms=40)
    endless = (batch for _ in range(99) for batch in second)
    for _ in loader_of(clock, 100, wait_ms=0):
        clock.pass_ms(10)
        next(endless)
        clock.pass_ms(30)
    result = finish()
    main = result.details.watch.loaders[0]
    assert (main.wait_share, main.step_ms) == pytest.approx((0.5, 40), abs=0.005)
    assert (result.details.diagnosis.advice, next_step(result)) == ("Speed up loader 1.", [])


def test_a_validation_with_gradients_on_shares_no_loop(clock, finish):
    validation = loader_of(clock, 5, wait_ms=8)
    for step, _ in enumerate(loader_of(clock, 40, wait_ms=10)):
        clock.pass_ms(30)
        for _ in validation if step % 10 == 5 else ():
            clock.pass_ms(2)
    assert shares(finish()) == pytest.approx([0.25, 0.8])


def test_the_main_loader_is_the_one_that_trains(clock, watcher, finish, tmp_path):
    with torch.no_grad():
        for _ in loader_of(clock, 50, wait_ms=1):
            clock.pass_ms(9)
    watcher.recording.safely(lambda: None)
    watcher.recording._write()
    before = files.read_figures(tmp_path, 0)
    for _ in loader_of(clock, 20, wait_ms=10):
        clock.pass_ms(10)
    result, after = finish(), files.read_figures(tmp_path, 0)
    assert (result.details.watch.main, result.metrics.utilization) == (1, pytest.approx(0.5))
    assert "without gradients), 10.0% waiting" in progress_line(1, progress([], before), before)
    assert "20 batches of loader 1 " in progress_line(2, progress(before, after), after)
    assert "20 batches, 50.0% waiting" in progress_line(2, progress([], after), after)


@pytest.mark.parametrize("after_s", [0.1, 6])
def test_a_loop_that_is_a_small_part_of_the_job_says_so(clock, finish, tmp_path, after_s):
    for _ in loader_of(clock, 26, wait_ms=40):
        clock.pass_ms(40)
    finish()
    (process,), result = files.read_figures(tmp_path, 0), Result()
    process.written_at = process.loaders[0].tally.ended_at + after_s
    add_figures(result, [process], tmp_path)
    is_said = "at most 25% of the job, which would be up to 1.14×" in waiting(result)[-1]
    assert is_said == (after_s == 6)


def replays(result):
    return [each.severity for each in result.audit.findings if each.kind == "replayed_batches"]


@pytest.mark.parametrize(("shuffle", "severity"), [(False, "failure"), (True, "warning")])
def test_an_iterator_for_each_step_is_timed_and_reported(clock, finish, shuffle, severity):
    loader = DataLoader(range(100), 2, shuffle, collate_fn=lambda ids: clock.pass_ms(10) or ids)
    for _ in range(20):
        next(iter(loader))
        clock.pass_ms(30)
    result = finish()
    assert (shares(result), replays(result)) == ([pytest.approx(0.25)], [severity])


def test_a_look_at_one_batch_after_each_epoch_is_no_replay(clock, finish):
    train, shown = loader_of(clock, 5, wait_ms=1), loader_of(clock, 9, wait_ms=1)
    for _ in range(15):
        for _ in train:
            clock.pass_ms(1)
        next(iter(shown))
    assert replays(finish()) == []


def for_ever(loader):
    while True:
        yield from loader


@pytest.mark.parametrize(
    ("repeat", "steps", "expected"),
    [
        (cycle, 25, ["warning"]),
        (lambda loader: cycle(enumerate(loader)), 25, ["warning"]),
        (lambda loader: cycle(batch for batch in loader), 25, ["warning"]),
        (cycle, 10, []),
        (for_ever, 25, []),
        (lambda loader: cycle(for_ever(loader)), 25, []),
        (lambda loader: zip(cycle("ab"), loader, strict=False), 25, []),
    ],
)
def test_only_a_cycle_that_goes_round_replays(clock, finish, repeat, steps, expected):
    for _ in islice(repeat(loader_of(clock, 10, wait_ms=1)), steps):
        clock.pass_ms(1)
    clock.pass_ms(60_000)
    assert replays(finish()) == expected


def test_a_long_job_keeps_figures_of_bounded_size(clock, finish, tmp_path):
    for _ in range(150):
        for _ in loader_of(clock, 50, 1):  # built anew in each epoch
            clock.pass_ms(1)
    (loader,) = finish().details.watch.loaders
    assert (loader.epochs, loader.batches, loader.verdict) == (150, 7500, "pass")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 160_000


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


@pytest.fixture
def gpu(clock, monkeypatch):
    gpu = GpuQueue(sleep=lambda seconds: clock.pass_ms(1000 * seconds))
    for name, stand_in in gpu.stand_ins().items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return gpu


@pytest.mark.parametrize(
    ("wait_ms", "syncs_every", "share"), [(30, 1, 0), (77, 1, 0.5), (5, 50, 0.005), (47, 50, 0.2)]
)
def test_only_the_gpus_idle_time_is_lost(clock, gpu, finish, wait_ms, syncs_every, share):
    for step, _ in enumerate(loader_of(clock, 500, wait_ms)):
        if step % syncs_every == 0:
            gpu.wait()
        gpu.launch(40)
        clock.pass_ms(3)
    gpu.wait()
    result = finish()
    (loader,) = result.details.watch.loaders
    assert loader.wait_share == pytest.approx(share, abs=0.01)
    assert loader.host_wait_share == pytest.approx(wait_ms / max(40, wait_ms + 3), abs=0.01)
    assert (loader.step_ms, loader.long_steps) == (pytest.approx(40, rel=0.01), 0)
    assert (loader.bottleneck == "none") == (share < 0.05)
    assert (gpu.synchronisations, gpu.threads) == (0, {threading.get_ident()})
    assert gpu.events_made < 150


def test_no_event_is_touched_while_a_graph_is_captured(clock, gpu, finish):
    for step, _ in enumerate(loader_of(clock, 40, wait_ms=100)):
        gpu.is_capturing = 10 <= step < 20
        clock.pass_ms(100)
    result = finish()
    assert (shares(result), result.details.watch.loaders[0].batches) == ([pytest.approx(0.5)], 40)


def test_a_gpu_that_is_far_behind_is_never_waited_for(clock, gpu, finish):
    for _ in loader_of(clock, 1500, wait_ms=1):
        gpu.launch(40)
    assert shares(finish()) == [pytest.approx(0, abs=0.001)]
    assert (gpu.synchronisations, gpu.events_made < 2100) == (0, True)


def test_events_go_to_the_gpu_in_use_and_not_to_the_current_one(clock, gpu, finish, monkeypatch):
    devices = set()
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda at: at == 3, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_stream", devices.add)
    list(loader_of(clock, 5, wait_ms=1))
    finish()
    assert devices == {3}


def test_a_job_whose_steps_run_in_jax_is_promised_no_gain(clock, finish, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends={"gpu": 1}))
    for _ in loader_of(clock, 20, wait_ms=30):
        clock.pass_ms(10)
    result = finish()
    assert waiting(result)[0].startswith("not known, since JAX may be working")
    assert result.details.watch.loaders[0].host_wait_share == pytest.approx(0.75)
    assert (result.metrics.utilization, next_step(result)) == (None, [])


def test_a_validation_of_one_batch_has_no_figure(clock, finish):
    validation = loader_of(clock, 1, wait_ms=500)
    for _ in range(10):
        for _ in validation:
            clock.pass_ms(1)
    assert waiting(finish())[0] == "not known, since it gave too few batches to time"


def test_the_summary_names_a_stall_and_what_it_left_out(clock, finish):
    def collate(ids):
        clock.pass_ms(400 if 40 <= clock.ns / 1e9 < 50 else 1)

    for step, _ in enumerate(DataLoader(range(3000), collate_fn=collate)):
        clock.pass_ms({1: 5000, 2500: 3000}.get(step, 20))
    result = finish()
    (stall,) = result.details.watch.loaders[0].stalls
    assert (stall.at_s, stall.seconds, stall.lost_s) == pytest.approx((40, 10, 9.6), abs=0.9)
    assert stalls(result)[0].startswith("from second 40 to 50 ")
    assert waiting(result)[1] == (
        "not counted: 5.00 s of warm-up and 2.98 s in 1 very long step, such as checkpoints"
    )
    assert result.trials[0].timeline.seconds[-1] == pytest.approx(clock.ns / 1e9, abs=0.9)


def test_a_wait_that_never_ends_is_counted(clock, watcher, tmp_path):
    readings = []

    def collate(ids):
        if ids[0] in (50, 100):
            clock.pass_ms(60_000 * (ids[0] == 100))
            watcher.recording.safely(lambda: None)
            watcher.recording._write()
            readings.append(files.read_figures(tmp_path, 0))

    for _ in DataLoader(range(101), collate_fn=collate):
        clock.pass_ms(20)
    result = Result()
    add_figures(result, readings[1], tmp_path)
    assert shares(result) == [pytest.approx(60 / 62, abs=0.002)]
    assert result.details.watch.loaders[0].stalls[0].lost_s == pytest.approx(60, abs=0.1)
    assert (result.details.bottleneck, next_step(result)) == ("stall", [])
    assert progress([], readings[0])[:3] == pytest.approx((50, 50, 0), abs=1.1)
    assert progress(*readings).wait_share == pytest.approx(60 / 61, abs=0.002)


def test_a_wrapper_gives_the_times_and_its_loader_the_rest(clock, watcher, finish):
    recording, batches = watcher.recording, iter(loader_of(clock, 50, wait_ms=10))
    traits = LoaderTraits(is_opaque=True)
    wrapper = recording.add_log(LoaderDescription(9, "", "wrapper", "", False, {}, traits))
    for _ in range(50):
        recording.take(wrapper, lambda: clock.pass_ms(10) or next(batches))
        clock.pass_ms(20)
    (loader,) = finish().details.watch.loaders
    assert (loader.dataset, loader.workers) == ("range", 0)
    assert (loader.wait_share, loader.samples_per_s) == pytest.approx((0.5, 50))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has PSS.")
def test_a_watched_job_reports_its_memory(clock, finish):
    for _ in loader_of(clock, 10, wait_ms=1):
        clock.pass_ms(1)
    assert finish().metrics.peak_pss_mb > 10
