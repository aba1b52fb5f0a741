"""The light audit that `task=bench` makes of each trial's first epoch."""

from collections.abc import Iterable, Sequence

from harness.adapters.base import LoaderAdapter
from harness.loading.plan import Ids
from harness.loading.record import BatchRecord
from harness.loading.state import Position
from harness.results.result import Audit
from harness.tasks.audit.column import concatenate
from harness.tasks.audit.epoch_log import EpochLog, all_ended, key_kind_of
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.expected import ExpectedSamples, infer_expected
from harness.tasks.audit.gather.recording import EpochRecorder
from harness.tasks.audit.judge import EPOCH_CHECKS, judge


def log_timed_epoch(
    adapter: LoaderAdapter, rank: int, start: Position, records: Iterable[BatchRecord], ended: bool
) -> EpochLog:
    """Return one rank's log of the timed records. `ended` says that they are a full epoch."""
    recorder = EpochRecorder(adapter, rank, start.epoch, inspect_samples=False, start=start.step)
    for record in records:
        recorder.add(record)
    return recorder.finish(ended)


def delivered_ids(logs: Sequence[EpochLog]) -> Ids:
    """Return the ids that all ranks delivered, rank after rank."""
    return concatenate(log.keys for log in logs)


def audit_timed_epoch(adapter: LoaderAdapter, logs: Sequence[EpochLog]) -> Audit:
    """Judge one epoch from its ids and indices alone, since timing leaves no room for hashing."""
    expected = _expected_samples(adapter, logs)
    # If samples can't be told apart, the rest of the epoch would have shown nothing more.
    is_complete = all_ended(logs) or bool(expected.doubt)
    audit = judge(Evidence([logs], adapter.traits, expected, is_complete), EPOCH_CHECKS)
    if audit.verdict == "pass" and audit.expected is None:  # a lost sample would not have shown
        audit.verdict = "unchecked"
    return audit


def _expected_samples(adapter: LoaderAdapter, logs: Sequence[EpochLog]) -> ExpectedSamples:
    traits = adapter.traits
    if len(logs) > 1 and not traits.is_sharded and not traits.is_opaque:
        # Each rank may have a separate dataset, which only task=audit can tell.
        return ExpectedSamples(can_count_repeats=key_kind_of(logs) == "id")
    expected = infer_expected([logs], traits)
    if traits.drop_last and expected.size and adapter.steps:
        # What the built-in loader's drop_last leaves out was never due.
        if not traits.packs:
            slots = adapter.steps * (traits.batch_size or 0) * len(logs)
            return ExpectedSamples(min(slots, expected.size))
        if all_ended(logs):  # only the plan knows what packs hold, and each was compared with it
            return ExpectedSamples(sum(len(log.keys) + log.skipped for log in logs))
    return expected
