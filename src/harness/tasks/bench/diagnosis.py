"""Why a loader is no faster, and what to change. docs/tuning.md gives the rules."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.results.record import Result, Trial
from harness.system.notes import Notes
from harness.tasks.bench.stages import Load, load_of

_FED = 0.95
_SATURATED = 0.85  # of the cores
_CLEARLY = 1.25
_IDLE = 0.5
_SLOWER_RANK = 1.5
_STARTING = 0.4  # of the window


class Diagnosis(NamedTuple):
    bottleneck: str
    evidence: str
    advice: str


def diagnose(result: Result) -> Notes:
    trials, details = result.trials, result.details
    load, is_users = load_of(trials, details), result.config["data"]["name"] == "custom"
    is_opaque = is_users and "workers" not in details
    found = (
        _fed(result.metrics.utilization)
        or _straggler(trials, details)
        or _startup(trials, load, details)
        or (_from_outside(load, details) if is_opaque else _by_stage(load, is_users, details))
    )
    diagnosis = {
        "evidence": found.evidence,
        "advice": found.advice,
        "stage_ms": {} if is_opaque else load.stage_ms,
        "workers_busy": None if is_opaque else load.busy_share,
        "cores_used": load.cores_used,
        "cores_per_gpu": _cores_per_gpu(trials),
    }
    return Notes({"bottleneck": found.bottleneck, "diagnosis": diagnosis})


def _fed(utilization: float | None) -> Diagnosis | None:
    if utilization is None or utilization < _FED:
        return None
    advice = "Nothing; task=tune finds the cheapest setting that still feeds it."
    return Diagnosis("none", f"the step is fed {utilization:.1%} of the time", advice)


def _straggler(trials: Sequence[Trial], details: dict[str, Any]) -> Diagnosis | None:
    """Of two nearly equal ranks the slower does all the waiting, so its work must be slower too."""
    if not (slowest := details.get("straggler")):
        return None
    waits, others = slowest["wait_share"], slowest["others_wait_share"]
    if waits < 2 * others or waits - others < 0.2:
        return None
    evidence = (
        f"rank {slowest['rank']} waits for data {waits:.0%} of the time, the others {others:.0%}"
    )
    work = [rank.work_ms for rank in trials[0].ranks]
    own, rest = work.pop(slowest["rank"]), [ms for ms in work if ms is not None]
    if own is not None and rest:
        if own < _SLOWER_RANK * statistics.median(rest):
            return None
        evidence += f", and its samples take {own / statistics.median(rest):.1f}× as long"
    advice = (
        f"Check the storage, cores and share of the data of rank {slowest['rank']} on "
        f"{slowest['host']}; if its samples cost more, use sampler=flop_balance."
    )
    return Diagnosis("straggler", evidence, advice)


def _startup(trials: Sequence[Trial], load: Load, details: dict[str, Any]) -> Diagnosis | None:
    """Slow workers also make an epoch's first batch late, but they are busy meanwhile."""
    share = sum(trial.starting_s for trial in trials) / sum(trial.seconds for trial in trials)
    busy = load.cores_used / load.cores if load.busy_share is None else load.busy_share
    if share < _STARTING or busy > _IDLE:
        return None
    advice = "Use longer epochs, and move set-up out of __iter__ and worker_init_fn."
    if details.get("persistent") is False and load.workers:
        advice = "Keep the workers between epochs, with persistent_workers=True."
    return Diagnosis(
        "startup", f"{share:.0%} of the time goes to waiting for an epoch's first batch", advice
    )


def _from_outside(load: Load, details: dict[str, Any]) -> Diagnosis:
    evidence = f"the loader keeps {load.cores_used:.2f} cores busy, and its stages can't be seen"
    if load.cores_used > 0.7:
        advice = "Give it more processes or threads, or less to compute; profile=true shows where."
        return Diagnosis("transform", evidence, advice)
    if load.cores_used < 0.3 and details["device"] == "cpu":
        return Diagnosis("read", evidence, "Keep more reads in flight, or use faster storage.")
    return Diagnosis("unknown", evidence, "Name its DataLoader or dataset as data.target instead.")


def _by_stage(load: Load, is_users: bool, details: dict[str, Any]) -> Diagnosis:
    delays = load.delays
    stage, second = sorted(delays, key=delays.__getitem__, reverse=True)[:2]
    if not delays[stage] or ("dali_reader" in details and not any(load.in_workers.values())):
        return Diagnosis("unknown", "no stage could be timed", "Try backend=torch_loader.")
    times = load.stage_ms
    evidence = f"{stage} takes {times[stage]:.3g} of a sample's {sum(times.values()):.3g} ms"
    if load.busy_share is not None and load.workers:
        evidence += f"; workers are busy {min(1, load.busy_share):.0%} of the time"
    evidence += f", on {load.cores_used:.1f} of {load.cores} cores"
    in_rank = load.in_rank.get(stage, 0) > delays[stage] / 2
    is_idle = not in_rank and (load.busy_share or 1) < _IDLE / 2
    if is_users and (is_idle or delays[stage] < _CLEARLY * delays[second]):
        doubt = "but the workers mostly idle" if is_idle else f"but {second} weighs as much"
        return Diagnosis("unknown", f"{evidence}, {doubt}", "Run it again with profile=true.")
    return Diagnosis(stage, evidence, _advice(stage, load, in_rank, details))


def _advice(stage: str, load: Load, in_rank: bool, details: dict[str, Any]) -> str:
    workers = "num_workers" if details.get("as_is") else "backend.workers"
    if stage == "read":
        return f"Raise {workers}, past the cores if need be, or use faster storage."
    if stage == "transfer":
        return "Send fewer, smaller tensors: uint8 pixels, larger batches, pinned memory."
    if in_rank:
        return "Make batches smaller in bytes: one thread builds them, so workers won't help."
    if load.workers < load.cores and load.cores_used < _SATURATED * load.cores:
        return f"Cores are idle: raise {workers} to {load.cores}."
    return {
        "decode": "Add cores, store the data smaller, or decode on a GPU with backend=dali_gpu.",
        "transform": "Add cores, or precompute the transform or move it to the GPU.",
        "collate": "Make the collate function work on whole arrays, or add cores.",
    }[stage]


def _cores_per_gpu(trials: Sequence[Trial]) -> float | None:
    """The loader's CPU time over the step's time: what it needs in order to keep up."""
    ranks = [rank for trial in trials for rank in trial.ranks]
    stepping = sum(rank.step_s for rank in ranks)
    return sum(rank.cpu_s for rank in ranks) / stepping if stepping else None
