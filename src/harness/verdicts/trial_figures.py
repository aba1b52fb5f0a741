"""Computes a trial's rate, utilization and timeline from the tallies of its ranks.

`results.statistics` then averages the trials of a run.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from harness.evidence.profile import split_observed
from harness.evidence.timing import Floats, RankTiming, StepTally, wait_of_bucket
from harness.results.result import Audit, RankFigures, RankWaits, Timeline, Trial
from harness.results.statistics import idle_share
from harness.verdicts.lost_time import lost_seconds, without_startup

_MOST_SLICES, _MOST_SLICES_OF_JOB = 40, 200  # of a timeline
_LEAST_STEPS_PER_SLICE = 4
_MOST_RANK_ROWS = 32


def make_trial(
    ranks: Sequence[RankTiming], audit: Audit, repeat: int = 0, job_began: float | None = None
) -> Trial:
    """Compute a trial's figures. Its rate is all ranks' samples over the longest rank's time.

    A sum of each rank's own rate would overstate it, since the slowest rank sets the pace.
    The timeline of a watched job covers all of it, from `job_began` on.
    """
    tallies = [rank.tally for rank in ranks]
    samples = sum(rank.tally.samples for rank in ranks if not rank.is_replica)
    seconds = max(tally.seconds for tally in tallies)
    amounts: Counter[str] = Counter()
    for tally in tallies:
        amounts.update(tally.counters)
    turnovers_s = [tally.turnover_s / tally.turnovers for tally in tallies if tally.turnovers]
    lost_cpu_s = _lost_cpu_by_host(ranks)
    return Trial(
        repeat=repeat,
        samples=samples,
        seconds=seconds,
        samples_per_s=samples / seconds,
        steps=max(tally.steps for tally in tallies),
        warmup_steps=tallies[0].warmup_steps,
        queue_depth=ranks[0].queue_depth,
        epochs=ranks[0].epochs,
        turnover_s=max(turnovers_s, default=None),
        starting_s=max(
            t.turnover_s + (t.kept_waits_s[0] if t.holds_startup else 0) for t in tallies
        ),
        wait_p50_ms=_wait_ms(tallies, 0.5),
        wait_p99_ms=_wait_ms(tallies, 0.99),
        utilization=_utilization(ranks),
        idle_share=_idle_share(tallies),
        amounts=split_observed(amounts)[0],
        audit=audit,
        timeline=_timeline(ranks, job_began),
        ranks=[_rank_figures(rank, lost_cpu_s.get(rank.host)) for rank in ranks],
    )


def _rank_figures(rank: RankTiming, lost_cpu_s: float | None) -> RankFigures:
    tally = rank.tally
    read = tally.counters.get("samples_read") or tally.samples
    busy_ms = tally.counters.get("busy_ns", 0) / 1e6
    return RankFigures(
        rank=rank.rank,
        host=rank.host,
        device=rank.device,
        cores=rank.cores,
        init_s=rank.init_s,
        first_batch_s=tally.first_batch_s,
        samples=tally.samples,
        seconds=tally.seconds,
        wait_s=tally.wait_s,
        step_s=tally.step_s,
        meet_s=tally.meet_s,
        cpu_s=rank.loader_cpu_s,
        step_slowdown=rank.step_slowdown,
        lost_cpu_s=lost_cpu_s,
        peak_pss_mb=rank.peak_pss_mb,
        work_ms=busy_ms / read if busy_ms and read else None,
        blocked_ms=tally.counters.get("blocked_ns", 0) / 1e6 / read if busy_ms and read else None,
        observed=split_observed(tally.counters)[1],
    )


def _utilization(ranks: Sequence[RankTiming]) -> float | None:
    """Return the share of the loop that would be left with a perfect loader.

    The step that waits for the loader's start-up is left out. Without a step, this returns None.
    """
    tallies = [without_startup(rank.tally) for rank in ranks]
    stepping = [pair for pair in zip(ranks, tallies, strict=True) if pair[1].step_s > 0]
    if not stepping or any(rank.blind_spot for rank in ranks):
        return None
    shares = []
    for rank, tally in stepping:
        # A benchmark also sees the time that its ranks take to meet, and times the step alone.
        if tally.meet_s or rank.step_slowdown:
            shares.append(tally.step_s / (rank.step_slowdown or 1) / tally.seconds)
    tallies = [tally for _, tally in stepping]
    return min([*shares, 1 - lost_seconds(tallies) / max(tally.seconds for tally in tallies)])


def _wait_ms(tallies: Sequence[StepTally], quantile: float) -> float:
    """Return a quantile of all ranks' waits for a batch."""
    waits: Counter[int] = Counter()
    for tally in tallies:
        waits.update(tally.waits)
    if not waits:  # the only step is the start-up
        return 1000 * float(np.quantile([tally.first_batch_s for tally in tallies], quantile))
    buckets = sorted(waits)
    totals = np.cumsum([waits[bucket] for bucket in buckets])
    return 1000 * wait_of_bucket(buckets[int(np.searchsorted(totals, quantile * totals[-1]))])


