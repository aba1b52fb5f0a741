"""Why a loop waits for its loader, and what to change. docs/guides/tuning.md lists the causes.

Each cause is one function of `Evidence`, which returns None where the cause does not apply. Those
about workers, cores and time are here, and those about the loader's code in `code_causes`.
"""

import math
import re
import statistics
from collections.abc import Callable
from dataclasses import replace

from harness.evidence.profile import Profile
from harness.report.formatting import counted, figure, times
from harness.results.details import Cause
from harness.results.statistics import FED_UTILIZATION
from harness.verdicts import code_causes
from harness.verdicts.cause_evidence import Evidence, Found, at
from harness.verdicts.profile import READ, Spot, place_of, total_ms
from harness.verdicts.time_breakdown import IDLE_SHARE

_LEAST_GAIN = 1.05
_BUSY_SHARE = 0.7
_STRAGGLER_SLOWDOWN = 1.5  # of its samples, against the other ranks'
_SMALL_FILE_BYTES = 10**6
# A cure that removes work is preferred to one that spreads it, unless that gains clearly more.
_SPREADS = 0.85


def find_causes(evidence: Evidence) -> list[Cause]:
    """Return the causes, best first. A step that is well fed has none."""
    if (evidence.utilization or 0) >= FED_UTILIZATION or evidence.is_blind:
        return []
    ranked = []
    # Threads that fight for cores slow every line, so other causes' figures would mislead.
    rules = [too_many_threads] if _oversubscribed(evidence) else _RULES
    if _waits_for_restarts(evidence):  # nothing is read ahead, so no other cure would work
        rules = [worker_restarts]
    for rule in rules:
        if (found := rule(evidence)) and (found.gain is None or found.gain >= _LEAST_GAIN):
            ranked.append((found.rank or found.gain or 1, _worded(rule.__name__, found, evidence)))
    return [cause for _, cause in sorted(ranked, key=lambda pair: -pair[0])]


def _worded(name: str, found: Found, evidence: Evidence) -> Cause:
    subject = "the loop" if evidence.loop.step_ms else "the loader"
    gain = None if found.gain is None else math.floor(100 * found.gain) / 100
    if gain is None:
        outcome = "The gain is not known."
    elif found.condition:
        outcome = f"{found.condition}, {subject} would be {times(gain)} as fast."
    else:
        outcome = f"That should make {subject} about {times(gain)} as fast."
    return Cause(
        cause=name,
        message=f"{found.evidence} {found.cure} {outcome}",
        gain=gain,
        is_upper_bound=found.condition is not None,
        cure=found.cure,
        place=found.place,
        code=found.code,
    )


def few_workers(e: Evidence) -> Found | None:
    loop = e.loop
    if not e.has_own_workers or (e.workers and e.waits_for_storage):
        return None
    if e.workers and not e.are_workers_busy(_BUSY_SHARE):
        return None
    if e.times.shares_gil and not e.loader.as_is:
        evidence = "The loader's thread takes turns with the step at Python's GIL."
        return Found(evidence, f"Raise {e.workers_key}.", None, rank=2)
    better = loop.with_enough_workers()
    if better.workers <= loop.workers:
        return None
    if e.workers:
        evidence = f"With {counted(e.workers, 'worker')}, a sample takes {figure(loop.work_ms)} ms"
    else:
        evidence = f"There are no workers, and a sample takes {figure(loop.work_ms)} ms to load"
    used = e.times.cores_used + e.times.step_cores
    evidence += f", while {used:.1f} of {counted(loop.cores, 'core')} are in use."
    gain = loop.gain(better)
    cure, code = e.setting_workers(better.workers)
    return Found(evidence, cure, gain, code=code, rank=_SPREADS * gain)


