"""Names the stage that limits a loader. docs/guides/tuning.md lists the rules.

The advice is the best cause's cure. The advice here serves only where no cause was found.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.evidence.timing import LoaderSettings
from harness.results.details import Cause, Diagnosis
from harness.results.result import Trial
from harness.results.statistics import FED_UTILIZATION
from harness.verdicts.cause_evidence import Evidence
from harness.verdicts.profile import DECODE, READ, CodeTimes, total_ms
from harness.verdicts.time_breakdown import (
    IDLE_SHARE,
    SATURATED_SHARE,
    TimeBreakdown,
    cores_per_gpu,
    step_slowdown,
    total_amounts,
)

_CLEAR_LEAD = 1.25  # of the slowest stage's delay over the next
_STARTUP_SHARE = 0.4  # of the window, if the workers idle meanwhile
_MOST_OF_WINDOW = 0.5  # a start-up that takes this much is blamed, whatever the workers do

# The causes that are a bottleneck in themselves, whichever stage is slowest.
_BOTTLENECK_OF_CAUSE = {"stall": "stall", "slow_rank": "straggler", "worker_restarts": "startup"}
_NO_CURE = "No single change was found that would help much."
_STAGE_WORDS = {
    "read": "reading",
    "decode": "decoding",
    "transform": "transforming",
    "collate": "collating",
    "transfer": "handing over",
}


class _Bottleneck(NamedTuple):
    name: str
    evidence: str
    advice: str
    more_workers: bool = False  # whether the advice is to raise their number


def diagnose(facts: Evidence, causes: Sequence[Cause]) -> tuple[str, Diagnosis]:
    """Return the name of the bottleneck, and its diagnosis. The first rule that applies wins."""
    trials, loader, utilization = facts.trials, facts.loader, facts.utilization
    times = _with_stages_of_code(facts.times, facts.code) if loader.runs_user_code else facts.times
    is_opaque = loader.runs_user_code and loader.workers is None
    starting = sum(trial.starting_s for trial in trials) / sum(trial.seconds for trial in trials)
    # Utilization leaves out the first batch, so it says little of a window that is mostly that.
    bottleneck = (
        (_step_is_fed(utilization) if starting <= _MOST_OF_WINDOW else None)
        or _of_best_cause(causes)
        or (None if facts.restarts_each_step else _slow_startup(starting, times, loader))
        or _slow_handover(trials, times, loader)
    )
    if bottleneck is None and is_opaque:
        bottleneck = _guess_from_cpu_use(times, loader)
    elif bottleneck is None and loader.uses_nvdec:
        bottleneck = _gpu_decoding(trials, loader.dali_pipelines)
    elif bottleneck is None:
        bottleneck = _slowest_stage(times, loader, has_step=utilization is not None)
    if causes:
        more_workers = (
            f"Set {facts.workers_key}" in causes[0].cure or causes[0].cause == "few_workers"
        )
        bottleneck = bottleneck._replace(advice=causes[0].cure, more_workers=more_workers)
    evidence = bottleneck.evidence
    if slowdown := step_slowdown(trials):  # no wait for a batch would show that
        evidence += f"; the step takes {slowdown:.2f}× as long as it does alone"
    diagnosis = Diagnosis(
        evidence=evidence,
        advice=bottleneck.advice,
        more_workers=bottleneck.more_workers,
        stage_ms={} if is_opaque else times.stage_ms,
        workers_busy=None if is_opaque else times.workers_busy,
        cores_used=times.cores_used,
        cores_per_gpu=cores_per_gpu(trials),
    )
    return bottleneck.name, diagnosis


def _step_is_fed(utilization: float | None) -> _Bottleneck | None:
    if utilization is None or utilization < FED_UTILIZATION:
        return None
    advice = "Nothing; task=tune finds the cheapest setting that still feeds it."
    return _Bottleneck("none", f"the step is fed {utilization:.1%} of the time", advice)


def _with_stages_of_code(times: TimeBreakdown, code: CodeTimes) -> TimeBreakdown:
    """Tell a user's reading and decoding from the transforms, which the timers can't."""
    running = code.where(lambda spot: not spot.is_blocked and not spot.stack.is_collating)
    worker_ms = dict(times.worker_ms)
    for stage in (READ, DECODE):
        share = total_ms(spot for spot in running if spot.row == stage) / (total_ms(running) or 1)
        worker_ms[stage] += share * times.worker_ms["transform"]
        worker_ms["transform"] -= share * times.worker_ms["transform"]
    return replace(times, worker_ms=worker_ms)


def _of_best_cause(causes: Sequence[Cause]) -> _Bottleneck | None:
    if not causes or causes[0].cause not in _BOTTLENECK_OF_CAUSE:
        return None
    best = causes[0]
    evidence = best.message.partition(f". {best.cure}")[0]
    return _Bottleneck(
        _BOTTLENECK_OF_CAUSE[best.cause], evidence[0].lower() + evidence[1:], best.cure
    )


def _slow_startup(share: float, times: TimeBreakdown, loader: LoaderSettings) -> _Bottleneck | None:
    """Blame the starts of epochs, if they take most of the window, or much while workers idle.

    Slow workers also make an epoch's first batch late, but they are busy meanwhile.
    """
    busy = times.workers_busy
    if busy is None:
        busy = (times.cores_used + times.cores_lost) / times.cores
    is_idle = busy <= IDLE_SHARE
    if share <= _MOST_OF_WINDOW and not (is_idle and share >= _STARTUP_SHARE):
        return None
    evidence = f"{share:.0%} of the time goes to waiting for an epoch's first batch"
    if not is_idle and (stage_ms := times.stage_ms):
        evidence += f"; {_stage_evidence(max(stage_ms, key=stage_ms.__getitem__), times)}"
    if is_idle and loader.persistent is False and times.workers:
        advice = f"Keep the workers between epochs, with {loader.persistent_setting}."
    elif not is_idle or not loader.runs_user_code:
        advice = "Use longer epochs, with more data: these end before the loader is up to speed."
    else:
        advice = "Use longer epochs, and move set-up out of __iter__ and worker_init_fn."
    return _Bottleneck("startup", evidence, advice)


def _slow_handover(
    trials: Sequence[Trial], times: TimeBreakdown, loader: LoaderSettings
) -> _Bottleneck | None:
    """Blame receiving, if the workers idle and most of the wait is for batches that are ready.

    A busy worker also hands its batches over late: its threads that send them need the GIL, which
    the next batch's work holds. That work is then the cause, and more workers do help.
    """
    handover_s = total_amounts(trials)["handover_ns"] / 1e9
    wait_s = sum(rank.wait_s for trial in trials for rank in trial.ranks)
    if handover_s <= wait_s / 2 or not times.workers_busy_below(IDLE_SHARE):
        return None
    evidence = (
        f"the workers keep up, and {min(1, handover_s / wait_s):.0%} of the wait goes to receiving "
        "batches that they had already made"
    )
    advice = "More workers won't help. Send fewer or smaller tensors"
    if loader.device == "cuda" and not loader.pin_memory:
        advice += ", or set pin_memory=True, which receives them on another thread"
    return _Bottleneck("transfer", evidence, f"{advice}.")


def _guess_from_cpu_use(times: TimeBreakdown, loader: LoaderSettings) -> _Bottleneck:
    """Judge a loader whose stages can't be timed: it computes if it is busy, or else it waits."""
    evidence = (
        f"the loader keeps {times.cores_used:.2f} cores busy{_other_users_of_cores(times)}, and "
        "its stages can't be seen"
    )
    cores_wanted = times.cores_used + times.cores_lost
    if cores_wanted > 0.7:
        more = "cores" if times.is_saturated else "processes or threads"
        advice = f"Give it more {more}, or less to compute."
        return _Bottleneck("transform", evidence, advice, more_workers=not times.is_saturated)
    if cores_wanted < 0.3 and loader.device == "cpu":
        return _Bottleneck("read", evidence, "Keep more reads in flight, or use faster storage.")
    advice = "Name its DataLoader or dataset as data.target instead."
    return _Bottleneck("unknown", evidence, advice)