def _idle_share(tallies: Sequence[StepTally]) -> float | None:
    """Compare the ranks' costs at the steps that all of them kept."""
    by_rank = [tally.kept_costs for tally in tallies]
    common = sorted(set(by_rank[0]).intersection(*by_rank[1:]))
    return idle_share([[costs[step] for step in common] for costs in by_rank]) if common else None


def _timeline(ranks: Sequence[RankTiming], job_began: float | None) -> Timeline:
    """Cut the time into equal slices, and give each one's rate and its slowest rank's mean wait.

    A slice is several steps long, so that a burst of batches doesn't show as an absurd rate.
    """
    most_slices = _MOST_SLICES if job_began is None else _MOST_SLICES_OF_JOB
    most_steps = max(rank.tally.steps for rank in ranks)
    slices = max(1, min(most_slices, most_steps // _LEAST_STEPS_PER_SLICE))
    began = job_began or 0
    edges = np.linspace(0, max(rank.tally.ended_at for rank in ranks) - began, slices + 1)
    rates, waits_s = np.zeros(slices), np.zeros(slices)
    wait_shares = {}
    for rank in ranks:
        times, *columns = rank.tally.timeline().T
        steps, samples, wait_s = (np.diff(np.interp(edges, times - began, c)) for c in columns)
        if not rank.is_replica:
            rates += samples / np.diff(edges)
        mean_wait_s = np.divide(wait_s, steps, out=np.zeros(slices), where=steps > 0)
        waits_s = np.maximum(waits_s, mean_wait_s)
        wait_shares[rank.rank] = wait_s / np.diff(edges)
    return Timeline(
        seconds=edges[1:].round(4).tolist(),
        samples_per_s=rates.round(2).tolist(),
        wait_ms=(1000 * waits_s).round(3).tolist(),
        rank_waits=_rank_waits(wait_shares) if len(ranks) > 1 else [],
    )


def _rank_waits(shares: dict[int, Floats]) -> list[RankWaits]:
    """Join neighbouring ranks into few rows. A mean would hide the one rank that holds up all."""
    ranks = sorted(shares)
    size = math.ceil(len(ranks) / _MOST_RANK_ROWS)
    return [
        RankWaits(
            first_rank=group[0],
            last_rank=group[-1],
            shares=np.max([shares[rank] for rank in group], axis=0).clip(0, 1).round(2).tolist(),
        )
        for group in (ranks[at : at + size] for at in range(0, len(ranks), size))
    ]


def _lost_cpu_by_host(ranks: Sequence[RankTiming]) -> dict[str, float]:
    """Return the CPU seconds that other programs took from each rank, on hosts that can tell.

    Waiting for a core proves nothing by itself, since more workers than cores wait for each other.
    Nor does other programs' CPU time, since they may use only what the trial leaves. The trial
    lost the lesser of the two. The ranks of one host are judged together, and share the loss.
    """
    by_host = defaultdict(list)
    for rank in ranks:
        by_host[rank.host].append(rank)
    lost_s = {}
    for host, neighbours in by_host.items():
        uses = [
            rank.cpu.with_waits_of_workers(rank.tally.counters.get("queued_ns", 0))
            for rank in neighbours
            if rank.cpu
        ]
        busy_s = {core: s for use in uses for core, s in use.busy_s_by_core.items()}
        if not busy_s or len(uses) < len(neighbours):
            continue
        others_s = sum(busy_s.values()) - sum(use.cpu_s for use in uses)
        # Under a quota, the trial may run on more cores than it can use. Others may have the rest.
        spare_cores = max(0, len(busy_s) - sum(rank.cores for rank in neighbours))
        others_s -= spare_cores * max(rank.tally.seconds for rank in neighbours)
        lost_s[host] = max(0, min(others_s, sum(use.queued_s for use in uses))) / len(neighbours)
    return lost_s