def few_cores(e: Evidence) -> Found | None:
    loop = e.loop
    if e.spare_cores_when_pinned and loop.cpu_ms > loop.blocked_ms:
        cores = e.spare_cores_when_pinned
        freed = replace(loop, cores=cores)
        if loop.workers < 2:
            freed = freed.with_enough_workers()
        more = f", and {e.workers_key}={freed.workers}" if freed.workers > loop.workers else ""
        return Found(
            f"The loader is pinned to one core, though {cores} are there for it.",
            f"Reset the CPU affinity{more}. Under Slurm, ask for the cores with --cpus-per-task.",
            loop.gain(freed),
            code="os.sched_setaffinity(0, range(os.cpu_count()))  # also in worker_init_fn",
        )
    if not e.times.is_saturated or not (e.workers or loop.cores == 1):
        return None
    cores = 2 * loop.cores
    if loop.step_ms:
        cores = math.ceil((loop.cpu_ms + loop.step_cpu_ms + loop.receiving_ms) / loop.step_ms)
    cores = max(loop.cores + 1, min(cores, 8 * loop.cores))
    better = replace(loop, cores=cores).with_enough_workers()
    return Found(
        f"The loader needs {figure(loop.cpu_ms)} ms of CPU a sample, and keeps "
        f"{e.times.cores_used:.1f} of {counted(loop.cores, 'core')} busy.",
        f"Add cores: give each rank {cores}, with {e.workers_key}={better.workers}.",
        loop.gain(better),
        condition="With those",
        rank=_LEAST_GAIN + 0.1,  # cores cost money, so a change to the code comes first
    )


def _waits_for_restarts(e: Evidence) -> bool:
    """Say whether each step restarts workers, or a sampler that takes longer than the batch."""
    return e.restarts_each_step and (e.workers > 0 or e.starting_ms > 2 * e.loop.work_ms)


def worker_restarts(e: Evidence) -> Found | None:
    if _waits_for_restarts(e):
        wait_ms = e.starting_ms * e.batch_size
        return Found(
            f"Each step waits {figure(wait_ms)} ms for the loader to start again, as it does with "
            "next(iter(loader)).",
            "Call iter(loader) once, before the loop, and keep the iterator.",
            1 / e.utilization if e.utilization else None,
            code="batches = iter(loader)",
            condition="If the loader then keeps up",
        )
    if not e.restarting_ms:
        return None
    key = e.loader.persistent_setting
    start_s = statistics.fmean(trial.turnover_s for trial in e.trials if trial.turnover_s)
    return Found(
        f"Each epoch waits {figure(start_s)} s for new workers to give its first batch, which is "
        f"{min(1, e.starting_ms / e.loop.measured_ms):.0%} of the time.",
        f"Keep the workers with {key}, unless the dataset changes between epochs.",
        e.loop.gain(saved_ms=min(e.restarting_ms, max(0, e.loop.unexplained_ms))),
        code=f"DataLoader(..., {key})" if e.loader.as_is else None,
    )


def slow_storage(e: Evidence) -> Found | None:
    loop = e.loop
    if not e.waits_for_storage:
        return None
    if e.workers and not e.are_workers_busy(IDLE_SHARE):
        return None
    waiting = e.code.where(lambda spot: spot.row == READ and spot.is_blocked)
    at_lock = [spot for spot in waiting if _is_at_lock(e, spot)]
    if total_ms(at_lock) > total_ms(waiting) / 5:
        return Found(
            f"A sample waits {figure(total_ms(at_lock))} of its {figure(loop.work_ms)} ms for a "
            f"lock{at(place_of(at_lock))}, so more workers won't help.",
            "Give each worker a file or a connection of its own, which needs no lock.",
            loop.gain(e.loop_without((at_lock, 1))),
            place_of(at_lock),
        )
    place = place_of(waiting)
    evidence = (
        f"A sample waits {figure(loop.blocked_ms)} of its {figure(loop.work_ms)} ms{at(place)}, "
        "as for a disk or a network."
    )
    sizes = [each.file_bytes for each in e.code.profile.decoded if each.file_bytes]
    otherwise = "use faster storage"
    if sizes and statistics.median(sizes) < _SMALL_FILE_BYTES:
        otherwise = f"pack the files, of {figure(statistics.median(sizes) / 1000)} kB, into shards"
    better = loop.with_enough_workers()
    if e.workers and e.has_own_workers and better.workers > loop.workers:
        cure, code = e.setting_workers(better.workers)
        cure += f" If the storage can't serve that many at once, {otherwise}."
        return Found(evidence, cure, loop.gain(better), place, code)
    return Found(
        evidence,
        f"{otherwise[0].upper()}{otherwise[1:]}.",
        loop.gain(loop.without(blocked_ms=loop.blocked_ms)),
        place,
        condition="Without that wait",
        rank=_SPREADS * loop.gain(loop.without(blocked_ms=loop.blocked_ms / 2)),
    )


