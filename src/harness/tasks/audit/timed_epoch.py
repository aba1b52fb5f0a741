"""The light audit that `task=bench` makes of each trial's first epoch."""

from collections.abc import Iterable, Sequence

from harness.adapters.base import LoaderAdapter
from harness.loading.plan import Ids
from harness.loading.record import BatchRecord
from harness.loading.state import Position
from harness.results.record import Audit
from harness.tasks.audit.column import joined
from harness.tasks.audit.coverage import judge_epoch
from harness.tasks.audit.findings import conclude
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.recording import Recorder
from harness.tasks.audit.universe import ExpectedSamples, identity_of, universe_of


def log_timed_epoch(
    adapter: LoaderAdapter, rank: int, start: Position, records: Iterable[BatchRecord], whole: bool
) -> EpochLog:
    recorder = Recorder(adapter, rank, start.epoch, inspect_samples=False, start=start.step)
    for record in records:
        recorder.add(record)
    return recorder.finish(whole)


def delivered_ids(ledgers: Sequence[EpochLog]) -> Ids:
    return joined(ledger.keys for ledger in ledgers)


def audit_timed_epoch(adapter: LoaderAdapter, ledgers: Sequence[EpochLog]) -> Audit:
    """Of the first epoch, from ids and indices alone."""
    universe, whole = universe_of([ledgers], adapter.traits), all(own.whole for own in ledgers)
    if adapter.traits.drop_last and universe.size and adapter.steps:
        # What our own drop_last leaves out was never due.
        if not adapter.traits.packs:
            slots = adapter.steps * (adapter.traits.batch_size or 0) * len(ledgers)
            universe = ExpectedSamples(min(slots, universe.size))
        elif whole:  # each slot was held to the plan, which alone knows what the packs hold
            universe = ExpectedSamples(sum(len(own.keys) + own.skipped for own in ledgers))
    if len(ledgers) > 1 and not adapter.traits.is_sharded and not adapter.traits.is_opaque:
        # Each rank may have a dataset of its own, which only task=audit can tell.
        universe = ExpectedSamples(tells_repeats=identity_of(ledgers) == "id")
    audit = judge_epoch(ledgers, adapter.traits, universe)
    return conclude(audit, whole or bool(universe.doubt), audit.expected is not None)
