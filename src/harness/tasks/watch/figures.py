"""Turning a watched loader's totals into the figures and diagnosis that a benchmark has."""

from collections import Counter

import numpy as np

from harness.results.details import SlowSample, WatchedLoader
from harness.results.result import Audit, RankFigures, Result, Timeline, Trial
from harness.results.statistics import summarise
from harness.system.notes import Notes
from harness.system.processes import CpuUse
from harness.system.profile import hottest
from harness.tasks.bench.caveats import straggler
from harness.tasks.bench.diagnosis import diagnose
from harness.tasks.bench.shared_cores import note_lost_cpu
from harness.tasks.watch.files import LoaderFigures
from harness.tasks.watch.loader_log import CPU_COUNTERS, wait_of_bucket
from harness.tasks.watch.loaders import JobLoader, RankLoader
from harness.tasks.watch.probe import SLOW_SAMPLES


def loader_result(ranks: JobLoader, audit: Audit) -> Result:
    """Return the result that a job with only this loader would have."""
    process, first = ranks[0]
    result = Result(audit=audit)
    details = {"loader": "DataLoader", "as_is": True, "samples": first.traits["size"]}
    details["device"] = "cuda" if process.has_gpu else "cpu"
    if any(loader.is_count_guessed for _, loader in ranks):
        details["counted_by"] = "the batch's first axis"
    result.add(Notes(first.settings | details | {"slow_samples": _slow_samples(ranks)}))

    timed = [rank for rank in ranks if rank.loader.samples and rank.loader.step_s]
    if not timed:
        result.metrics.first_batch_s = first.first_batch_s
        return result
    trial = _trial_of(timed, audit)
    if all(process.cpu_rates for process, _ in timed):
        note_lost_cpu(trial.ranks, list(map(_cpu_use, timed)))
    result.trials, result.metrics = [trial], summarise([trial])
    result.metrics.init_s = None  # the script built the loader, out of our sight
    result.add(Notes({"profile": hottest(trial.amounts)}))
    if len(timed) > 1 and [each.rank for each in trial.ranks] == list(range(len(timed))):
        result.details.straggler = straggler([trial])
    result.add(diagnose(result, runs_user_code=True))
    if trial.utilization is None:
        result.warnings.append(
            f"A background thread takes the batches of loader {first.number}, so the time that "
            "training waits for them can't be seen."
        )
    return result


def summary_of(ranks: JobLoader, result: Result) -> WatchedLoader:
    """Return a loader's entry in `details.watch`, from its `loader_result`."""
    first, details, utilization = ranks[0].loader, result.details, result.metrics.utilization
    return WatchedLoader(
        number=first.number,
        dataset=first.dataset,
        place=first.place,
        is_evaluation=first.is_evaluation,
        ranks=len(ranks),
        batches=max(loader.batches for _, loader in ranks),
        epochs=first.epochs,
        workers=details.workers,
        seconds=max(loader.seconds for _, loader in ranks),
        samples_per_s=result.metrics.samples_per_s.mean,
        counted_by=details.counted_by,
        wait_share=None if utilization is None else 1 - utilization,
        bottleneck=details.bottleneck,
        diagnosis=details.diagnosis,
        profile=details.profile or [],
        slow_samples=details.slow_samples or [],
        straggler=details.straggler,
        verdict=result.audit.verdict,
    )


def _trial_of(ranks: JobLoader, audit: Audit) -> Trial:
    loaders = [loader for _, loader in ranks]
    samples = sum(loader.samples for loader in loaders)
    seconds = max(loader.seconds for loader in loaders)
    amounts: Counter[str] = Counter()
    waits: Counter[str] = Counter()
    for loader in loaders:
        amounts.update(loader.counters)
        waits.update(loader.waits)
    # The other ranks wait for the slowest inside their step, so its wait is the job's.
    slowest = max(loaders, key=lambda loader: loader.wait_s / loader.seconds)
    is_on_thread = any(loader.is_on_thread for loader in loaders)
    return Trial(
        repeat=0,
        samples=samples,
        seconds=seconds,
        samples_per_s=samples / seconds,
        steps=max(loader.timed_batches for loader in loaders),
        warmup_steps=1,
        queue_depth=max(1, loaders[0].settings["workers"] * (loaders[0].settings["prefetch"] or 0)),
        epochs=0,
        turnover_s=None,
        starting_s=slowest.starting_s,
        wait_p50_ms=_wait_ms(waits, 0.5),
        wait_p99_ms=_wait_ms(waits, 0.99),
        utilization=None if is_on_thread else slowest.step_s / slowest.seconds,
        amounts=dict(amounts),
        audit=audit,
        timeline=_timeline(slowest, samples / slowest.samples),
        ranks=list(map(_rank_figures, ranks)),
    )


def _cpu_use(rank: RankLoader) -> CpuUse:
    """Return a rank's use of its cores during one loader's loop, at the whole job's average."""
    process, loader = rank
    cpu = CpuUse._make(process.cpu_rates or ()).scaled(loader.seconds)
    return cpu.with_waits_of_workers(loader.counters.get("queued_ns", 0))


def _rank_figures(rank: RankLoader) -> RankFigures:
    process, loader = rank
    return RankFigures(
        rank=process.rank,
        host=process.host,
        device="cuda" if process.has_gpu else "cpu",
        cores=process.cores,
        init_s=0,
        first_batch_s=loader.first_batch_s,
        samples=loader.samples,
        seconds=loader.seconds,
        wait_s=loader.wait_s,
        step_s=loader.step_s,
        meet_s=0,
        cpu_s=sum(loader.counters.get(name, 0) for name in CPU_COUNTERS) / 1e9,
        work_ms=loader.counters.get("busy_ns", 0) / loader.samples / 1e6 or None,
    )


def _wait_ms(waits: Counter[str], quantile: float) -> float:
    buckets = sorted(map(int, waits))
    totals = np.cumsum([waits[str(bucket)] for bucket in buckets])
    return 1000 * wait_of_bucket(buckets[int(np.searchsorted(totals, quantile * totals[-1]))])


def _timeline(loader: LoaderFigures, scale: float) -> Timeline:
    """Return one rank's course, with its samples scaled up to those of all ranks."""
    points = np.array(loader.progress)[1:]  # the first holds a wait, but no step yet
    if len(points) < 2:
        return Timeline()
    seconds, samples, wait_s, batches = np.diff(points, axis=0).T
    return Timeline(
        seconds=points[1:, 0].round(4).tolist(),
        samples_per_s=(scale * samples / seconds).round(2).tolist(),
        wait_ms=(1000 * wait_s / batches).round(3).tolist(),
    )


def _slow_samples(ranks: JobLoader) -> list[SlowSample]:
    slowest_first = sorted(
        (-ms, int(index), process.rank)
        for process, loader in ranks
        for index, ms in loader.slow_samples.items()
    )
    by_index: dict[int, SlowSample] = {}
    for negative_ms, index, rank in slowest_first:
        by_index.setdefault(index, SlowSample(index=index, ms=-negative_ms, rank=rank))
    return list(by_index.values())[:SLOW_SAMPLES]
