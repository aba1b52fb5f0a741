"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import time
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import bytes_in, field_shapes
from harness.adapters.opening import open_adapter
from harness.evidence.epoch_log import EpochLog, delivered_ids
from harness.evidence.epoch_recorder import log_timed_epoch, timed_epoch_evidence
from harness.evidence.timing import RankTiming
from harness.loading.assembly import choose_device, device_notes
from harness.loading.record import BatchRecord
from harness.loading.state import Position
from harness.loading.workload import Counters
from harness.results.result import Trial
from harness.system import profile, usage
from harness.system.errors import InputError
from harness.system.gpus import decoder_percent
from harness.system.notes import Notes
from harness.system.placement import node_name
from harness.system.progress import Progress
from harness.system.threads import StoppableThread
from harness.system.user_code import find, user_code
from harness.tasks.bench.meter import (
    Batch,
    Meter,
    TimedTrial,
    copy_of,
    step_slowdown,
    time_sleep_alone,
    time_step_alone,
)
from harness.trials.protocol import Heartbeat, RankContext
from harness.trials.rank_group import gpu_uuid, join_ranks, start_cuda
from harness.verdicts.judge import judge
from harness.verdicts.replicas import counted_ranks
from harness.verdicts.trial_figures import make_trial

_LIKE_SIZE = 0.05  # a step's time is compared only between batches whose bytes differ by less
_DECODER_INTERVAL_S = 0.2


class _RankOutcome(NamedTuple):
    """What each rank sends to rank 0 when the trial is over."""

    timing: RankTiming
    epoch_log: EpochLog  # of the first epoch, for the audit
    skipped: dict[str, str]
    reading_warnings: dict[str, str]


def bench_rank(context: RankContext, spec: TimedTrial) -> tuple[Trial, Notes] | None:
    """Time the loader on this rank. Rank 0 returns the trial of all ranks, and the others None."""
    config, placement, heartbeat = spec.loader, context.placement, context.heartbeat
    for component in (config.data, config.backend):
        resolve_name(component._target_)  # so that init_s is not the time to import libraries
    ranks = join_ranks(context, config, has_step=bool(spec.measure.step))

    heartbeat.enter("opening the loader")
    train_step = _find_train_step(spec.measure.step)
    usage.start_timing()
    if spec.profile or config.runs_user_code:
        profile.start_profiling(is_dense=spec.profile)
        profile.profile_spawned_workers()
    else:  # a script's process runs one trial after another
        profile.stop_profiling()
    progress = _HeartbeatProgress(heartbeat)
    began = time.perf_counter()
    with closing(open_adapter(config, placement, progress, ranks.group)) as adapter:
        init_s = time.perf_counter() - began
        device = choose_device(config, placement)
        if device.type == "cuda":  # `join_ranks` may have left this until a user's loader was open
            start_cuda(device)
        if spec.measure.epochs and adapter.traits.is_endless:
            raise InputError("A batch function has no epochs. Leave measure.epochs out.")
        plan = adapter.plan
        start = plan.start_at(spec.repeat, spec.start_share) if plan else Position()
        ranks.meet(False)  # waiting is harmless here: nothing is read ahead until it is iterated
        usage.drain()  # opening is no part of any batch
        loop = _StepLoop(adapter, start.epoch, train_step)
        meter = Meter(
            loop,
            spec.measure,
            lambda: adapter.queue_depth,
            epoch_steps=adapter.steps,
            first_step=start.step,
            meet=ranks.meet,
            show_progress=lambda done: heartbeat.enter("timing" if done else "warming up", done),
            train=loop.train if train_step else None,
        )
        with DecoderSampler(gpu_uuid(device) if adapter.traits.uses_nvdec else None) as decoders:
            measurement = meter.run()
        tally = measurement.tally
        tally.counters |= decoders.counters(tally.seconds)

        heartbeat.enter("finishing", 1)
        context.sample_memory()
        loop.close()
        saw_whole_epoch = len(loop.first_epoch) == measurement.epoch_steps
        epoch_log = log_timed_epoch(
            adapter, placement.rank, start, loop.first_epoch, saw_whole_epoch
        )
        ranks.meet(False)
        times_stages = spec.times_stages and placement.rank == 0
        dali_stage_ms = plan.untimed_stage_ms() if plan and times_stages else {}

    alone_s: list[float] = []
    if train_step:
        alone_s = time_step_alone(loop.call_step, loop.kept_batch, ranks.meet)
    elif spec.measure.step_ms:
        alone_s = time_sleep_alone(spec.measure.step_ms / 1000)

    timing = RankTiming(
        tally,
        rank=placement.rank,
        host=node_name(),
        device=str(device),
        cores=placement.cores,
        queue_depth=adapter.queue_depth,
        loader_cpu_s=max(0, measurement.cpu.cpu_s - tally.counters.get("step_ns", 0) / 1e9),
        cpu=measurement.cpu,
        init_s=init_s,
        epochs=measurement.epochs,
        step_slowdown=step_slowdown(measurement.mean_step_s, alone_s),
    )
    outcomes: list[_RankOutcome] = ranks.gather(
        _RankOutcome(
            timing,
            epoch_log,
            plan.skipped() if plan else {},
            plan.reading_warnings() if plan else {},
        )
    )
    if placement.rank != 0:
        return None

    if not any(rank.timing.tally.samples for rank in outcomes):
        raise InputError(
            "The timed window held only padding. Pass data.on_error=fail to see what can't be "
            "read, or lower data.max_samples."
        )
    logs = [rank.epoch_log for rank in outcomes]
    counted = counted_ranks(logs)
    timings = [
        replace(each.timing, is_replica=each.timing.rank not in counted) for each in outcomes
    ]
    trial = make_trial(timings, judge(timed_epoch_evidence(adapter, logs)).audit, spec.repeat)
    trial.dali_stage_ms = dali_stage_ms
    details = {
        "epoch_steps": measurement.epoch_steps,
        "batch_bytes": loop.batch_bytes,
        "batch_shapes": loop.batch_shapes,
        "collectives": ranks.transport,
        "skipped_files": {path: why for rank in outcomes for path, why in rank.skipped.items()},
    }
    delivered = delivered_ids(logs)
    warned_of = ChainMap(*(rank.reading_warnings for rank in outcomes))
    warnings = ranks.warnings + usage.worded_warnings(warned_of)
    notes = Notes(details, warnings) | device_notes(config, device)
    return trial, adapter.notes | notes | (plan.summarise(delivered) if plan else Notes())