def _is_at_lock(e: Evidence, spot: Spot) -> bool:
    if not spot.stack.frames:
        return False
    last = spot.stack.frames[-1]
    is_with_lock = re.search(r"(?i)^with \S*lock", e.code.profile.source.get(last[:2], ""))
    is_locking = spot.stack.callee in ("acquire", "flock", "lockf") and last.owner == "user"
    return bool(
        is_with_lock or is_locking or spot.is_in("multiprocessing/synchronize", "filelock/")
    )


def _oversubscribed(e: Evidence) -> bool:
    """Say whether the workers' native threads far exceed the cores."""
    seen = e.code.profile.threads
    if not seen or not e.workers:
        return False
    threads = e.workers * statistics.median(each.active for each in seen)
    runnable = e.workers * statistics.median(each.runnable for each in seen)
    cores = e.loop.cores
    return threads >= 4 * cores or (threads >= 2 * cores and runnable >= 1.7 * cores)


def too_many_threads(e: Evidence) -> Found | None:
    seen = max(e.code.profile.threads)
    calls = ["torch.set_num_threads(1)"] if seen.torch > 1 else []
    if seen.opencv > 1 and seen.active > seen.torch:
        calls.append("cv2.setNumThreads(0)")
    if not calls or seen.active > seen.torch + max(0, seen.opencv - 1):
        calls.append("threadpoolctl.threadpool_limits(1)")
    return Found(
        f"Each of {counted(e.workers, 'worker')} runs {seen.active} threads, on "
        f"{counted(e.loop.cores, 'core')} in all.",
        f"Limit them in worker_init_fn with {' and '.join(calls)}.",
        None,  # how much of the threads' time is wasted can't be seen
        code=f"{'; '.join(calls)}  # at the end of worker_init_fn",
    )


def slow_samples(e: Evidence) -> Found | None:
    loop = e.loop
    # A batch that is made but not yet handed over would be late in any order.
    late_ms = max(0, e.times.handover_ms - loop.receiving_ms)
    held_up_ms = loop.unexplained_ms - loop.fixed_ms - late_ms
    slow = [each for each in e.slow_samples if each.ms > max(5 * loop.work_ms, e.batch_ms / 2)]
    slow_batches = e.amounts["unusual_batches"]
    if not e.workers or not e.loader.runs_user_code or e.stalled_ms > held_up_ms:
        return None
    if held_up_ms <= 0 or max(slow_batches, len(slow) - e.amounts["first_batches"]) < 3:
        return None
    place = place_of(e.code.where(lambda spot: spot.stack.batch == "unusual"))
    evidence = f"{slow_batches:,} batches took far longer than the others{at(place)}"
    if slow:
        named = ", ".join(f"index {each.index} ({figure(each.ms)} ms)" for each in slow[:3])
        evidence = f"A few samples are slow{at(place)}: {named}, against {figure(loop.work_ms)} ms"
        evidence += " on average"
    longest_ms = max([each.ms for each in slow] + [trial.wait_p99_ms for trial in e.trials])
    prefetch = math.ceil(longest_ms / (e.batch_size * loop.modelled_ms) / e.workers) + 2
    deeper = f"prefetch_factor={min(prefetch, 64)}"
    if e.workers == 1 or e.loader.in_order is False:
        cure, code = f"Load further ahead, with {deeper}.", deeper
    else:
        cure = f"Set in_order=False or, if the order must be repeatable, {deeper}."
        code = "in_order=False"
    evidence += ". The batches behind them are held up."
    return Found(evidence, cure, loop.gain(saved_ms=held_up_ms), place, f"DataLoader(..., {code})")


