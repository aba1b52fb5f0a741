"""Checking one of our plans whole, for any number of ranks, without reading a sample."""

from harness.audit.ledger import Ledger
from harness.audit.recording import Clock, record_plan
from harness.contracts.plan import Catalog
from harness.loader.assembly import share_of
from harness.loader.config import LoaderConfig
from harness.samplers.choose import build_sampler, plan_pieces


def plan_ledger(
    config: LoaderConfig, catalog: Catalog, rank: int, world_size: int, epoch: int, clock: Clock
) -> Ledger:
    """A stream's plan is of pieces, and counts as one step."""
    share = share_of(config, rank, world_size)
    if clock.is_up():
        return Ledger(rank, "id")
    if catalog.stream:
        pieces = plan_pieces(config.sampler, catalog.stream, share).pieces(epoch)
        return record_plan([pieces], rank, None, clock)
    steps = build_sampler(config.sampler, catalog, share).plan(epoch).walk(0)
    return record_plan((step.ids for step in steps), rank, catalog.costs, clock)
