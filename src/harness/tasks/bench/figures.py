"""Joining the ranks' readings into one trial's figures."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from harness.results.record import Audit, RankFigures, Timeline, Trial
from harness.system.errors import InputError
from harness.tasks.bench.meter import Reading

_SLICES = 40


def rank_figures(reading: Reading, **identity: Any) -> RankFigures:
    return RankFigures(
        **identity,
        first_batch_s=reading.first_batch_s,
        samples=int(reading.column("samples").sum()),
        seconds=reading.column("end")[-1],
        wait_s=reading.column("wait_s").sum(),
        step_s=reading.column("step_s").sum(),
        meet_s=reading.column("meet_s").sum(),
        cpu_s=reading.cpu_s,
    )


def combine_ranks(
    repeat: int, readings: Sequence[Reading], ranks: list[RankFigures], depth: int, audit: Audit
) -> Trial:
    first = readings[0]
    # All ranks' samples over the whole span: a sum of their own rates would overstate it.
    samples, seconds = sum(rank.samples for rank in ranks), max(rank.seconds for rank in ranks)
    if not samples:
        raise InputError(
            "The timed window held only padding. Pass data.on_error=fail to see what can't be "
            "read, or lower data.max_samples."
        )
    waits = np.stack([reading.column("wait_s") for reading in readings])
    # With no warm-up the first wait is start-up, which has its own figure.
    steady = waits if first.warmup_steps or waits.shape[1] == 1 else waits[:, 1:]
    p50, p99 = 1000 * np.percentile(steady, [50, 99])
    by_rank = (reading.turnovers_s for reading in readings)
    turnovers = np.array([max(waits) for waits in zip_longest(*by_rank, fillvalue=0)])
    epochs = first.column("epoch")
    starts = np.diff(epochs, prepend=first.epoch_before) > 0
    return Trial(
        repeat=repeat,
        samples=samples,
        seconds=seconds,
        samples_per_s=samples / seconds,
        steps=len(first.window),
        warmup_steps=first.warmup_steps,
        queue_depth=depth,
        epochs=first.epochs,
        turnover_s=turnovers.mean() if len(turnovers) else None,
        starting_s=waits[:, starts].max(axis=0).sum(),
        wait_p50_ms=p50,
        wait_p99_ms=p99,
        utilization=_utilization(readings),
        audit=audit,
        timeline=_timeline(readings, waits.max(axis=0)),
        ranks=ranks,
    )


def _utilization(readings: Sequence[Reading]) -> float | None:
    """Step time over total time. The very first step, which waits for start-up, is left out."""
    first = 0 if readings[0].warmup_steps else 1
    stepping = sum(reading.column("step_s")[first:].sum() for reading in readings)
    ends = [reading.column("end") for reading in readings]
    total = sum(end[-1] - (end[0] if first else 0) for end in ends)
    return float(stepping / total) if stepping else None


def _timeline(readings: Sequence[Reading], waits: Any) -> Timeline:
    """In slices of equal time, and several steps long, so that a burst shows as no absurd rate."""
    samples = np.sum([reading.column("samples") for reading in readings], axis=0)
    ends = np.append(0, readings[0].column("end"))
    edges = np.linspace(0, ends[-1], max(1, min(_SLICES, len(samples) // 4)) + 1)

    def sliced(by_step: Any) -> Any:
        totals = np.interp(edges[1:], ends, np.append(0, np.cumsum(by_step)))
        return np.diff(totals, prepend=0)

    return Timeline(
        seconds=edges[1:].round(4).tolist(),
        samples_per_s=(sliced(samples) / np.diff(edges)).round(2).tolist(),
        wait_ms=(1000 * sliced(waits) / sliced(np.ones(len(samples)))).round(3).tolist(),
    )