def _gpu_decoding(trials: Sequence[Trial], pipelines: int | None) -> _Bottleneck:
    """Judge a loader that decodes video on the GPU, by how busy the GPU's decoders are.

    CPU time would mislead, since a thread that waits for the GPU may spin. `pipelines` is None
    under sampler=native, which always has one.
    """
    amounts = total_amounts(trials)
    if not amounts["nvdec_readings"]:
        evidence = "the GPU decodes, and NVML did not say how busy its decoders are"
        return _Bottleneck("unknown", evidence, "Watch the dec column of nvidia-smi dmon.")
    busy = amounts["nvdec_percent"] / amounts["nvdec_readings"] / 100
    evidence = f"the GPU's video decoders are busy {busy:.0%} of the time"
    if busy >= SATURATED_SHARE:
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


def _slowest_stage(times: TimeBreakdown, loader: LoaderSettings, has_step: bool) -> _Bottleneck:
    """Blame the stage that adds most to the time between samples."""
    delay_ms = times.delay_ms
    stage, runner_up = sorted(delay_ms, key=delay_ms.__getitem__, reverse=True)[:2]
    dali_is_untimed = loader.dali_reads and not any(times.worker_ms.values())
    if not delay_ms[stage] or dali_is_untimed:
        return _Bottleneck("unknown", "no stage could be timed", "Try backend=torch_loader.")

    evidence = _stage_evidence(stage, times)
    runs_in_rank = times.rank_ms.get(stage, 0) > delay_ms[stage] / 2

    # The timers see only part of a user's code, so blame a stage only in a clear case.
    if loader.runs_user_code:
        advice = _NO_CURE
        # Without workers, the loader can't but idle during the training step.
        could_work = times.workers or not has_step
        if could_work and not runs_in_rank and times.workers_busy_below(IDLE_SHARE / 2):
            return _Bottleneck("unknown", f"{evidence}, but the workers mostly idle", advice)
        if delay_ms[stage] < _CLEAR_LEAD * delay_ms[runner_up]:
            return _Bottleneck(
                "unknown", f"{evidence}, but {_STAGE_WORDS[runner_up]} weighs as much", advice
            )
    if stage == "transfer" or runs_in_rank:
        return _Bottleneck(stage, evidence, _rank_stage_advice(stage, loader))
    return _Bottleneck(stage, evidence, _worker_stage_advice(times))