def _find_train_step(reference: str | None) -> Callable[[Any], Any] | None:
    """Import the function that `measure.step` names, if it names one."""
    if not reference:
        return None
    train_step: Callable[[Any], Any] = find("measure.step", reference)
    if not callable(train_step):
        raise InputError(f"measure.step={reference} is not callable. Name a function of a batch.")
    return train_step


class _StepLoop:
    """An adapter in the form that the meter takes: each iteration is the next epoch.

    The meter gets only each batch's samples and counters. The first epoch's records are kept here,
    to be audited after the window.
    """

    def __init__(
        self, adapter: LoaderAdapter, first_epoch: int, train_step: Callable[[Any], Any] | None
    ) -> None:
        self.first_epoch: list[BatchRecord] = []
        self.batch_bytes = 0  # of the first batch
        self.batch_shapes: dict[str, str] = {}  # likewise
        self.kept_batch: Any = None  # a copy of the step's first, on which to time it alone
        self._kept_bytes: int | None = None
        self._latest_bytes = 0  # only if there is a training step
        self._latest_counters: Counters = {}
        self._adapter = adapter
        self._first_number = self._next_number = first_epoch
        self._train_step = train_step
        self._batch: Any = None  # held only until the training step has had it
        self._records: Generator[BatchRecord, None, None] | None = None

    def __iter__(self) -> Iterator[Batch]:
        epoch = self._next_number
        self._next_number += 1
        self._records = self._adapter.epoch(epoch)
        for record in self._records:
            if not self.first_epoch:
                self.batch_shapes = field_shapes(record.batch)
                self.batch_bytes = bytes_in(record.batch)
            if self._train_step:
                self._batch = record.batch
                self._latest_bytes = bytes_in(record.batch)
            record = record.without_batch()  # or the batch would live on while the next is made
            self._latest_counters = record.counters
            if epoch == self._first_number:
                self.first_epoch.append(record)
            yield record.samples, record.counters
            self._batch = None

    def train(self) -> bool:
        """Call the user's training step on the latest batch, and count its CPU time.

        Return whether the batch is about as large as the one on which the step is timed alone.
        """
        if self._kept_bytes is None:
            self.kept_batch, self._kept_bytes = copy_of(self._batch), self._latest_bytes
        began = time.thread_time_ns()
        self.call_step(self._batch)
        self._latest_counters["step_ns"] = time.thread_time_ns() - began
        return abs(self._latest_bytes - self._kept_bytes) <= _LIKE_SIZE * self._kept_bytes

    def call_step(self, batch: Any) -> None:
        assert self._train_step
        with user_code():
            self._train_step(batch)
            if torch.cuda.is_initialized():  # or the step would seem to end when it is launched
                # Waiting for the whole device would count the loader's streams as the step's time.
                torch.cuda.current_stream().synchronize()

    def close(self) -> None:
        """End the epoch. Left to the garbage collector, a DataLoader waits 5 s for each worker."""
        if self._records:
            self._records.close()


class DecoderSampler:
    """Measures how busy the GPU's video decoders are, since no CPU timer can see their work.

    It asks NVML at intervals, on a thread of its own, while it is used as a context manager.
    `gpu` is the GPU's UUID. With None, nothing is sampled.
    """

    def __init__(self, gpu: str | None) -> None:
        self._gpu = gpu
        self._readings: list[tuple[float, int]] = []  # when, and what percentage
        self._thread = StoppableThread("harness-nvdec", self._sample)

    def __enter__(self) -> "DecoderSampler":
        if self._gpu:
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.stopping.set()

    def _sample(self) -> None:
        while self._gpu and not self._thread.stopping.wait(_DECODER_INTERVAL_S):
            if (percent := decoder_percent(self._gpu)) is not None:
                self._readings.append((time.monotonic(), percent))

    def counters(self, last_s: float) -> dict[str, int]:
        """Return the sum and the number of the last seconds' readings, for `Trial.amounts`."""
        since = time.monotonic() - last_s
        percents = [percent for when, percent in self._readings if when >= since]
        return {"nvdec_percent": sum(percents), "nvdec_readings": len(percents)} if percents else {}


class _HeartbeatProgress(Progress):
    """Turns progress into heartbeats, so that a rank that indexes its data doesn't seem stalled.

    A rank must do that if the cache is local to its node.
    """

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._heartbeat.beat()
