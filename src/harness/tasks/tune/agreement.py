"""Keeps the supervisors of a torchrun or srun job in step while they tune.

Each supervisor runs the whole search, so all must decide by the same facts. Trials give them all
the same figures. Whatever else a supervisor learns from its own node goes through here.
"""

import math
import shutil
from collections.abc import Callable
from typing import Any, TypeVar

from harness.loading.backends.config import dali_version
from harness.loading.backends.workers import SHARED_MEMORY
from harness.system.errors import HarnessError
from harness.system.memory import free_memory
from harness.trials.supervisor_group import SupervisorGroup

T = TypeVar("T")


class Agreement(SupervisorGroup):
    """A job's supervisors, with answers that are the same for all. Each must ask in turn."""

    def __init__(self, supervisors: SupervisorGroup) -> None:
        self.ranks, self.world_size = supervisors.ranks, supervisors.world_size
        self.is_leader, self.is_node_leader = supervisors.is_leader, supervisors.is_node_leader
        self._supervisors = supervisors
        nodes = sum(self.all_gather(self.is_node_leader))
        self.ranks_per_node = math.ceil(self.world_size / nodes)

    def all_gather(self, value: Any) -> list[Any]:
        return self._supervisors.all_gather(value)

    def run_together(self, work: Callable[[], T]) -> T:
        """Do this supervisor's work, and raise on all of them if it failed on any.

        Elsewhere, the others hear of a failure when that supervisor leaves. But the tuner goes on.
        """
        try:
            done = work()
        except HarnessError as error:
            raise next(filter(None, self.all_gather(error))) from None
        if errors := list(filter(None, self.all_gather(None))):
            raise errors[0]
        return done

    def by_leaders_clock(self, seconds: float) -> float:
        """Return the leader's reading of a clock."""
        return float(self.all_gather(seconds)[0])

    def free_memory_mb(self) -> float:
        """Return one supervisor's share of the free memory, on the node that has least."""
        free_mb: float = min(self.all_gather(free_memory() / 1e6))
        return free_mb * len(self.ranks) / self.ranks_per_node

    def free_shared_bytes(self) -> float:
        """Return the free shared memory of the node that has least."""
        free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf
        return float(min(self.all_gather(free)))

    def all_have_dali(self) -> bool:
        return all(self.all_gather(dali_version()))
