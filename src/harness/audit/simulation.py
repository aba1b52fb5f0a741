"""Rehearsing many ranks in one process, one after another."""

from contextlib import closing

from harness.audit.judging import Verdict, judged
from harness.audit.ledger import Ledger
from harness.audit.plans import plan_ledger
from harness.audit.recording import Clock, record_epoch, record_plan
from harness.contracts.plan import Catalog
from harness.contracts.progress import Progress
from harness.loader.config import LoaderConfig
from harness.measure.trial import idle_share
from harness.subjects.opening import open_subject
from harness.subjects.ours import Ours
from harness.subjects.pretending import pretending
from harness.subjects.subject import Subject


def simulate(
    config: LoaderConfig, world_size: int, strict: bool, cores: int, clock: Clock
) -> Verdict:
    """From plans or samplers where there are any. Otherwise each rank reads its share."""
    catalog: Catalog | None = None
    ranks: list[list[Ledger]] = []
    for rank in range(world_size):
        if rank and clock.is_up():
            ranks.append([Ledger(rank), Ledger(rank)])
            continue
        if catalog is None:
            with pretending(rank, world_size, cores) as placement:
                with closing(open_subject(config, placement, Progress(), deep=True)) as subject:
                    if isinstance(subject, Ours) and not subject.is_native:
                        catalog = subject.loader.workload.catalog
                    else:
                        ranks.append([_ledger(subject, rank, epoch, clock) for epoch in (0, 1)])
        if catalog is not None:
            ranks.append([plan_ledger(config, catalog, rank, world_size, e, clock) for e in (0, 1)])

    traits, epochs = subject.traits, list(zip(*ranks, strict=True))
    if catalog and catalog.stream:
        traits.size, traits.shuffles = catalog.size, False
        subject.notes.details["sample_unit"] = "pieces"
    verdict = judged(config, epochs, traits, cores, clock)[0]
    steps = verdict.notes.details.pop("steps")
    costs = [ledger.costs.load(min(steps)) for ledger in epochs[0]]
    verdict.notes |= subject.notes
    verdict.notes.details["simulation"] = {
        "ranks": world_size,
        "steps": None if catalog and catalog.stream else [min(steps), max(steps)],
        "idle_share": idle_share(costs) if min(steps) else None,
    }
    verdict.notes.warnings.append(
        f"This is a simulation of {world_size:,} ranks on one machine. It does not test resuming"
        + (
            ", and reads no sample."
            if catalog
            else ", and collectives in your code exchange nothing."
        )
    )
    return verdict.concluded(strict)


def _ledger(subject: Subject, rank: int, epoch: int, clock: Clock) -> Ledger:
    """Without a DistributedSampler, only content shows whether ranks share one dataset."""
    if not subject.traits.splits or (steps := subject.planned(epoch)) is None:
        return record_epoch(subject, rank, epoch, clock)
    ledger = record_plan(steps, rank, None, clock)
    ledger.identity = "index"
    return ledger
