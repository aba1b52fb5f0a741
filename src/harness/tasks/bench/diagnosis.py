"""Says why a loader is no faster, and what to change. docs/tuning.md lists the rules."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.results.details import Details, Diagnosis, Straggler
from harness.results.result import Result, Trial
from harness.system.notes import Notes

_STAGES = ("read", "decode", "transform", "collate", "transfer")
_RANK_STAGES = ("collate", "transfer")  # those that may also run in the rank's process

_FED_UTILIZATION = 0.95
_SATURATED_SHARE = 0.85  # of the cores
_CLEAR_LEAD = 1.25  # of the slowest stage's delay over the next
_IDLE_SHARE = 0.5  # of the time, that idle workers are busy at most
_STRAGGLER_SLOWDOWN = 1.5  # of its samples, against the other ranks'
_STARTUP_SHARE = 0.4  # of the window


class _Bottleneck(NamedTuple):
    name: str
    evidence: str
    advice: str


@dataclass(frozen=True)
class _TimeBreakdown:
    """Where an average rank's time goes. Times are milliseconds for each sample."""

    worker_ms: dict[str, float]  # by stage; "read" includes `blocked_ms`
    rank_ms: dict[str, float]  # by stage, on the rank's thread that hands batches on
    blocked_ms: float  # in which a worker neither runs nor waits for a core
    workers: int
    cores: int
    workers_busy: float | None  # the share of their time; None if DALI's threads do the work
    cores_used: float

    @property
    def stage_ms(self) -> dict[str, float]:
        """The time of each stage that took any, wherever it ran."""
        totals = {stage: self.worker_ms[stage] + self.rank_ms.get(stage, 0) for stage in _STAGES}
        return {stage: ms for stage, ms in totals.items() if ms}

    @property
    def delay_ms(self) -> dict[str, float]:
        """What each stage adds to the time between samples, given how many processes share it."""
        workers = max(1, self.workers)
        running = min(workers, self.cores)
        delays = {stage: self.worker_ms[stage] / running for stage in _STAGES}
        # Being blocked takes no core, so all the workers share that part of reading.
        delays["read"] += self.blocked_ms / workers - self.blocked_ms / running
        return {stage: ms + self.rank_ms.get(stage, 0) for stage, ms in delays.items()}


def diagnose(result: Result, runs_user_code: bool) -> Notes:
    """Return the `bottleneck` and `diagnosis` of a result that has its trials and metrics."""
    trials, details = result.trials, result.details
    times = _time_breakdown(trials, details)
    is_opaque = runs_user_code and details.workers is None
    bottleneck = (
        _step_is_fed(result.metrics.utilization)
        or _slow_rank(trials, details.straggler)
        or _slow_startup(trials, times, details)
    )
    if bottleneck is None and is_opaque:
        bottleneck = _guess_from_cpu_use(times, details)
    elif bottleneck is None:
        bottleneck = _slowest_stage(times, details, runs_user_code)
    diagnosis = Diagnosis(
        evidence=bottleneck.evidence,
        advice=bottleneck.advice,
        stage_ms={} if is_opaque else times.stage_ms,
        workers_busy=None if is_opaque else times.workers_busy,
        cores_used=times.cores_used,
        cores_per_gpu=_cores_per_gpu(trials),
    )
    return Notes({"bottleneck": bottleneck.name, "diagnosis": diagnosis})


def _time_breakdown(trials: Sequence[Trial], details: Details) -> _TimeBreakdown:
    """Average the stage timers' counters, which came with the batches, over ranks and trials."""
    counters: Counter[str] = Counter()
    for trial in trials:
        counters.update(trial.amounts)
    ranks = [rank for trial in trials for rank in trial.ranks]
    seconds = sum(rank.seconds for rank in ranks)
    delivered = sum(rank.samples for rank in ranks)
    read = counters["samples_read"] or delivered  # workers run ahead of what is delivered
    workers = details.workers or 0

    blocked_ms = counters["blocked_ns"] / read / 1e6
    dali_ms = trials[0].dali_stage_ms
    worker_ms = {
        stage: counters[f"{stage}_ns"] / read / 1e6 + dali_ms.get(stage, 0) for stage in _STAGES
    }
    worker_ms["read"] += blocked_ms
    workers_busy = None
    if counters["busy_ns"] and details.dali_stages in (None, "transport only"):
        workers_busy = counters["busy_ns"] / 1e9 / seconds / max(1, workers)
    return _TimeBreakdown(
        worker_ms=worker_ms,
        rank_ms={stage: counters[f"main_{stage}_ns"] / delivered / 1e6 for stage in _RANK_STAGES},
        blocked_ms=blocked_ms,
        workers=workers,
        cores=min(rank.cores for rank in ranks),
        workers_busy=workers_busy,
        cores_used=sum(rank.cpu_s for rank in ranks) / seconds,
    )


def _step_is_fed(utilization: float | None) -> _Bottleneck | None:
    if utilization is None or utilization < _FED_UTILIZATION:
        return None
    advice = "Nothing; task=tune finds the cheapest setting that still feeds it."
    return _Bottleneck("none", f"the step is fed {utilization:.1%} of the time", advice)


