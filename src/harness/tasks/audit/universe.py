"""What an epoch should hold, as far as the evidence decides it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.tasks.audit.keys import among, count_keys, without
from harness.tasks.audit.ledger import EpochLog

_DISTINCT_ENOUGH = 0.7
_NAME_THEM = "Set data.id_key to where a batch holds its ids."
_VARYING = f"Samples differ from pass to pass, so their content can't tell them apart. {_NAME_THEM}"
_ALIKE = f"Some samples have equal content, which may be the data's or a repeat. {_NAME_THEM}"


@dataclass
class ExpectedSamples:
    size: int | None = None
    keys: Ids | None = None  # sorted; None with a size means unknown, or all below it
    ambiguous: Ids = field(
        default_factory=lambda: np.empty(0, np.int64)
    )  # their repeats say nothing
    tells_repeats: bool = True
    stable: bool = True  # a sample has the same key on every pass
    is_rough: bool = False  # time ran out before the evidence was in
    doubt: str | None = None  # why a clean count is not yet a pass


def universe_of(
    epochs: Sequence[Sequence[EpochLog]], traits: LoaderTraits, reference: EpochLog | None = None
) -> ExpectedSamples:
    """`reference` is an epoch of the same loader on one rank with at most one worker."""
    first = epochs[0]
    identity = identity_of(first)
    if identity == "none":
        return ExpectedSamples(
            tells_repeats=False, doubt="Samples were not told apart: use task=audit."
        )
    if traits.is_builtin and traits.size is None:  # a stream's ids hold for one epoch
        return ExpectedSamples()
    if traits.indices is not None:
        return ExpectedSamples(len(traits.indices), traits.indices if identity == "index" else None)
    by_row = identity == "index" or all(ledger.by_row for ledger in first)
    if identity != "content" and traits.size is not None and by_row:
        return ExpectedSamples(traits.size)
    if reference is not None and (known := _by_reference(first, reference, identity == "content")):
        return known
    universe = _by_itself(epochs, traits, identity)
    if reference is not None and len(first) > 1 and not universe.doubt:
        universe.doubt = "One rank alone gives other samples, so what is missing can't be told."
    return universe


def _by_itself(
    epochs: Sequence[Sequence[EpochLog]], traits: LoaderTraits, identity: str
) -> ExpectedSamples:
    if len(epochs) < 2 or not all(ledger.whole for ledger in epochs[1]):
        unknown = ExpectedSamples(tells_repeats=False, stable=False, doubt=_VARYING)
        return unknown if identity == "content" else ExpectedSamples()
    return _by_content(epochs, traits) if identity == "content" else _by_both_epochs(epochs)


def identity_of(ledgers: Sequence[EpochLog]) -> str:
    return next((ledger.identity for ledger in ledgers if ledger.steps), "none")


def _by_reference(
    ledgers: Sequence[EpochLog], reference: EpochLog, by_content: bool
) -> ExpectedSamples | None:
    """None if that run gave other samples than these."""
    alone, sizes = count_keys([reference]), reference.counts.load()
    if by_content and len(alone.distinct) < _DISTINCT_ENOUGH * alone.total:
        return ExpectedSamples(tells_repeats=False, stable=False, doubt=_ALIKE)
    ambiguous = np.unique(alone.extra) if by_content else alone.extra[:0]
    seen = count_keys(ledgers)
    foreign, is_systematic = (
        without(seen.distinct, alone.distinct),
        4 * len(seen.extra) > seen.total,
    )
    del seen
    # If all its batches were full, it may have dropped the last.
    if len(foreign) >= (sizes[0] if len(sizes) and np.ptp(sizes) == 0 else 1):
        # A few random samples may be equal by chance, but not so many.
        is_replayed = by_content and is_systematic and not len(ambiguous)
        return ExpectedSamples(stable=False, doubt=_VARYING) if is_replayed else None
    keys = np.union1d(alone.distinct, foreign) if len(foreign) else alone.distinct
    size = len(keys) + len(alone.extra) * by_content
    return ExpectedSamples(size, keys, ambiguous, doubt=_ALIKE if len(ambiguous) else None)


def _by_content(epochs: Sequence[Sequence[EpochLog]], traits: LoaderTraits) -> ExpectedSamples:
    first = count_keys(epochs[0])
    second = count_keys(epochs[1]).distinct
    new = len(second) - int(among(second, first.distinct).sum())
    sizes = np.concatenate([ledger.counts.load() for ledger in epochs[0]])
    may_drop = traits.droppable or traits.inexact_by or (len(sizes) > 2 and np.ptp(sizes) == 0)
    if new > (int(sizes.max(initial=0)) * len(epochs[0]) if may_drop else 0) or 2 * new > len(
        second
    ):
        return ExpectedSamples(tells_repeats=False, stable=False, doubt=_VARYING)
    if len(first.distinct) == traits.size:  # so no two samples are alike
        return ExpectedSamples(traits.size)
    if len(first.extra):
        stable = len(first.distinct) >= _DISTINCT_ENOUGH * first.total
        return ExpectedSamples(tells_repeats=False, stable=stable, doubt=_ALIKE)
    return ExpectedSamples(traits.size or first.total + new)


def _by_both_epochs(epochs: Sequence[Sequence[EpochLog]]) -> ExpectedSamples:
    """Unless the second goes on where the first stopped, as in a stream cut into epochs."""
    first, second = (count_keys(ledgers).distinct for ledgers in epochs)
    new = without(second, first)
    if 2 * len(new) > len(second):
        return ExpectedSamples(
            doubt="Each epoch gives other ids, so what is missing can't be told."
        )
    del second
    keys = np.union1d(first, new) if len(new) else first
    return ExpectedSamples(len(keys), keys)
