"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import time
from collections import ChainMap, Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from harness.adapters.base import LoaderAdapter
from harness.adapters.batch_contents import bytes_in, field_shapes
from harness.adapters.opening import open_adapter
from harness.loading.assembly import choose_device, device_notes
from harness.loading.record import BatchRecord
from harness.loading.state import Position
from harness.loading.workload import Counters
from harness.results.result import RankFigures, Trial
from harness.results.statistics import idle_share
from harness.system import profile, usage
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.placement import node_name
from harness.system.processes import CpuUse
from harness.system.progress import Progress
from harness.system.user_code import find, user_code
from harness.tasks.audit.epoch_log import EpochLog
from harness.tasks.audit.timed_epoch import audit_timed_epoch, delivered_ids, log_timed_epoch
from harness.tasks.bench.decoder_use import DecoderSampler
from harness.tasks.bench.figures import combine_ranks, rank_figures
from harness.tasks.bench.meter import Measurement, Meter
from harness.tasks.bench.shared_cores import note_lost_cpu
from harness.tasks.bench.step_alone import (
    copy_of,
    step_slowdown,
    time_sleep_alone,
    time_step_alone,
)
from harness.tasks.bench.timing import TimedTrial
from harness.trials.protocol import Heartbeat, RankContext
from harness.trials.rank_group import gpu_uuid, join_ranks, start_cuda

_LIKE_SIZE = 0.05  # a step's time is compared only between batches whose bytes differ by less


class _RankOutcome(NamedTuple):
    """What each rank sends to rank 0 when the trial is over."""

    measurement: Measurement
    figures: RankFigures
    counters_by_step: list[Counters]  # of the window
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
    if spec.profile:
        profile.start_profiling()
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
        window_s = measurement.column("end")[-1]
        loop.counters_by_step[measurement.warmup_steps].update(decoders.counters(window_s))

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

    counters_by_step = loop.counters_by_step[measurement.warmup_steps :][: len(measurement.window)]
    figures = rank_figures(
        measurement,
        _total(counters_by_step),
        rank=placement.rank,
        host=node_name(),
        device=str(device),
        cores=placement.cores,
        init_s=init_s,
        step_slowdown=step_slowdown(loop.comparable_steps_s(measurement), alone_s),
    )
    outcomes: list[_RankOutcome] = ranks.gather(
        _RankOutcome(
            measurement,
            figures,
            counters_by_step,
            epoch_log,
            plan.skipped() if plan else {},
            plan.reading_warnings() if plan else {},
        )
    )
    if placement.rank != 0:
        return None

    trial = _trial_of(outcomes, adapter, spec.repeat)
    trial.dali_stage_ms = dali_stage_ms
    details = {
        "epoch_steps": measurement.epoch_steps,
        "batch_bytes": loop.batch_bytes,
        "batch_shapes": loop.batch_shapes,
        "collectives": ranks.transport,
        "skipped_files": {path: why for rank in outcomes for path, why in rank.skipped.items()},
    }
    delivered = delivered_ids([rank.epoch_log for rank in outcomes])
    warned_of = ChainMap(*(rank.reading_warnings for rank in outcomes))
    warnings = ranks.warnings + usage.worded_warnings(warned_of)
    notes = Notes(details, warnings) | device_notes(config, device)
    return trial, adapter.notes | notes | (plan.summarise(delivered) if plan else Notes())


def _trial_of(outcomes: Sequence[_RankOutcome], adapter: LoaderAdapter, repeat: int) -> Trial:
    """Join every rank's times, counters and audit log into one trial."""
    trial = combine_ranks(
        repeat,
        [rank.measurement for rank in outcomes],
        [rank.figures for rank in outcomes],
        adapter.queue_depth,
        audit_timed_epoch(adapter, [rank.epoch_log for rank in outcomes]),
    )
    by_rank = [rank.counters_by_step for rank in outcomes]
    trial.amounts = dict(_total(chain(*by_rank)))
    note_lost_cpu(trial.ranks, [_cpu_use(rank) for rank in outcomes])
    if common_steps := min(map(len, by_rank)):
        costs = [[counters["cost"] for counters in steps[:common_steps]] for steps in by_rank]
        trial.idle_share = idle_share(costs)
    return trial


