"""Turns what a process wrote about its loaders into the evidence about time."""

from array import array
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from harness.evidence.timing import STEP_SAMPLES, RankTiming
from harness.system.processes import CpuUse
from harness.tasks.watch.files import MAKING_COUNTERS, LoaderFigures, ProcessFigures, RankLoader

_LEAST_OPEN_WAIT_S = 1  # a shorter one may be hidden behind the GPU's work, and matters little


def as_timed(process: ProcessFigures) -> ProcessFigures:
    """Return the figures with any open wait counted, and each wrapper joined with its loader."""
    loaders = {each.number: _with_open_wait(each, process) for each in process.loaders}
    renamed = {}
    for outer in list(loaders.values()):
        inners = [each for each in loaders.values() if each.inside == outer.number]
        if len(inners) == 1 and (outer.is_wrapper or (inners[0].tally.steps and outer.tally.steps)):
            loaders[inners[0].number] = _joined(outer, inners[0])
            del loaders[outer.number]
            renamed[str(outer.number)] = str(inners[0].number)
    for number, each in loaders.items():
        shared = {renamed.get(key, key): wait_s for key, wait_s in each.shared_waits_s.items()}
        loaders[number] = replace(each, shared_waits_s=shared)
    return replace(process, loaders=list(loaders.values()))


def timing_of(rank: RankLoader, counted_ranks: Collection[int]) -> RankTiming:
    process, loader = rank
    tally, settings = loader.tally, loader.settings
    cpu_ns = sum(tally.counters.get(name, 0) for name in (*MAKING_COUNTERS, "main_transfer_ns"))
    return RankTiming(
        tally,
        rank=process.rank,
        host=process.host,
        device="cuda" if process.has_gpu else "cpu",
        cores=process.cores,
        is_replica=process.rank not in counted_ranks,
        queue_depth=max(1, (settings["workers"] or 0) * (settings["prefetch"] or 0)),
        loader_cpu_s=cpu_ns / 1e9,
        # The use of the cores during this loader's loop is taken to be the whole job's average.
        cpu=CpuUse._make(process.cpu_rates).scaled(tally.seconds) if process.cpu_rates else None,
        peak_pss_mb=(process.peak_memory_bytes or 0) / 1e6 or None,
        blind_spot=_blind_spot(process, loader),
    )


def seconds_after(rank: RankLoader) -> float:
    """Return how long the process ran after this loader's last step, with no loader in use."""
    process, ended_at = rank.process, rank.loader.tally.ended_at
    if not ended_at:
        return 0
    later = [each.tally for each in process.loaders if each.tally.ended_at > ended_at]
    in_use_s = sum(min(tally.seconds, tally.ended_at - ended_at) for tally in later)
    return max(0, process.written_at - ended_at - in_use_s)


def _blind_spot(process: ProcessFigures, loader: LoaderFigures) -> str | None:
    if loader.inside is not None and (loader.is_on_thread or process.has_gpu):
        return f"training waits for loader {loader.inside}, which takes its batches"
    if loader.is_on_thread:
        return (
            "a background thread takes its batches. Name the function that hands them to training "
            "with watch.function"
        )
    if name := process.unseen_accelerator:
        return f"{name} may be working while the script waits for a batch"
    return None


def _with_open_wait(loader: LoaderFigures, process: ProcessFigures) -> LoaderFigures:
    """Count the wait that the process was in when it last wrote, as for a worker that hangs."""
    since = process.waiting_since
    if since is None or process.waiting_for != loader.number or not loader.tally.steps:
        return loader
    if process.written_at - since < _LEAST_OPEN_WAIT_S:
        return loader
    tally = loader.tally.copy()
    wait_s = process.written_at - since
    tally.add(
        0, {"open_wait_ns": round(1e9 * wait_s)}, False, wait_s, at=max(since, tally.ended_at)
    )
    return replace(loader, tally=tally)


def _joined(outer: LoaderFigures, inner: LoaderFigures) -> LoaderFigures:
    """Return the inner loader's figures, with the times of the one that training waits for."""
    tally, counters = outer.tally.copy(), inner.tally.counters.copy()
    per_step = max(1, round(inner.batches / max(1, outer.batches)))
    if inner.is_on_thread and not outer.is_wrapper:  # it may be any number of batches ahead
        sizes = [each.samples / each.steps for each in (tally, inner.tally)]
        per_step = min(per_step, max(1, round(sizes[0] / max(1, sizes[1]))))
    if "handover_ns" in counters and tally.wait_s < inner.tally.wait_s:
        counters["handover_ns"] = int(counters["handover_ns"] * tally.wait_s / inner.tally.wait_s)
    tally.counters = counters | {n: v for n, v in tally.counters.items() if n in STEP_SAMPLES}
    if "restarts" in outer.tally.counters:
        tally.counters["restarts"] = outer.tally.counters["restarts"]
    if outer.is_count_guessed and not inner.is_count_guessed and inner.tally.steps:
        size = per_step * inner.tally.samples / inner.tally.steps
        moments = np.array(tally.moments).reshape(-1, 4)
        moments[:, 2] = size * moments[:, 1]
        tally.samples, tally.moments = round(size * tally.steps), array("d", moments.tobytes())
    per_step = 1 if outer.is_wrapper else per_step
    return replace(
        inner,
        batches=min(inner.batches, outer.batches * per_step) or outer.batches,
        epochs=inner.epochs or outer.epochs,
        tally=tally,
        shared_waits_s=outer.shared_waits_s,
        inside=outer.inside,
        batches_per_step=per_step,
        is_on_thread=outer.is_on_thread,
        is_count_guessed=outer.is_count_guessed and inner.is_count_guessed,
    )
