"""Works out how much of the cores other programs took from a trial.

Waiting for a core proves nothing by itself, since more workers than cores wait for each other.
Nor does other programs' CPU time, since they may use only what the trial leaves. The trial lost
the lesser of the two.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from harness.results.result import RankFigures, Trial
from harness.system.processes import CpuUse

_NOTABLE_SHARE = 0.15  # of the CPU time that the trial asked for
_NOTABLE_CORES = 0.1
_NOTABLE_S = 0.1  # the kernel counts each core's time in ticks of 10 ms


def note_lost_cpu(ranks: Sequence[RankFigures], uses: Sequence[CpuUse]) -> None:
    """Set each rank's `lost_cpu_s`. The ranks of one host are judged together, and share it."""
    for host in {rank.host for rank in ranks}:
        neighbours = [rank for rank in ranks if rank.host == host]
        host_uses = [use for rank, use in zip(ranks, uses, strict=True) if rank.host == host]
        busy_s = {core: s for use in host_uses for core, s in use.busy_s_by_core.items()}
        if not busy_s:  # the system doesn't say
            continue
        others_s = sum(busy_s.values()) - sum(use.cpu_s for use in host_uses)
        # Under a quota, the trial may run on more cores than it can use. Others may have the rest.
        spare_cores = max(0, len(busy_s) - sum(rank.cores for rank in neighbours))
        others_s -= spare_cores * max(rank.seconds for rank in neighbours)
        lost_s = max(0, min(others_s, sum(use.queued_s for use in host_uses)))
        for rank in neighbours:
            rank.lost_cpu_s = lost_s / len(neighbours)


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
