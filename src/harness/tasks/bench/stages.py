"""Where a sample's time goes, from the counts that came with the batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.results.record import Trial

STAGES = ("read", "decode", "transform", "collate", "transfer")


@dataclass(frozen=True)
class Load:
    """Of one rank, on average. Times are milliseconds for each sample."""

    in_workers: dict[str, float]  # by stage, blocked time included
    in_rank: dict[str, float]  # on the thread that hands batches on
    blocked_ms: float
    workers: int
    cores: int
    busy_share: float | None  # of the workers' time; None if DALI's threads do the work
    cores_used: float

    @property
    def stage_ms(self) -> dict[str, float]:
        both = {s: self.in_workers.get(s, 0) + self.in_rank.get(s, 0) for s in STAGES}
        return {stage: ms for stage, ms in both.items() if ms}

    @property
    def delays(self) -> dict[str, float]:
        """What each stage adds to the time between samples, given how many work at it."""
        workers = max(1, self.workers)
        delays = {
            stage: self.in_workers.get(stage, 0) / min(workers, self.cores) for stage in STAGES
        }
        delays["read"] += self.blocked_ms / workers - self.blocked_ms / min(workers, self.cores)
        return {stage: ms + self.in_rank.get(stage, 0) for stage, ms in delays.items()}


def load_of(trials: Sequence[Trial], details: dict[str, Any]) -> Load:
    amounts: Counter[str] = Counter()
    for trial in trials:
        amounts.update(trial.amounts)
    ranks = [rank for trial in trials for rank in trial.ranks]
    seconds, samples = sum(rank.seconds for rank in ranks), sum(rank.samples for rank in ranks)
    read, workers = amounts["samples_read"] or samples, details.get("workers", 0)
    blocked_ms, by_dali = amounts["blocked_ns"] / read / 1e6, trials[0].dali_stage_ms
    in_workers = {s: amounts[f"{s}_ns"] / read / 1e6 + by_dali.get(s, 0) for s in STAGES}
    in_workers["read"] += blocked_ms
    is_timed = (
        amounts["busy_ns"] and details.get("dali_stages", "transport only") == "transport only"
    )
    return Load(
        in_workers=in_workers,
        in_rank={stage: amounts[f"main_{stage}_ns"] / samples / 1e6 for stage in STAGES[-2:]},
        blocked_ms=blocked_ms,
        workers=workers,
        cores=min(rank.cores for rank in ranks),
        busy_share=amounts["busy_ns"] / 1e9 / seconds / max(1, workers) if is_timed else None,
        cores_used=sum(rank.cpu_s for rank in ranks) / seconds,
    )