def slow_rank(e: Evidence) -> Found | None:
    """Of two nearly equal ranks the slower does all the waiting, so its work must be slower too."""
    slowest, ranks = e.straggler, e.trials[0].ranks
    if slowest is None or slowest.wait_share < max(2 * slowest.others_wait_share, 0.05):
        return None
    its = next(rank for rank in ranks if rank.rank == slowest.rank)
    others = [rank for rank in ranks if rank is not its and rank.work_ms is not None]
    evidence = (
        f"Rank {its.rank} on {its.host} waits for data {slowest.wait_share:.0%} of the time, and "
        f"the others {slowest.others_wait_share:.0%}."
    )
    cure = f"Check the storage, cores and share of the data of rank {its.rank} on {its.host}."
    if its.work_ms is None or not others:
        if slowest.wait_share - slowest.others_wait_share < 0.2:
            return None
        return Found(evidence, cure, None, rank=math.inf)
    usual_ms = statistics.median(rank.work_ms or 0 for rank in others)
    if its.work_ms < _STRAGGLER_SLOWDOWN * usual_ms:
        return None
    evidence += f" Its samples take {figure(its.work_ms)} ms, against {figure(usual_ms)}."
    blocked_ms = (its.blocked_ms or 0) - statistics.median(r.blocked_ms or 0 for r in others)
    own, usual = e.profile_of([its]), e.profile_of(others[:8])
    if larger := _larger_data(own, usual):
        evidence += f" {larger}"
        cure = (
            "Spread the large samples over the ranks: shuffle before sharding, or balance by cost."
        )
    elif blocked_ms > (its.work_ms - usual_ms) / 2:
        evidence += " The extra time is spent waiting, as for storage."
        cure = f"Check the storage of rank {its.rank} on {its.host}, and the files that it reads."
    share = 1 - usual_ms / its.work_ms
    gain = e.loop.gain(e.loop.without(share * e.loop.cpu_ms, share * e.loop.blocked_ms))
    place = place_of(e.times_of(own, its).spots)
    return Found(
        evidence + (f" Most of it goes to {place}." if place else ""),
        cure,
        gain,
        place,
        condition="With that rank as fast as the others",
        rank=gain / _SPREADS,
    )


def _larger_data(own: Profile, usual: Profile) -> str | None:
    measures: dict[str, Callable[[Profile], list[float]]] = {
        "pictures have {} megapixels": lambda p: [d.width * d.height / 1e6 for d in p.decoded],
        "batches hold {} MB": lambda p: [batch.bytes / 1e6 for batch in p.batches],
    }
    for words, measure in measures.items():
        if measure(own) and measure(usual):
            its, theirs = statistics.median(measure(own)), statistics.median(measure(usual))
            if its > _STRAGGLER_SLOWDOWN * theirs:
                return f"Its {words.format(figure(its))}, against {figure(theirs)}."
    return None


def stall(e: Evidence) -> Found | None:
    if e.open_wait_s:
        return Found(
            f"A batch had not arrived after {figure(e.open_wait_s)} s.",
            "Look for a worker that hangs. After watch.stall_s, the harness prints where each is.",
            None,
            rank=math.inf,
        )
    if not e.stalls:
        return None
    worst = max(e.stalls, key=lambda each: each.lost_s)
    spots = e.code.where(lambda spot: spot.stack.batch == "unusual")
    # Slow batches that are too few to explain the stall must not be blamed for it.
    place = place_of(spots) if total_ms(spots) >= e.stalled_ms / 3 else None
    others = f", and {figure(sum(s.lost_s for s in e.stalls))} s in all {len(e.stalls)} stalls"
    gain = e.loop.gain(saved_ms=min(e.stalled_ms, max(0, e.loop.unexplained_ms)))
    return Found(
        f"From second {worst.at_s:,.0f} ({worst.time}), the loader stalled for "
        f"{figure(worst.seconds)} s{at(place)}. That lost {figure(worst.lost_s)} s"
        f"{others if len(e.stalls) > 1 else ''}.",
        "Look at what the storage and the node did then, and at the samples that were due.",
        gain,
        place,
        condition="Without stalls",
        rank=gain / _SPREADS,
    )


_RULES: list[Callable[[Evidence], Found | None]] = [
    stall,
    slow_rank,
    worker_restarts,
    slow_samples,
    *code_causes.RULES,
    slow_storage,
    few_workers,
    few_cores,
]
