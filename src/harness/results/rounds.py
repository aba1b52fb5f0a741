"""The schedule of rounds in which competing settings take their repeats.

A round has one trial of each setting, so `compare_rates` can pair the trials by round. Sweeps, the
tuner and the benchmarks all use this schedule.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar


class RepeatLimits(NamedTuple):
    """How many repeats a job takes."""

    least: int  # that every job takes
    most: int  # that a job may take while it is undecided against the best

    @property
    def looks(self) -> int:
        """The number of interim comparisons. More of them widen the interval."""
        return self.most - self.least + 1


class Competitor(Protocol):
    """What `rounds_until_decided` needs to know of a job."""

    limits: RepeatLimits
    taken: int  # repeats so far
    has_failed: bool


T = TypeVar("T")
C = TypeVar("C", bound=Competitor)


def take_turns(rounds: Iterable[Sequence[T]], first_round: int = 0) -> Iterator[tuple[int, T]]:
    """Yield each round's number with each of its entries. The caller runs that entry's trial.

    Every other round runs in reverse, so that a steady drift in the machine's speed favours no
    entry. `rounds` is read lazily, so a generator can choose each round from the results so far.
    """
    for count, entries in enumerate(rounds):
        for entry in reversed(entries) if count % 2 else entries:
            yield first_round + count, entry


def rounds_until_decided(
    jobs: Sequence[C], contenders: Callable[[], Iterable[Sequence[C]]]
) -> Iterator[list[C]]:
    """Yield the jobs of each round: all that lack their least repeats, and then the undecided.

    For each kind of work, `contenders` returns the best job and then those that are undecided
    against it.
    """

    def may_go_on(job: C) -> bool:
        return not job.has_failed and job.taken < job.limits.most

    while True:
        due = [job for job in jobs if may_go_on(job) and job.taken < job.limits.least]
        for best, *undecided in () if due else contenders():
            rivals = list(filter(may_go_on, undecided))
            if rivals and may_go_on(best):
                due += [job for job in jobs if job is best or job in rivals]
        if not due:
            return
        yield due
