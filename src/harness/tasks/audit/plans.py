"""Checking one of our plans whole, for any number of ranks, without reading a sample."""

from harness.loading.assembly import sharding_of
from harness.loading.config import LoaderConfig
from harness.loading.plan import Catalog
from harness.loading.samplers.choose import build_sampler, plan_pieces
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.recording import Clock, record_plan


def plan_ledger(
    config: LoaderConfig, catalog: Catalog, rank: int, world_size: int, epoch: int, clock: Clock
) -> EpochLog:
    """A stream's plan is of pieces, and counts as one step."""
    share = sharding_of(config, rank, world_size)
    if clock.is_up():
        return EpochLog(rank, "id")
    if catalog.stream:
        pieces = plan_pieces(config.sampler, catalog.stream, share).pieces(epoch)
        return record_plan([pieces], rank, None, clock)
    steps = build_sampler(config.sampler, catalog, share).plan(epoch).walk(0)
    return record_plan((step.ids for step in steps), rank, catalog.costs, clock)
