"""The evidence together with what follows from it, which is what every check is given.

Lost and repeated samples are counted here. coverage.py finds their cause and severity.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.evidence.epoch_log import (
    NO_KEYS,
    EpochLog,
    Epochs,
    all_whole,
    both_epochs_whole,
    count_keys,
    first_gaps,
    key_kind_of,
    without,
)
from harness.evidence.samples import SampleEvidence
from harness.loading.plan import Ids
from harness.verdicts.expected import ExpectedSamples, for_whole_job
from harness.verdicts.findings import MAX_EXAMPLES
from harness.verdicts.replicas import one_rank_per_replica

_MAX_TRACED_REPEATS = 10_000


class Coverage(NamedTuple):
    """The counts of one epoch, where None means unknown. It keeps only a few of the keys."""

    expected: int | None
    delivered: int
    missing: int | None = None
    duplicated: int | None = None  # deliveries of a sample after its first
    missing_keys: Ids = NO_KEYS  # examples
    repeated_keys: Ids = NO_KEYS  # sorted; enough of them to trace who repeats
    may_be_endless: bool = False  # a stream not seen to end, whose repeats may be a second round


@dataclass(frozen=True)
class Assessment(SampleEvidence):
    """Assessment whose traits and keys hold for the whole job, with what an epoch should hold."""

    expected: ExpectedSamples = field(default_factory=ExpectedSamples)
    is_provisional: bool = False  # a pass that could show what to expect was not seen to its end
    earlier: Sequence[EpochLog] = ()  # the epoch before, while the second one is checked

    @property
    def other_epochs(self) -> Epochs:
        """The whole epochs with which this one can be compared."""
        others = [logs for logs in (self.earlier, *self.epochs[1:]) if logs and all_whole(logs)]
        return [logs for logs in others if key_kind_of(logs) == key_kind_of(self.logs)]

    @cached_property
    def coverage(self) -> Coverage:
        """The first epoch's counts. They take a sort of all keys, so the checks share them."""
        return _count_coverage(self)

    @property
    def repeats_are_uncertain(self) -> bool:
        """Whether indices came twice, on ranks that may each have a dataset of their own."""
        return self.expected.may_be_separate and bool(self.coverage.duplicated)


def assess(evidence: SampleEvidence) -> Assessment:
    evidence, expected = for_whole_job(one_rank_per_replica(evidence))
    reference = evidence.single_rank.reference
    saw_all = both_epochs_whole(evidence.epochs) and (reference is None or reference.ended)
    return Assessment(**vars(evidence), expected=expected, is_provisional=not saw_all)


def _count_coverage(evidence: Assessment) -> Coverage:
    """Compare the keys that all ranks delivered in an epoch with those that were expected."""
    logs, traits, expected = evidence.logs, evidence.traits, evidence.expected
    ended = evidence.saw_whole_epoch
    delivered = sum(len(log.keys) for log in logs)
    stream_samples = [log.stream_samples for log in logs if log.stream_samples is not None]
    size = sum(stream_samples) if stream_samples else expected.size

    needed_more_time = evidence.is_provisional and not expected.can_count_repeats
    # A sampler that goes on past the data's size is one that goes round for ever.
    goes_round = not ended and not traits.is_builtin and delivered > (size or delivered)
    if goes_round or (traits.is_stream and (not ended or needed_more_time)):
        return Coverage(size, delivered, may_be_endless=True)
    if not expected.can_count_repeats:
        return Coverage(size, delivered)

    distinct, repeats = count_keys(logs)
    if len(expected.shared_keys):
        repeats = without(repeats, expected.shared_keys)
    missing: int | None
    if not ended:  # what is absent may still have come
        missing, missing_keys = 0, NO_KEYS
    elif size is None:
        missing, missing_keys = None, NO_KEYS
    else:
        skipped = [log.skipped for log in logs]
        missing, missing_keys = _find_missing(distinct, size, skipped, expected)
    repeated_keys = np.unique(repeats[:_MAX_TRACED_REPEATS])
    return Coverage(size, delivered, missing, len(repeats), missing_keys, repeated_keys)


def _find_missing(
    distinct: Ids, size: int, skipped: Sequence[int], expected: ExpectedSamples
) -> tuple[int, Ids]:
    """Return how many samples never came, and examples if their keys can be known."""
    if expected.keys is not None:
        absent = without(expected.keys, distinct)
        return len(absent), absent[:MAX_EXAMPLES].copy()  # a view would keep them all in memory
    count = max(0, size - sum(skipped) - len(distinct))
    # If the keys are the numbers below the size, each gap is a sample: lost, unless it was skipped.
    end = expected.size or 0
    are_positions = len(distinct) and distinct[0] >= 0 and distinct[-1] < end
    if count and are_positions and not any(skipped):
        return count, first_gaps(distinct, end, MAX_EXAMPLES)
    return count, NO_KEYS
