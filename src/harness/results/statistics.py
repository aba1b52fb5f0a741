"""From the raw figures of repeats to a run's metrics."""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from harness.results.record import Interval, Metrics, Trial


def mean_interval(values: Sequence[float]) -> Interval:
    """A 95% t-interval. It is over repeats, since one repeat's batches are correlated."""
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Interval(mean=mean)
    from scipy.special import stdtrit  # slow to import, and reports never need it

    margin = stdtrit(len(values) - 1, 0.975) * statistics.stdev(values) / len(values) ** 0.5
    return Interval(mean=mean, low=max(0.0, mean - margin), high=mean + margin)


def bounds(rate: Interval) -> tuple[float, float]:
    """Low and high. Without an interval, both are the mean."""
    mean = rate.mean or 0
    return mean if rate.low is None else rate.low, mean if rate.high is None else rate.high


def spread(values: Sequence[float]) -> float:
    return (max(values) - min(values)) / statistics.fmean(values)


def summarise(trials: Sequence[Trial]) -> Metrics:
    """The mean of the rates, the greatest of the peaks, and the median of all else."""
    ours = [t for t in trials if t.amounts.get("requests") and "read_by_dali" not in t.amounts]
    return Metrics(
        mb_per_s=_median(map(_mb_per_s, trials)),
        requests_per_sample=_median(per_sample_read(trial, "requests") for trial in ours),
        retries=sum(trial.amounts.get("retries", 0) for trial in ours) if ours else None,
        fetched_over_used=_median(
            _per(t, "bytes_fetched", t.amounts.get("bytes_used")) for t in ours
        ),
        samples_per_s=mean_interval([trial.samples_per_s for trial in trials]),
        init_s=_median(max(rank.init_s for rank in trial.ranks) for trial in trials),
        first_batch_s=_median(max(rank.first_batch_s for rank in t.ranks) for t in trials),
        epoch_s=_median(trial.seconds / trial.epochs for trial in trials if trial.epochs),
        wait_p50_ms=_median(trial.wait_p50_ms for trial in trials),
        wait_p99_ms=_median(trial.wait_p99_ms for trial in trials),
        cpu_ms_per_sample=_median(
            1000 * sum(rank.cpu_s for rank in trial.ranks) / trial.samples for trial in trials
        ),
        peak_pss_mb=_peak([rank.peak_pss_mb for rank in trial.ranks] for trial in trials),
        peak_gpu_mb=_peak([rank.peak_gpu_mb for rank in trial.ranks] for trial in trials),
        utilization=_median(trial.utilization for trial in trials),
        idle_share=_median(trial.idle_share for trial in trials),
        tokens_per_s=_median(_per(t, "tokens", t.seconds) for t in trials),
        characters_per_s=_median(_per(t, "characters", t.seconds) for t in trials),
        label_0_share=_median(_per(t, "input_ends", t.samples) for t in trials),
        padding_share=_median(
            1 - trial.amounts["filled"] / trial.amounts["positions"]
            for trial in trials
            if trial.amounts.get("positions")
        ),
    )


def per_sample_read(trial: Trial, amount: str) -> float | None:
    """Reading runs ahead of delivery, so what it used is set against the samples that it read."""
    return _per(trial, amount, trial.amounts.get("samples_read"))


def _mb_per_s(trial: Trial) -> float | None:
    each = _per(trial, "bytes", trial.samples) or per_sample_read(trial, "bytes_fetched")
    return each and each * trial.samples_per_s / 1e6


def _per(trial: Trial, amount: str, unit: float | None) -> float | None:
    return trial.amounts[amount] / unit if amount in trial.amounts and unit else None


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _peak(by_trial: Iterable[list[float | None]]) -> float | None:
    totals = [sum(filter(None, ranks)) for ranks in by_trial if None not in ranks]
    return max(totals, default=None)


def idle_share(costs: ArrayLike) -> float:
    """The time that ranks would idle if a step took as long as its batch costs; [ranks, steps]."""
    by_rank = np.asarray(costs, np.float64)
    greatest = by_rank.max(axis=0).mean()
    return float(1 - by_rank.mean() / greatest) if greatest else 0.0