def _stage_evidence(stage: str, times: TimeBreakdown) -> str:
    stage_ms, sample_ms = times.stage_ms[stage], sum(times.stage_ms.values())
    parts = [f"{_STAGE_WORDS[stage]} takes {stage_ms:.3g} of a sample's {sample_ms:.3g} ms"]
    if times.workers_busy is not None and times.workers:
        parts.append(f"the workers are busy {min(1, times.workers_busy):.0%} of the time")
    parts.append(f"the loader uses {times.cores_used:.1f} of {times.cores} cores")
    return "; ".join(parts) + _other_users_of_cores(times)


def _other_users_of_cores(times: TimeBreakdown) -> str:
    users = {"the step": times.step_cores, "other programs": times.cores_lost}
    shares = [f"{user} took {cores:.1f}" for user, cores in users.items() if cores >= 0.1]
    return f" ({' and '.join(shares)})" if shares else ""


def _rank_stage_advice(stage: str, loader: LoaderSettings) -> str:
    if stage == "transfer":
        pinned = ", pinned memory" if loader.device == "cuda" else ""
        return f"Send fewer, smaller tensors: uint8 pixels, larger batches{pinned}."
    if stage == "transform":
        return "The wrapper around the DataLoader does this work alone. Move it into the workers."
    return "Make batches smaller in bytes: one thread builds them, so workers won't help."


def _worker_stage_advice(times: TimeBreakdown) -> str:
    if times.workers and times.workers_busy_below(IDLE_SHARE):
        return "The workers often idle, so more won't help: raise prefetch."
    return _NO_CURE
