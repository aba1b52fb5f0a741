"""Grouping a watched command's processes into jobs, and each job's loaders across its ranks.

A *job* is one set of ranks that ran together. A shell script may run several, in turn or at once,
and each elastic restart is another. Ranks of different jobs must never be audited together.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.tasks.watch.files import MOST_LOADERS, JobLoader, ProcessFigures, RankLoader

_CLOCK_SKEW_S = 10  # between hosts


@dataclass(frozen=True)
class WatchedJob:
    number: int  # from 0, in the order of their starts
    processes: list[ProcessFigures]  # one for each rank that iterated a loader
    loaders: dict[int, JobLoader]  # by a number that is unique in the whole command
    may_resume: bool  # it is a restart, or runs a loader that an earlier job ran

    @property
    def world_size(self) -> int:
        return self.processes[0].world_size

    @property
    def restarts(self) -> int:
        return max(process.launch.restarts for process in self.processes)

    @property
    def main(self) -> JobLoader:
        return self.loaders[self.main_number]

    @property
    def main_number(self) -> int:
        return max(self.loaders, key=lambda number: precedence(self.loaders[number]))


def precedence(ranks: JobLoader) -> tuple[bool, int]:
    """Return what makes a loader the main one: that it trains, and then its number of batches."""
    return not ranks[0].loader.is_evaluation, batches_of(ranks)


def batches_of(ranks: JobLoader) -> int:
    return max(loader.batches for _, loader in ranks)


def jobs_of(processes: Sequence[ProcessFigures]) -> list[WatchedJob]:
    """Return the jobs in which some loader gave a batch, in the order of their starts."""
    # Ranks with one parent are joined first. A rank that one job lacks, since it crashed early,
    # then can't be taken from another job.
    families = _join([_Group([each]) for each in processes], lambda p: (p.host, p.launch.parent))
    jobs: list[WatchedJob] = []
    earlier: set[tuple[Any, ...]] = set()
    next_number = 0
    for group in _join(families, lambda _: None):
        members = sorted(group.processes, key=lambda process: process.rank)
        loaders, offset = {}, next_number
        for ranks in _loaders_of(members):
            own = ranks[0].loader.number  # a DataLoader keeps it, for `data.pick`
            number = max(next_number, offset + own) if own < MOST_LOADERS else next_number
            loaders[number], next_number = ranks, number + 1
        if loaders:
            firsts = [ranks[0].loader for ranks in loaders.values()]
            identities = {(each.dataset, each.place, each.traits["size"]) for each in firsts}
            may_resume = any(group.restarts.values()) or not earlier.isdisjoint(identities)
            jobs.append(WatchedJob(len(jobs), members, loaders, may_resume))
            earlier |= identities
    return jobs


class _Group:
    """Processes that are known to belong to one job."""

    def __init__(self, processes: list[ProcessFigures]) -> None:
        self.processes: list[ProcessFigures] = []
        self.ranks: set[int] = set()
        self.restarts: dict[str, int] = {}  # by host, since each node's agent counts its own
        self.began = self.ended = min(process.launch.began for process in processes)
        self.add(processes)

    def add(self, processes: list[ProcessFigures]) -> None:
        for process in processes:
            self.processes.append(process)
            self.ranks.add(process.rank)
            self.restarts[process.host] = process.launch.restarts
            self.ended = max(self.ended, process.written_at)

    def ran_with(self, later: "_Group") -> bool:
        """Say whether a group that began no earlier may be more ranks of the same job."""
        hosts = later.restarts.keys() & self.restarts.keys()
        return (
            self.ranks.isdisjoint(later.ranks)
            and all(self.restarts[host] == later.restarts[host] for host in hosts)
            and later.began <= self.ended + (0 if hosts else _CLOCK_SKEW_S)
        )


def _join(groups: list[_Group], key: Callable[[ProcessFigures], Hashable]) -> list[_Group]:
    """Join the groups that ran together, if they have the same launch and the same key."""
    joined, by_key = [], defaultdict[Hashable, list[_Group]](list)
    for group in sorted(groups, key=lambda group: group.began):
        first = group.processes[0]
        candidates = by_key[first.launch.run, first.world_size, key(first)]
        if match := next((each for each in reversed(candidates) if each.ran_with(group)), None):
            match.add(group.processes)
        else:
            candidates.append(group)
            joined.append(group)
    return joined


def _loaders_of(processes: Sequence[ProcessFigures]) -> list[JobLoader]:
    """Group one job's loaders by their kind, since a rank may have some that the others lack."""
    grouped: dict[tuple[str, int], JobLoader] = defaultdict(list)
    for process in processes:
        seen: Counter[str] = Counter()
        for loader in process.loaders:
            seen[loader.kind] += 1
            if loader.batches:
                grouped[loader.kind, seen[loader.kind]].append(RankLoader(process, loader))
    return sorted(grouped.values(), key=lambda ranks: ranks[0].loader.number)
