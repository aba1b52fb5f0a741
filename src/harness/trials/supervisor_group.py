"""The supervisors of one run.

Started alone, one supervisor runs every rank. Under torchrun or srun each task is a supervisor
with one rank, which it starts afresh for every trial.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from harness.results.result import Result
from harness.system.errors import HarnessError
from harness.trials.protocol import StoreAddress

T = TypeVar("T")


class SupervisorGroup:
    """The supervisors of a run, as one of them sees them. This class is a lone supervisor."""

    def __init__(self, ranks: int) -> None:
        self.ranks = list(range(ranks))  # those that this supervisor starts
        self.world_size = ranks
        self.is_leader = True  # prepares the data and writes the result
        self.is_node_leader = True  # looks after the node's page cache

    def all_gather(self, value: Any) -> list[Any]:
        """Return every supervisor's value, in order of rank."""
        return [value]

    def run_together(self, work: Callable[[], T]) -> T:
        """Do this supervisor's work and wait for the others'. If any fails, all raise."""
        return work()

    def next_store(self) -> StoreAddress | None:
        """Return where the next trial's ranks meet, or None if this supervisor starts them all."""
        return None

    def abort_trial(self) -> None:
        """Tell the other supervisors that the current trial has failed."""

    def trial_aborted(self) -> bool:
        return False

    def has_lost_follower(self) -> bool:
        """Say whether another supervisor has gone silent during the current trial."""
        return False

    def explain_interruption(self) -> HarnessError | None:
        """Return the failure of another supervisor, if that is why this one got a signal."""
        return None

    def leave(self, result: Result) -> int:
        """Leave the job, once the leader has written its result, and return its exit status."""
        return result.exit_code