def _slow_rank(trials: Sequence[Trial], slowest: Straggler | None) -> _Bottleneck | None:
    """Blame the rank that waits most for data, if it waits far more than the others.

    Of two nearly equal ranks the slower does all the waiting, so its work must be slower too.
    """
    if slowest is None:
        return None
    waits, others_wait = slowest.wait_share, slowest.others_wait_share
    if waits < 2 * others_wait or waits - others_wait < 0.2:
        return None
    evidence = (
        f"rank {slowest.rank} waits for data {waits:.0%} of the time, the others {others_wait:.0%}"
    )
    work_ms = [rank.work_ms for rank in trials[0].ranks]
    slowest_ms = work_ms.pop(slowest.rank)
    others_ms = [ms for ms in work_ms if ms is not None]
    if slowest_ms is not None and others_ms:
        usual_ms = statistics.median(others_ms)
        if slowest_ms < _STRAGGLER_SLOWDOWN * usual_ms:
            return None
        evidence += f", and its samples take {slowest_ms / usual_ms:.1f}× as long"
    advice = (
        f"Check the storage, cores and share of the data of rank {slowest.rank} on "
        f"{slowest.host}; if its samples cost more, use sampler=flop_balance."
    )
    return _Bottleneck("straggler", evidence, advice)


def _slow_startup(
    trials: Sequence[Trial], times: _TimeBreakdown, details: Details
) -> _Bottleneck | None:
    """Blame the starts of epochs, if they take much of the window while the workers idle.

    Slow workers also make an epoch's first batch late, but they are busy meanwhile.
    """
    share = sum(trial.starting_s for trial in trials) / sum(trial.seconds for trial in trials)
    busy = times.cores_used / times.cores if times.workers_busy is None else times.workers_busy
    if share < _STARTUP_SHARE or busy > _IDLE_SHARE:
        return None
    evidence = f"{share:.0%} of the time goes to waiting for an epoch's first batch"
    if details.persistent is False and times.workers:
        advice = "Keep the workers between epochs, with persistent_workers=True."
    else:
        advice = "Use longer epochs, and move set-up out of __iter__ and worker_init_fn."
    return _Bottleneck("startup", evidence, advice)


def _guess_from_cpu_use(times: _TimeBreakdown, details: Details) -> _Bottleneck:
    """Judge a loader whose stages can't be timed: it computes if it is busy, or else it waits."""
    evidence = f"the loader keeps {times.cores_used:.2f} cores busy, and its stages can't be seen"
    if times.cores_used > 0.7:
        advice = "Give it more processes or threads, or less to compute; profile=true shows where."
        return _Bottleneck("transform", evidence, advice)
    if times.cores_used < 0.3 and details.device == "cpu":
        return _Bottleneck("read", evidence, "Keep more reads in flight, or use faster storage.")
    advice = "Name its DataLoader or dataset as data.target instead."
    return _Bottleneck("unknown", evidence, advice)


def _slowest_stage(times: _TimeBreakdown, details: Details, runs_user_code: bool) -> _Bottleneck:
    """Blame the stage that adds most to the time between samples."""
    delay_ms, stage_ms = times.delay_ms, times.stage_ms
    stage, runner_up = sorted(delay_ms, key=delay_ms.__getitem__, reverse=True)[:2]
    dali_is_untimed = details.dali_reader is not None and not any(times.worker_ms.values())
    if not delay_ms[stage] or dali_is_untimed:
        return _Bottleneck("unknown", "no stage could be timed", "Try backend=torch_loader.")

    evidence = f"{stage} takes {stage_ms[stage]:.3g} of a sample's {sum(stage_ms.values()):.3g} ms"
    if times.workers_busy is not None and times.workers:
        evidence += f"; workers are busy {min(1, times.workers_busy):.0%} of the time"
    evidence += f", on {times.cores_used:.1f} of {times.cores} cores"
    runs_in_rank = times.rank_ms.get(stage, 0) > delay_ms[stage] / 2

    if runs_user_code:  # the timers see only part of it, so blame a stage only in a clear case
        advice = "Run it again with profile=true."
        if not runs_in_rank and (times.workers_busy or 1) < _IDLE_SHARE / 2:
            return _Bottleneck("unknown", f"{evidence}, but the workers mostly idle", advice)
        if delay_ms[stage] < _CLEAR_LEAD * delay_ms[runner_up]:
            return _Bottleneck("unknown", f"{evidence}, but {runner_up} weighs as much", advice)
    return _Bottleneck(stage, evidence, _stage_advice(stage, runs_in_rank, times, details))


def _stage_advice(stage: str, runs_in_rank: bool, times: _TimeBreakdown, details: Details) -> str:
    workers_key = "num_workers" if details.as_is else "backend.workers"
    if stage == "read":
        return f"Raise {workers_key}, past the cores if need be, or use faster storage."
    if stage == "transfer":
        return "Send fewer, smaller tensors: uint8 pixels, larger batches, pinned memory."
    if runs_in_rank:
        return "Make batches smaller in bytes: one thread builds them, so workers won't help."
    if times.workers < times.cores and times.cores_used < _SATURATED_SHARE * times.cores:
        return f"Cores are idle: raise {workers_key} to {times.cores}."
    return {
        "decode": "Add cores, store the data smaller, or decode on a GPU with backend=dali_gpu.",
        "transform": "Add cores, or precompute the transform or move it to the GPU.",
        "collate": "Make the collate function work on whole arrays, or add cores.",
    }[stage]


def _cores_per_gpu(trials: Sequence[Trial]) -> float | None:
    """Return the cores that it takes to keep up: the loader's CPU time over the step's time."""
    ranks = [rank for trial in trials for rank in trial.ranks]
    stepping_s = sum(rank.step_s for rank in ranks)
    return sum(rank.cpu_s for rank in ranks) / stepping_s if stepping_s else None
