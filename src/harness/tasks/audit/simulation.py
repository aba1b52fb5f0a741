"""Rehearsing many ranks in one process, one after another."""

from contextlib import closing

from harness.adapters.base import LoaderAdapter
from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.results.statistics import idle_share
from harness.system.fake_process_group import fake_process_group
from harness.system.progress import Progress
from harness.tasks.audit.judging import Verdict, judged
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.plans import plan_ledger
from harness.tasks.audit.recording import Clock, record_epoch, record_plan


def simulate(
    config: LoaderConfig, world_size: int, strict: bool, cores: int, clock: Clock
) -> Verdict:
    """From plans or samplers where there are any. Otherwise each rank reads its share."""
    has_plan = False
    ranks: list[list[EpochLog]] = []
    for rank in range(world_size):
        if rank and clock.is_up():
            ranks.append([EpochLog(rank), EpochLog(rank)])
            continue
        if not has_plan:
            with fake_process_group(rank, world_size, cores) as placement:
                with closing(
                    open_adapter(config, placement, Progress(), inspect_samples=True)
                ) as adapter:
                    has_plan = adapter.traits.has_plan
                    if not has_plan:
                        ranks.append([_ledger(adapter, rank, epoch, clock) for epoch in (0, 1)])
        if has_plan:
            ranks.append([plan_ledger(adapter, rank, world_size, e, clock) for e in (0, 1)])

    traits, epochs = adapter.traits, list(zip(*ranks, strict=True))
    if traits.pieces:
        traits.size, traits.shuffles = traits.pieces, False
        adapter.notes.details["sample_unit"] = "pieces"
    verdict = judged(config, epochs, traits, cores, clock)[0]
    steps = verdict.notes.details.pop("steps")
    costs = [ledger.costs.load(min(steps)) for ledger in epochs[0]]
    verdict.notes |= adapter.notes
    verdict.notes.details["simulation"] = {
        "ranks": world_size,
        "steps": None if traits.pieces else [min(steps), max(steps)],
        "idle_share": idle_share(costs) if min(steps) else None,
    }
    verdict.notes.warnings.append(
        f"This is a simulation of {world_size:,} ranks on one machine. It does not test resuming"
        + (
            ", and reads no sample."
            if has_plan
            else ", and collectives in your code exchange nothing."
        )
    )
    return verdict.concluded(strict)


def _ledger(adapter: LoaderAdapter, rank: int, epoch: int, clock: Clock) -> EpochLog:
    """Without a DistributedSampler, only content shows whether ranks share one dataset."""
    if not adapter.traits.is_sharded or (steps := adapter.sampler_indices(epoch)) is None:
        return record_epoch(adapter, rank, epoch, clock)
    ledger = record_plan(steps, rank, None, clock)
    ledger.identity = "index"
    return ledger