def _cpu_use(rank: _RankOutcome) -> CpuUse:
    return rank.measurement.cpu.with_waits_of_workers(_total(rank.counters_by_step)["queued_ns"])


def _total(counters_by_step: Iterable[Counters]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counters in counters_by_step:
        total.update(counters)
    return total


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

    The meter gets only each batch's number of samples. The rest of the record is kept here, to be
    counted and audited after the window.
    """

    def __init__(
        self, adapter: LoaderAdapter, first_epoch: int, train_step: Callable[[Any], Any] | None
    ) -> None:
        self.counters_by_step: list[Counters] = []
        self.first_epoch: list[BatchRecord] = []
        self.batch_bytes = 0  # of the first batch
        self.batch_shapes: dict[str, str] = {}  # likewise
        self.kept_batch: Any = None  # a copy of the step's first, on which to time it alone
        self._kept_bytes: int | None = None
        self._bytes_by_step: list[int] = []  # only if there is a training step
        self._adapter = adapter
        self._first_number = self._next_number = first_epoch
        self._train_step = train_step
        self._batch: Any = None  # held only until the training step has had it
        self._records: Generator[BatchRecord, None, None] | None = None

    def __iter__(self) -> Iterator[int]:
        epoch = self._next_number
        self._next_number += 1
        self._records = self._adapter.epoch(epoch)
        for record in self._records:
            if not self.counters_by_step:
                self.batch_shapes = field_shapes(record.batch)
                self.batch_bytes = bytes_in(record.batch)
            if self._train_step:
                self._batch = record.batch
                self._bytes_by_step.append(bytes_in(record.batch))
            record = record.without_batch()  # or the batch would live on while the next is made
            self.counters_by_step.append(record.counters)
            if epoch == self._first_number:
                self.first_epoch.append(record)
            yield record.samples
            self._batch = None

    def train(self) -> None:
        """Call the user's training step on the latest batch, and count its CPU time."""
        if self._kept_bytes is None:
            self.kept_batch, self._kept_bytes = copy_of(self._batch), self._bytes_by_step[-1]
        began = time.thread_time_ns()
        self.call_step(self._batch)
        self.counters_by_step[-1]["step_ns"] = time.thread_time_ns() - began

    def call_step(self, batch: Any) -> None:
        assert self._train_step
        with user_code():
            self._train_step(batch)
            if torch.cuda.is_initialized():  # or the step would seem to end when it is launched
                torch.cuda.synchronize()

    def comparable_steps_s(self, measurement: Measurement) -> list[float]:
        """Return the times of the window's steps whose batches were as large as the kept one."""
        skip = 0 if measurement.warmup_steps else 1  # the very first step warms itself up
        steps_s = measurement.column("step_s")[skip:].tolist()
        kept = self._kept_bytes
        if kept is None:  # the step is a sleep, if there is one
            return [seconds for seconds in steps_s if seconds]
        sizes = self._bytes_by_step[measurement.warmup_steps + skip :]
        pairs = zip(steps_s, sizes, strict=False)  # either may go on past the other
        return [seconds for seconds, size in pairs if abs(size - kept) <= _LIKE_SIZE * kept]

    def close(self) -> None:
        """End the epoch. Left to the garbage collector, a DataLoader waits 5 s for each worker."""
        if self._records:
            self._records.close()


class _HeartbeatProgress(Progress):
    """Turns progress into heartbeats, so that a rank that indexes its data doesn't seem stalled.

    A rank must do that if the cache is local to its node.
    """

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._heartbeat.beat()
