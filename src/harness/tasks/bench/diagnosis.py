"""Says why a loader is no faster, and what to change. docs/guides/tuning.md lists the rules."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.results.details import Details, Diagnosis, Straggler
from harness.results.result import Result, Trial
from harness.results.settings import flatten
from harness.system.notes import Notes
from harness.tasks.bench.decoder_use import decoders_busy
from harness.tasks.bench.shared_cores import cores_lost

_STAGES = ("read", "decode", "transform", "collate", "transfer")
_RANK_STAGES = ("transform", "collate", "transfer")  # those that may also run in the rank's process

_FED_UTILIZATION = 0.95
_SATURATED_SHARE = 0.85  # of the cores, or of the GPU's decoders
_CLEAR_LEAD = 1.25  # of the slowest stage's delay over the next
_IDLE_SHARE = 0.5  # of the time, that idle workers are busy at most
_STRAGGLER_SLOWDOWN = 1.5  # of its samples, against the other ranks'
_STARTUP_SHARE = 0.4  # of the window, if the workers idle meanwhile
_MOST = 0.5  # of the window, whatever the workers do
_NOTABLE_SLOWDOWN = 1.05  # of the step, by the loader

_QUIET_MACHINE = "Other programs took the cores: measure again without them."


class _Bottleneck(NamedTuple):
    name: str
    evidence: str
    advice: str
    more_workers: bool = False  # whether the advice is to raise their number


class _Loader(NamedTuple):
    """What the advice must agree with, beside the figures."""

    workers_key: str  # the name under which the user sets the number of workers
    has_gpu: bool
    may_try_dali_gpu: bool
    layout: str | None  # `data.layout`, if the workload has that key
    takes_turns_with_step: bool  # if it has no workers; the built-in loader has a thread instead


@dataclass(frozen=True)
class _TimeBreakdown:
    """Where an average rank's time goes. Times are milliseconds for each sample."""

    worker_ms: dict[str, float]  # by stage; "read" includes `blocked_ms`
    rank_ms: dict[str, float]  # by stage, on the rank's thread that hands batches on
    blocked_ms: float  # in which a worker neither runs nor waits for a core
    workers: int
    cores: int
    workers_busy: float | None  # the share of their time; None if DALI's threads do the work
    cores_used: float  # by the loader
    step_cores: float  # used by the training step's thread
    cores_lost: float  # to other programs; 0 if too few to matter
    shares_gil: bool  # with the training step, which that slows

    @property
    def is_saturated(self) -> bool:
        return self.cores_used + self.step_cores >= _SATURATED_SHARE * self.cores

    def workers_busy_below(self, share: float) -> bool:
        return self.workers_busy is not None and self.workers_busy < share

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
    starting = sum(trial.starting_s for trial in trials) / sum(trial.seconds for trial in trials)
    # Utilization leaves out the first batch, so it says little of a window that is mostly that.
    bottleneck = (
        (_step_is_fed(result.metrics.utilization) if starting <= _MOST else None)
        or _slow_rank(trials, details.straggler)
        or _slow_startup(starting, times, details)
    )
    if bottleneck is None and is_opaque:
        bottleneck = _guess_from_cpu_use(times, details)
    elif bottleneck is None and details.decoder == "nvdec":
        bottleneck = _gpu_decoding(decoders_busy(trials), details.dali_pipelines)
    elif bottleneck is None:
        bottleneck = _slowest_stage(times, result, runs_user_code)
    evidence = bottleneck.evidence
    if slowdown := _step_slowdown(trials):  # no wait for a batch would show that
        evidence += f"; the step takes {slowdown:.2f}× as long as it does alone"
    diagnosis = Diagnosis(
        evidence=evidence,
        advice=bottleneck.advice,
        more_workers=bottleneck.more_workers,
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
    # Without workers, a thread reads while the step runs. If that slows the step, the two take
    # turns at the GIL, and the thread's wait for it must not pass for a wait for storage.
    shares_gil = not workers and counters["step_ns"] > 0 and _step_slowdown(trials) is not None
    if shares_gil:
        blocked_ms = max(0, blocked_ms - 1000 * _stepping_alone_s(trials) / read)
    dali_ms = trials[0].dali_stage_ms
    worker_ms = {
        stage: counters[f"{stage}_ns"] / read / 1e6 + dali_ms.get(stage, 0) for stage in _STAGES
    }
    worker_ms["read"] += blocked_ms
    workers_busy = None
    if "busy_ns" in counters and details.dali_stages in (None, "transport only"):
        workers_busy = counters["busy_ns"] / 1e9 / seconds / max(1, workers)
    return _TimeBreakdown(
        worker_ms=worker_ms,
        rank_ms={stage: counters[f"main_{stage}_ns"] / delivered / 1e6 for stage in _RANK_STAGES},
        blocked_ms=blocked_ms,
        workers=workers,
        cores=min(rank.cores for rank in ranks),
        workers_busy=workers_busy,
        cores_used=sum(rank.cpu_s for rank in ranks) / seconds,
        step_cores=counters["step_ns"] / 1e9 / seconds,
        cores_lost=cores_lost(trials),
        shares_gil=shares_gil,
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


def _slow_startup(share: float, times: _TimeBreakdown, details: Details) -> _Bottleneck | None:
    """Blame the starts of epochs, if they take most of the window, or much while workers idle.

    Slow workers also make an epoch's first batch late, but they are busy meanwhile.
    """
    busy = times.workers_busy
    if busy is None:
        busy = (times.cores_used + times.cores_lost) / times.cores
    is_idle = busy <= _IDLE_SHARE
    if share <= _MOST and not (is_idle and share >= _STARTUP_SHARE):
        return None
    evidence = f"{share:.0%} of the time goes to waiting for an epoch's first batch"
    if not is_idle:
        advice = "Use longer epochs: these end soon after the loader has filled its buffers."
    elif details.persistent is False and times.workers:
        advice = "Keep the workers between epochs, with persistent_workers=True."
    else:
        advice = "Use longer epochs, and move set-up out of __iter__ and worker_init_fn."
    return _Bottleneck("startup", evidence, advice)


def _guess_from_cpu_use(times: _TimeBreakdown, details: Details) -> _Bottleneck:
    """Judge a loader whose stages can't be timed: it computes if it is busy, or else it waits."""
    evidence = (
        f"the loader keeps {times.cores_used:.2f} cores busy{_other_users_of_cores(times)}, and "
        "its stages can't be seen"
    )
    cores_wanted = times.cores_used + times.cores_lost
    if cores_wanted > 0.7:
        if times.cores_lost:
            return _Bottleneck("transform", evidence, _QUIET_MACHINE)
        more = "cores" if times.is_saturated else "processes or threads"
        advice = f"Give it more {more}, or less to compute; profile=true shows where."
        return _Bottleneck("transform", evidence, advice, more_workers=not times.is_saturated)
    if cores_wanted < 0.3 and details.device == "cpu":
        return _Bottleneck("read", evidence, "Keep more reads in flight, or use faster storage.")
    advice = "Name its DataLoader or dataset as data.target instead."
    return _Bottleneck("unknown", evidence, advice)


def _gpu_decoding(busy: float | None, pipelines: int | None) -> _Bottleneck:
    """Judge a loader that decodes video on the GPU, by how busy the GPU's decoders are.

    CPU time would mislead, since a thread that waits for the GPU may spin. `pipelines` is None
    under sampler=native, which always has one.
    """
    if busy is None:
        evidence = "the GPU decodes, and NVML did not say how busy its decoders are"
        return _Bottleneck("unknown", evidence, "Watch the dec column of nvidia-smi dmon.")
    evidence = f"the GPU's video decoders are busy {busy:.0%} of the time"
    if busy >= _SATURATED_SHARE:
        advice = "Use more GPUs, or store the videos smaller: more cores won't help."
        return _Bottleneck("decode", evidence, advice)
    if pipelines is None:
        advice = (
            "One pipeline keeps only one decoder busy. To run several, use sampler=chunked with "
            "data.dali_reader=experimental."
        )
        return _Bottleneck("decode", evidence, advice)
    advice = (
        f"Raise backend.workers above {pipelines}, since each pipeline keeps at most one decoder "
        "busy. If that does not help, use faster storage."
    )
    return _Bottleneck("decode", evidence, advice, more_workers=True)


def _slowest_stage(times: _TimeBreakdown, result: Result, runs_user_code: bool) -> _Bottleneck:
    """Blame the stage that adds most to the time between samples."""
    delay_ms, stage_ms = times.delay_ms, times.stage_ms
    stage, runner_up = sorted(delay_ms, key=delay_ms.__getitem__, reverse=True)[:2]
    dali_is_untimed = result.details.dali_reader is not None and not any(times.worker_ms.values())
    if not delay_ms[stage] or dali_is_untimed:
        return _Bottleneck("unknown", "no stage could be timed", "Try backend=torch_loader.")

    evidence = f"{stage} takes {stage_ms[stage]:.3g} of a sample's {sum(stage_ms.values()):.3g} ms"
    if times.workers_busy is not None and times.workers:
        evidence += f"; workers are busy {min(1, times.workers_busy):.0%} of the time"
    evidence += f", on {times.cores_used:.1f} of {times.cores} cores{_other_users_of_cores(times)}"
    runs_in_rank = times.rank_ms.get(stage, 0) > delay_ms[stage] / 2

    if runs_user_code:  # the timers see only part of it, so blame a stage only in a clear case
        advice = "Run it again with profile=true."
        # Without workers, the loader can't but idle during the training step.
        could_work = times.workers or result.metrics.utilization is None
        if could_work and not runs_in_rank and times.workers_busy_below(_IDLE_SHARE / 2):
            return _Bottleneck("unknown", f"{evidence}, but the workers mostly idle", advice)
        if delay_ms[stage] < _CLEAR_LEAD * delay_ms[runner_up]:
            return _Bottleneck("unknown", f"{evidence}, but {runner_up} weighs as much", advice)
    loader = _loader_of(result, runs_user_code)
    if stage == "transfer" or runs_in_rank:
        return _Bottleneck(stage, evidence, _rank_stage_advice(stage, loader))
    return _Bottleneck(stage, evidence, *_worker_stage_advice(stage, times, loader))


def _other_users_of_cores(times: _TimeBreakdown) -> str:
    users = {"the step": times.step_cores, "other programs": times.cores_lost}
    shares = [f"{user} took {cores:.1f}" for user, cores in users.items() if cores >= 0.1]
    return f" ({' and '.join(shares)})" if shares else ""


def _loader_of(result: Result, runs_user_code: bool) -> _Loader:
    has_gpu = result.details.device == "cuda"
    is_dali_gpu = flatten(result.config).get("backend") == "dali_gpu"
    layout = result.details.layout.name if result.details.layout else None
    return _Loader(
        layout=layout,
        workers_key="num_workers" if result.details.as_is else "backend.workers",
        has_gpu=has_gpu,
        may_try_dali_gpu=has_gpu
        and not is_dali_gpu
        and not runs_user_code
        and layout in (None, "source"),
        takes_turns_with_step=bool(result.details.as_is and result.metrics.utilization),
    )


def _rank_stage_advice(stage: str, loader: _Loader) -> str:
    if stage == "transfer":
        pinned = ", pinned memory" if loader.has_gpu else ""
        return f"Send fewer, smaller tensors: uint8 pixels, larger batches{pinned}."
    if stage == "transform":
        return "The wrapper around the DataLoader does this work alone. Move it into the workers."
    return "Make batches smaller in bytes: one thread builds them, so workers won't help."


def _worker_stage_advice(stage: str, times: _TimeBreakdown, loader: _Loader) -> tuple[str, bool]:
    """Return the advice, and whether it is to raise the number of workers."""
    less_work = {
        "read": "read fewer bytes",
        "decode": "store the data smaller",
        "transform": "precompute the transform",
        "collate": "make the collate function work on whole arrays",
    }[stage]
    if stage == "decode" and loader.layout not in (None, "raw"):
        less_work = (
            f"decode only once, with data.layout={'raw' if loader.layout == 'jpeg' else 'jpeg'}"
        )
    if stage == "decode" and loader.may_try_dali_gpu:
        less_work += ", or decode on the GPU with backend=dali_gpu"
    if stage == "transform" and loader.has_gpu:
        less_work += ", or move it to the GPU"

    if times.shares_gil:
        return (
            f"The loader slows the step from inside its process: raise {loader.workers_key}.",
            True,
        )
    waits_for_storage = stage == "read" and times.blocked_ms > times.worker_ms["read"] / 2
    if times.cores_lost and not waits_for_storage:
        return _QUIET_MACHINE, False
    if loader.takes_turns_with_step and not times.workers:
        return f"Raise {loader.workers_key}: with 0, loading and the step take turns.", True
    if times.is_saturated:
        return f"Add cores, or {less_work}.", False
    if times.workers and times.workers_busy_below(_IDLE_SHARE):
        return f"The workers often idle, so more won't help: raise prefetch, or {less_work}.", False
    if stage == "read":
        advice = f"Raise {loader.workers_key}, past the cores if need be, or use faster storage."
        return advice, True
    if times.workers < times.cores:
        return f"Cores are idle: raise {loader.workers_key} to {times.cores}.", True
    return f"Cores are left unused, so more won't help: {less_work}.", False


def _step_slowdown(trials: Sequence[Trial]) -> float | None:
    """Return how much the loader slows the step, or None if that is too little to matter."""
    alone_s = _stepping_alone_s(trials)
    slowed_s = sum(rank.step_s for trial in trials for rank in trial.ranks)
    return slowed_s / alone_s if slowed_s > _NOTABLE_SLOWDOWN * alone_s else None


def _cores_per_gpu(trials: Sequence[Trial]) -> float | None:
    """Return the cores that it takes to keep up: the loader's CPU time over the step's time."""
    alone_s = _stepping_alone_s(trials)
    cpu_s = sum(rank.cpu_s for trial in trials for rank in trial.ranks)
    return cpu_s / alone_s if alone_s else None


def _stepping_alone_s(trials: Sequence[Trial]) -> float:
    return sum(rank.step_s / (rank.step_slowdown or 1) for trial in trials for rank in trial.ranks)
