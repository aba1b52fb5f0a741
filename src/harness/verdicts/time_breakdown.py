"""Where a loader's time goes, from the stage timers that came with its batches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.evidence.timing import LoaderSettings
from harness.results.result import RankFigures, Trial

SATURATED_SHARE = 0.85  # of the cores, or of the GPU's decoders
IDLE_SHARE = 0.5  # of the time, that idle workers are busy at most

_STAGES = ("read", "decode", "transform", "collate", "transfer")
_RANK_STAGES = ("transform", "collate", "transfer")  # those that may also run in the rank's process
_NOTABLE_SLOWDOWN = 1.05  # of the step, by the loader
# A loss of CPU time to other programs matters only if it reaches all three of these.
_NOTABLE_SHARE = 0.15  # of the CPU time that the trial asked for
_NOTABLE_CORES = 0.1
_NOTABLE_S = 0.1  # the kernel counts each core's time in ticks of 10 ms


@dataclass(frozen=True)
class TimeBreakdown:
    """Where an average rank's time goes. Times are milliseconds for each sample."""

    worker_ms: dict[str, float]  # by stage; "read" includes `blocked_ms`
    rank_ms: dict[str, float]  # by stage, on the rank's thread that hands batches on
    blocked_ms: float  # in which a worker neither runs nor waits for a core
    busy_ms: float  # all of a worker's time, with its waits for a core; 0 if it is not timed
    idle_ms: float  # the part of that in which its main thread was blocked
    handover_ms: float  # of the wait, for batches that a worker had already made
    workers: int
    cores: int
    workers_busy: float | None  # the share of their time; None if DALI's threads do the work
    cores_used: float  # by the loader
    step_cores: float  # used by the training step's thread
    cores_lost: float  # to other programs; 0 if too few to matter
    shares_gil: bool  # with the training step, which that slows

    @property
    def is_saturated(self) -> bool:
        return self.cores_used + self.step_cores >= SATURATED_SHARE * self.cores

    def workers_busy_below(self, share: float) -> bool:
        return self.workers_busy is not None and self.workers_busy < share

    @property
    def stage_ms(self) -> dict[str, float]:
        """The time of each stage that took any, wherever it ran."""
        totals = {stage: self.worker_ms[stage] + self.rank_ms.get(stage, 0) for stage in _STAGES}
        return {stage: ms for stage, ms in totals.items() if ms}

    @property
    def delay_ms(self) -> dict[str, float]:
        """What each stage adds to the time between samples, given how many processes share it."""
        workers = max(1, self.workers)
        running = min(workers, self.cores)
        delays = {stage: self.worker_ms[stage] / running for stage in _STAGES}
        # Being blocked takes no core, so all the workers share that part of reading.
        delays["read"] += self.blocked_ms / workers - self.blocked_ms / running
        return {stage: ms + self.rank_ms.get(stage, 0) for stage, ms in delays.items()}


def total_amounts(trials: Iterable[Trial]) -> Counter[str]:
    total: Counter[str] = Counter()
    for trial in trials:
        total.update(trial.amounts)
    return total


def time_breakdown(trials: Sequence[Trial], loader: LoaderSettings) -> TimeBreakdown:
    """Average the stage timers' counters, which came with the batches, over ranks and trials."""
    counters = total_amounts(trials)
    ranks = [rank for trial in trials for rank in trial.ranks]
    seconds = sum(rank.seconds for rank in ranks)
    delivered = sum(rank.samples for rank in ranks)
    read = counters["samples_read"] or delivered  # workers run ahead of what is delivered
    workers = loader.workers or 0

    blocked_ms = counters["blocked_ns"] / read / 1e6
    # Without workers, a thread reads while the step runs. If that slows the step, the two take
    # turns at the GIL, and the thread's wait for it must not pass for a wait for storage.
    shares_gil = not workers and counters["step_ns"] > 0 and step_slowdown(trials) is not None
    if shares_gil:
        blocked_ms = max(0, blocked_ms - 1000 * _stepping_alone_s(trials) / read)
    dali_ms = trials[0].dali_stage_ms
    worker_ms = {
        stage: counters[f"{stage}_ns"] / read / 1e6 + dali_ms.get(stage, 0) for stage in _STAGES
    }
    worker_ms["read"] += blocked_ms
    workers_busy = None
    if "busy_ns" in counters and not loader.dali_works:
        workers_busy = counters["busy_ns"] / 1e9 / seconds / max(1, workers)
    return TimeBreakdown(
        worker_ms=worker_ms,
        rank_ms={stage: counters[f"main_{stage}_ns"] / delivered / 1e6 for stage in _RANK_STAGES},
        blocked_ms=blocked_ms,
        busy_ms=counters["busy_ns"] / read / 1e6,
        idle_ms=counters["idle_ns"] / read / 1e6,
        handover_ms=counters["handover_ns"] / delivered / 1e6,
        workers=workers,
        cores=min(rank.cores for rank in ranks),
        workers_busy=workers_busy,
        cores_used=sum(rank.cpu_s for rank in ranks) / seconds,
        step_cores=counters["step_ns"] / 1e9 / seconds,
        cores_lost=cores_lost(trials),
        shares_gil=shares_gil,
    )


def step_slowdown(trials: Sequence[Trial]) -> float | None:
    """Return how much the loader slows the step, or None if that is too little to matter."""
    alone_s = _stepping_alone_s(trials)
    slowed_s = sum(rank.step_s for trial in trials for rank in trial.ranks)
    return slowed_s / alone_s if slowed_s > _NOTABLE_SLOWDOWN * alone_s else None


def cores_per_gpu(trials: Sequence[Trial]) -> float | None:
    """Return the cores that it takes to keep up: the loader's CPU time over the step's time."""
    alone_s = _stepping_alone_s(trials)
    cpu_s = sum(rank.cpu_s for trial in trials for rank in trial.ranks)
    return cpu_s / alone_s if alone_s else None


def _stepping_alone_s(trials: Sequence[Trial]) -> float:
    return sum(rank.step_s / (rank.step_slowdown or 1) for trial in trials for rank in trial.ranks)


def cores_lost(trials: Iterable[Trial]) -> float:
    """Return the cores that a rank lost on the busiest host, or 0 if that is too few to matter."""
    by_host = defaultdict(list)
    for trial in trials:
        for rank in trial.ranks:
            by_host[rank.host].append(rank)
    return max(map(_notable_loss, by_host.values()))


def _notable_loss(ranks: Sequence[RankFigures]) -> float:
    lost_s = sum(rank.lost_cpu_s or 0 for rank in ranks)
    cores = lost_s / sum(rank.seconds for rank in ranks)
    asked_s = lost_s + sum(rank.cpu_s for rank in ranks)
    is_notable = cores >= _NOTABLE_CORES and lost_s >= max(_NOTABLE_S, _NOTABLE_SHARE * asked_s)
    return cores if is_notable else 0
