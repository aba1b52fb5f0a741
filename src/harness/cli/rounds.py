"""The order in which a sweep's jobs take their repeats."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar


class RepeatLimits(NamedTuple):
    least: int  # that every job takes
    most: int  # that a job may take while it is undecided against the best

    @property
    def looks(self) -> int:
        """After how many of its rounds a job might be stopped."""
        return self.most - self.least + 1


class Competitor(Protocol):
    """What the schedule needs to know of a job."""

    limits: RepeatLimits
    taken: int  # repeats so far
    has_failed: bool


C = TypeVar("C", bound=Competitor)


def schedule(
    jobs: Sequence[C], contenders: Callable[[], Iterable[Sequence[C]]], first_round: int = 0
) -> Iterator[tuple[int, C]]:
    """Yield a round's number and the job whose turn it is. The caller runs it before going on.

    Once every job has its least repeats, `contenders` is asked before each round. For each kind of
    work, it gives the best job and then those that are undecided against it.
    """

    def may_go_on(job: C) -> bool:
        return not job.has_failed and job.taken < job.limits.most

    for number in itertools.count(first_round):
        due = [job for job in jobs if may_go_on(job) and job.taken < job.limits.least]
        for best, *undecided in () if due else contenders():
            rivals = list(filter(may_go_on, undecided))
            if rivals and may_go_on(best):
                due += [job for job in jobs if job is best or job in rivals]
        if not due:
            return
        # In reverse every other round, so that a steady drift favours no job.
        for job in reversed(due) if (number - first_round) % 2 else due:
            yield number, job
