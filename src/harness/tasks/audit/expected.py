"""Working out which samples an epoch should hold, as far as that can be known."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.tasks.audit.epoch_log import EpochLog, Epochs, all_ended, batch_sizes, key_kind_of
from harness.tasks.audit.keys import NO_KEYS, count_keys, is_in, without

_DISTINCT_ENOUGH = 0.7  # the share of samples that must differ, for content to serve as a key
_SET_ID_KEY = "Set data.id_key to where a batch holds its ids."
_CONTENT_VARIES = (
    f"Samples differ from pass to pass, so their content can't tell them apart. {_SET_ID_KEY}"
)
_CONTENT_IS_SHARED = (
    f"Some samples have equal content, which may be the data's or a repeat. {_SET_ID_KEY}"
)


@dataclass(frozen=True)
class ExpectedSamples:
    """The samples that an epoch should hold, and how far their keys can be trusted."""

    size: int | None = None
    keys: Ids | None = None  # sorted; None if they are unknown, or just the numbers below `size`
    # Keys that several samples of the data share, so that their repeats prove nothing.
    shared_keys: Ids = field(default_factory=NO_KEYS.copy)
    can_count_repeats: bool = True  # equal keys mean the same sample
    keys_are_stable: bool = True  # a sample has the same key on every pass
    is_provisional: bool = False  # time ran out before all the passes that it rests on had ended
    doubt: str | None = None  # why an audit without findings is not yet a pass


_VARYING_CONTENT = ExpectedSamples(
    can_count_repeats=False, keys_are_stable=False, doubt=_CONTENT_VARIES
)


def infer_expected(
    epochs: Epochs, traits: LoaderTraits, reference: EpochLog | None = None
) -> ExpectedSamples:
    """Return what an epoch should hold, from the best source that there is.

    That is the dataset's size, or else the `reference` pass (an epoch of the same loader on one
    rank with at most one worker), or else a comparison of the two epochs with each other.
    """
    logs = epochs[0]
    key_kind = key_kind_of(logs)
    if key_kind == "none":
        doubt = f"Samples could not be told apart. {_SET_ID_KEY}"
        return ExpectedSamples(can_count_repeats=False, doubt=doubt)
    if traits.is_builtin and traits.size is None:  # a stream's ids hold for one epoch only
        return ExpectedSamples()
    if traits.indices is not None:
        return ExpectedSamples(len(traits.indices), traits.indices if key_kind == "index" else None)
    by_content = key_kind == "content"
    size_counts_keys = key_kind == "index" or all(log.index_is_sample for log in logs)
    if not by_content and traits.size is not None and size_counts_keys:
        return ExpectedSamples(traits.size)
    if reference is not None and (expected := _from_reference(logs, reference, by_content)):
        return expected

    if len(epochs) < 2 or not all_ended(epochs[1]):
        expected = _VARYING_CONTENT if by_content else ExpectedSamples()
    elif by_content:
        expected = _from_contents_of_two_epochs(epochs, traits)
    else:
        expected = _from_ids_of_two_epochs(epochs)
    if reference is not None and len(logs) > 1 and not expected.doubt:
        doubt = "One rank alone gives other samples, so what is missing can't be told."
        return replace(expected, doubt=doubt)
    return expected


def _from_reference(
    logs: Sequence[EpochLog], reference: EpochLog, by_content: bool
) -> ExpectedSamples | None:
    """Return the samples that the reference pass delivered, or None if it read different data."""
    in_reference = count_keys([reference])
    if by_content and len(in_reference.distinct) < _DISTINCT_ENOUGH * in_reference.total:
        return ExpectedSamples(
            can_count_repeats=False, keys_are_stable=False, doubt=_CONTENT_IS_SHARED
        )
    shared_keys = np.unique(in_reference.repeats) if by_content else NO_KEYS

    delivered = count_keys(logs)
    unknown = without(delivered.distinct, in_reference.distinct)
    repeats_a_lot = 4 * len(delivered.repeats) > delivered.total
    del delivered  # it may be large

    # If all its batches were full, the reference pass may have dropped a last, smaller one.
    sizes = batch_sizes([reference])
    too_many_unknown = sizes[0] if len(sizes) and np.ptp(sizes) == 0 else 1
    if len(unknown) >= too_many_unknown:
        # A few random samples may be equal by chance, but so many show a replay.
        if by_content and repeats_a_lot and not len(shared_keys):
            return ExpectedSamples(keys_are_stable=False, doubt=_CONTENT_VARIES)
        return None

    keys = np.union1d(in_reference.distinct, unknown) if len(unknown) else in_reference.distinct
    if not len(shared_keys):
        return ExpectedSamples(len(keys), keys)
    size = len(keys) + len(in_reference.repeats)
    return ExpectedSamples(size, keys, shared_keys, doubt=_CONTENT_IS_SHARED)


def _from_contents_of_two_epochs(epochs: Epochs, traits: LoaderTraits) -> ExpectedSamples:
    """Trust content as a key only if both epochs hold the same, and no two samples share it."""
    first = count_keys(epochs[0])
    second = count_keys(epochs[1]).distinct
    new = len(second) - int(is_in(second, first.distinct).sum())
    # What each rank dropped with its last batch may rightly turn up in the second epoch.
    sizes = batch_sizes(epochs[0])
    may_drop = traits.droppable or traits.inexact_by or (len(sizes) > 2 and np.ptp(sizes) == 0)
    droppable = int(sizes.max(initial=0)) * len(epochs[0]) if may_drop else 0
    if new > droppable or 2 * new > len(second):
        return _VARYING_CONTENT
    if len(first.distinct) == traits.size:  # so no two samples are alike
        return ExpectedSamples(traits.size)
    if len(first.repeats):
        stable = len(first.distinct) >= _DISTINCT_ENOUGH * first.total
        return ExpectedSamples(
            can_count_repeats=False, keys_are_stable=stable, doubt=_CONTENT_IS_SHARED
        )
    return ExpectedSamples(traits.size or first.total + new)


def _from_ids_of_two_epochs(epochs: Epochs) -> ExpectedSamples:
    """Expect every id that either epoch delivered.

    That fails if the second goes on where the first stopped, as in a stream cut into epochs.
    """
    first, second = (count_keys(logs).distinct for logs in epochs)
    new = without(second, first)
    if 2 * len(new) > len(second):
        doubt = "Each epoch gives other ids, so what is missing can't be told."
        return ExpectedSamples(doubt=doubt)
    del second  # it may be large
    keys = np.union1d(first, new) if len(new) else first
    return ExpectedSamples(len(keys), keys)
