"""Computing a run's metrics from the raw figures of its repeats."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from harness.results.result import Interval, Metrics, Trial

FED_UTILIZATION = 0.95  # a step that has data for this share of the time is well fed


def mean_interval(values: Sequence[float]) -> Interval:
    """Return the mean of the repeats with its 95% t-interval.

    The interval is over repeats, since the batches of one repeat are correlated. It is taken on
    the logarithms, since noise grows with the rate, and so it never reaches zero.
    """
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Interval(mean=mean)
    error = statistics.stdev(map(math.log, values)) / math.sqrt(len(values))
    factor = math.exp(student_t(len(values) - 1, 0.05) * error)
    return Interval(mean=mean, low=mean / factor, high=mean * factor)


def student_t(freedom: int, outside: float) -> float:
    """Return how many standard errors an interval spans to each side, to leave this share out."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(freedom, 1 - outside / 2))


def spread(values: Sequence[float]) -> float:
    """Return the range of the values as a share of their mean."""
    return (max(values) - min(values)) / statistics.fmean(values)


def summarise(trials: Sequence[Trial]) -> Metrics:
    """Combine the repeats: the mean of the rates, the greatest peak, and the median of all else."""
    # The requests of DALI's readers can't be counted.
    counted = [t for t in trials if t.amounts.get("requests") and "read_by_dali" not in t.amounts]
    return Metrics(
        mb_per_s=_median(map(_mb_per_s, trials)),
        requests_per_sample=_median(_per_sample_read(trial, "requests") for trial in counted),
        retries=sum(trial.amounts.get("retries", 0) for trial in counted) if counted else None,
        fetched_over_used=_median(
            _per(trial, "bytes_fetched", trial.amounts.get("bytes_used")) for trial in counted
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


def _per_sample_read(trial: Trial, amount: str) -> float | None:
    """Divide an amount by the samples read, and not those delivered, since reading runs ahead."""
    return _per(trial, amount, trial.amounts.get("samples_read"))


def _mb_per_s(trial: Trial) -> float | None:
    sample_bytes = _per(trial, "bytes", trial.samples) or _per_sample_read(trial, "bytes_fetched")
    return sample_bytes and sample_bytes * trial.samples_per_s / 1e6


def _per(trial: Trial, amount: str, unit: float | None) -> float | None:
    """Divide one of a trial's amounts by `unit`, or return None if either is missing."""
    return trial.amounts[amount] / unit if amount in trial.amounts and unit else None


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _peak(by_trial: Iterable[list[float | None]]) -> float | None:
    """Return the greatest total over the ranks, of the trials in which every rank has a value."""
    totals = [sum(filter(None, ranks)) for ranks in by_trial if None not in ranks]
    return max(totals, default=None)


def idle_share(costs: ArrayLike) -> float:
    """Return the share of time that ranks would idle if a step took as long as its batch costs.

    `costs` has the shape [ranks, steps].
    """
    by_rank = np.asarray(costs, np.float64)
    greatest = by_rank.max(axis=0).mean()
    return float(1 - by_rank.mean() / greatest) if greatest else 0.0
