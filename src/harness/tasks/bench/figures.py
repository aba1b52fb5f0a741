"""Computes a trial's rate and its other figures from what the meter saw on each rank.

`results.statistics` then averages the trials of a run.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.results.result import Audit, RankFigures, Timeline, Trial
from harness.system.errors import InputError
from harness.tasks.bench.meter import Measurement

_MOST_SLICES = 40  # of a timeline
_LEAST_STEPS_PER_SLICE = 4


def rank_figures(measurement: Measurement, counters: Counter[str], **known: Any) -> RankFigures:
    """Total one rank's window. `known` gives the fields that the meter doesn't measure."""
    work_ms = None
    if counters["busy_ns"] and counters["samples_read"]:
        work_ms = counters["busy_ns"] / counters["samples_read"] / 1e6
    return RankFigures(
        **known,
        first_batch_s=measurement.first_batch_s,
        samples=int(measurement.column("samples").sum()),
        seconds=measurement.column("end")[-1],
        wait_s=measurement.column("wait_s").sum(),
        step_s=measurement.column("step_s").sum(),
        meet_s=measurement.column("meet_s").sum(),
        cpu_s=max(0, measurement.cpu.cpu_s - counters["step_ns"] / 1e9),
        work_ms=work_ms,
    )


def combine_ranks(
    repeat: int,
    measurements: Sequence[Measurement],
    ranks: list[RankFigures],
    queue_depth: int,
    audit: Audit,
) -> Trial:
    """Compute the trial's figures. Its rate is all ranks' samples over the longest window.

    A sum of each rank's own rate would overstate it, since the slowest rank sets the pace.
    """
    samples = sum(rank.samples for rank in ranks)
    seconds = max(rank.seconds for rank in ranks)
    if not samples:
        raise InputError(
            "The timed window held only padding. Pass data.on_error=fail to see what can't be "
            "read, or lower data.max_samples."
        )
    rank_0 = measurements[0]  # ranks meet at every step, so all have the same steps
    waits = np.stack([each.column("wait_s") for each in measurements])  # [ranks, steps]
    # With no warm-up the first wait is start-up, which has its own figure.
    steady_waits = waits if rank_0.warmup_steps or waits.shape[1] == 1 else waits[:, 1:]
    wait_p50_ms, wait_p99_ms = 1000 * np.percentile(steady_waits, [50, 99])
    starts_epoch = np.diff(rank_0.column("epoch"), prepend=rank_0.epoch_before) > 0
    return Trial(
        repeat=repeat,
        samples=samples,
        seconds=seconds,
        samples_per_s=samples / seconds,
        steps=len(rank_0.window),
        warmup_steps=rank_0.warmup_steps,
        queue_depth=queue_depth,
        epochs=rank_0.epochs,
        turnover_s=_turnover_s(measurements),
        starting_s=waits[:, starts_epoch].max(axis=0).sum(),
        wait_p50_ms=wait_p50_ms,
        wait_p99_ms=wait_p99_ms,
        utilization=_utilization(measurements, ranks),
        audit=audit,
        timeline=_timeline(measurements, waits.max(axis=0)),
        ranks=ranks,
    )


def _turnover_s(measurements: Sequence[Measurement]) -> float | None:
    """Return the slowest rank's wait for a later epoch's first batch, averaged over epochs."""
    by_epoch = zip_longest(*(each.turnovers_s for each in measurements), fillvalue=0)
    longest_waits = [max(waits) for waits in by_epoch]
    return float(np.mean(longest_waits)) if longest_waits else None


def _utilization(measurements: Sequence[Measurement], ranks: Sequence[RankFigures]) -> float | None:
    """Return the time that the steps would take alone over total time, or None without a step.

    The trial's very first step, which waits for start-up, is left out.
    """
    skip = 0 if measurements[0].warmup_steps else 1
    stepping_s = sum(
        each.column("step_s")[skip:].sum() / (rank.step_slowdown or 1)
        for each, rank in zip(measurements, ranks, strict=True)
    )
    ends_by_rank = [each.column("end") for each in measurements]
    total_s = sum(ends[-1] - (ends[0] if skip else 0) for ends in ends_by_rank)
    return float(stepping_s / total_s) if stepping_s else None


def _timeline(measurements: Sequence[Measurement], waits: NDArray[np.float64]) -> Timeline:
    """Cut the window into slices of equal time, and give each one's rate and mean wait.

    A slice is several steps long, so that a burst of batches doesn't show as an absurd rate.
    """
    samples = np.sum([each.column("samples") for each in measurements], axis=0)
    step_ends = np.append(0, measurements[0].column("end"))
    slices = max(1, min(_MOST_SLICES, len(samples) // _LEAST_STEPS_PER_SLICE))
    edges = np.linspace(0, step_ends[-1], slices + 1)

    def by_slice(by_step: Any) -> Any:
        totals = np.interp(edges[1:], step_ends, np.append(0, np.cumsum(by_step)))
        return np.diff(totals, prepend=0)

    return Timeline(
        seconds=edges[1:].round(4).tolist(),
        samples_per_s=(by_slice(samples) / np.diff(edges)).round(2).tolist(),
        wait_ms=(1000 * by_slice(waits) / by_slice(np.ones(len(samples)))).round(3).tolist(),
    )
