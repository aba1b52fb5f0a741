"""Gathering evidence for `audit.simulate_ranks`: one process plays each rank in turn."""

from dataclasses import replace

from harness.adapters.base import LoaderAdapter
from harness.loading.config import LoaderConfig
from harness.results.statistics import idle_share
from harness.system.notes import Notes
from harness.tasks.audit.epoch_log import EpochLog
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.gather.recording import (
    TimeBudget,
    open_as_rank,
    record_epoch,
    record_plan,
    record_steps,
    require_one_loader,
)
from harness.tasks.audit.gather.reference import evidence_from_epochs


def simulate_ranks(
    config: LoaderConfig, world_size: int, cores: int, budget: TimeBudget
) -> tuple[Evidence, Notes]:
    """Return the evidence of two epochs on every rank, and notes for the result."""

    def record_rank(adapter: LoaderAdapter, rank: int) -> list[EpochLog]:
        budget.report(f"playing rank {rank}")
        return [_record_cheaply(adapter, rank, world_size, epoch, budget) for epoch in (0, 1)]

    with open_as_rank(config, 0, world_size, cores) as adapter:
        require_one_loader(adapter)
        logs_by_rank = [record_rank(adapter, 0)]
    for rank in range(1, world_size):
        if budget.is_spent():
            logs_by_rank.append([EpochLog(rank), EpochLog(rank)])
        elif adapter.traits.knows_order:  # rank 0's adapter knows the plan of every rank
            logs_by_rank.append(record_rank(adapter, rank))
        else:
            with open_as_rank(config, rank, world_size, cores) as adapter:
                logs_by_rank.append(record_rank(adapter, rank))

    traits = adapter.traits
    if traits.pieces:  # a stream's plan lists its pieces, which then stand in for its samples
        traits = replace(traits, size=traits.pieces, shuffles=False)
    epochs = list(zip(*logs_by_rank, strict=True))
    evidence = evidence_from_epochs(config, epochs, traits, cores, budget)
    return evidence, adapter.notes | _describe(evidence)


def _record_cheaply(
    adapter: LoaderAdapter, rank: int, world_size: int, epoch: int, budget: TimeBudget
) -> EpochLog:
    """Log an epoch from the plan or the sampler if possible, and otherwise read it."""
    if adapter.traits.knows_order:
        return record_plan(adapter, rank, world_size, epoch, budget)
    dataset = adapter.dataset
    # Without a DistributedSampler, only content shows whether the ranks share one dataset.
    steps = dataset.sampler_indices(epoch) if dataset and adapter.traits.is_sharded else None
    if steps is None:
        return record_epoch(adapter, rank, epoch, budget)
    return record_steps(steps, rank, "index", budget)


def _describe(evidence: Evidence) -> Notes:
    """Return the simulation's details, and a warning of what it can't show."""
    logs, traits = evidence.logs, evidence.traits
    steps = [log.steps for log in logs]
    costs = [log.step_costs.load(min(steps)) for log in logs]
    notes = Notes()
    notes.details["simulation"] = {
        "ranks": len(logs),
        "steps": None if traits.pieces else [min(steps), max(steps)],
        "idle_share": idle_share(costs) if min(steps) else None,
    }
    if traits.pieces:
        notes.details["sample_unit"] = "pieces"
    limit = "reads no sample" if traits.knows_order else "collectives in your code exchange nothing"
    notes.warnings.append(
        f"This is a simulation of {len(logs):,} ranks on one machine. It does not test resuming, "
        f"and {limit}."
    )
    return notes
