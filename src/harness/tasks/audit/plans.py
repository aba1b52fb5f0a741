"""Checking one of our plans whole, for any number of ranks, without reading a sample."""

from harness.adapters.base import LoaderAdapter
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.recording import Clock, record_plan


def plan_ledger(
    adapter: LoaderAdapter, rank: int, world_size: int, epoch: int, clock: Clock
) -> EpochLog:
    if clock.is_up() or not (plan := adapter.plan_of(rank, world_size, epoch)):
        return EpochLog(rank, "id")
    return record_plan(plan.steps, rank, plan.costs, clock)
