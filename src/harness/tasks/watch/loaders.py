"""Finding one loader's figures in every rank of a watched job."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from harness.tasks.watch.files import LoaderFigures, ProcessFigures


class RankLoader(NamedTuple):
    process: ProcessFigures
    loader: LoaderFigures


JobLoader = list[RankLoader]  # in order of rank; a loader may run on only some of the ranks


def loaders_of_job(processes: Sequence[ProcessFigures]) -> list[JobLoader]:
    """Group the loaders by their kind, since a rank may have some that the others lack.

    If a rank was several processes, as after a restart, the one that took most batches counts.
    """
    grouped: dict[tuple[str, int], dict[int, RankLoader]] = {}
    for process in processes:
        seen: Counter[str] = Counter()
        for loader in process.loaders:
            seen[loader.kind] += 1
            by_rank = grouped.setdefault((loader.kind, seen[loader.kind]), {})
            known = by_rank.get(process.rank)
            if loader.batches > (known.loader.batches if known else 0):
                by_rank[process.rank] = RankLoader(process, loader)
    loaders = [[by_rank[rank] for rank in sorted(by_rank)] for by_rank in grouped.values()]
    return sorted(filter(None, loaders), key=lambda ranks: ranks[0].loader.number)
