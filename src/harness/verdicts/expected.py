"""Working out which samples an epoch should hold, as far as the evidence shows it.

The first question is whether the ranks share one dataset, since only then does an index mean the
same sample on each. The second is where to get the list of its samples.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.evidence.epoch_log import (
    NO_KEYS,
    EpochLog,
    Epochs,
    all_whole,
    batch_sizes,
    count_keys,
    is_in,
    key_kind_of,
    without,
)
from harness.evidence.samples import SampleEvidence, Swaps
from harness.loading.plan import Ids
from harness.verdicts.identity import Identity, keyed_by_stable_fields

_DISTINCT_ENOUGH = 0.7  # the share of samples that must differ, for content to serve as a key
SET_ID_KEY = "Set data.id_key to where a batch holds its ids."
_CONTENT_VARIES = (
    f"Samples differ from pass to pass, so their content can't tell them apart. {SET_ID_KEY}"
)
_CONTENT_IS_SHARED = (
    f"Some samples have equal content, which may be the data's or a repeat. {SET_ID_KEY}"
)
_MAY_BE_SEPARATE = (
    f"Each rank may have a dataset of its own, so indices can't tell samples apart. {SET_ID_KEY}"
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
    may_be_separate: bool = False  # keys are indices, and the ranks may not share a dataset
    doubt: str | None = None  # why an audit without findings is not yet a pass
    identity: Identity | None = None  # if keys are made of only some of a sample's fields


_VARYING_CONTENT = ExpectedSamples(
    can_count_repeats=False, keys_are_stable=False, doubt=_CONTENT_VARIES
)


def share_one_dataset(evidence: SampleEvidence) -> bool | None:
    """Return whether an index means the same sample on every rank, or None if nothing shows it."""
    logs, traits, datasets = evidence.logs, evidence.traits, evidence.datasets
    if not splits_a_dataset(evidence):
        return True
    single_rank = evidence.single_rank.traits
    if single_rank and single_rank.size != traits.size:
        return False
    if not traits.is_sharded and len({dataset.size for dataset in datasets}) > 1:
        return False

    first, second = logs[0].known_hashes(), logs[1].known_hashes()
    same_content = _agreement(first, second, attrgetter("content"))
    if same_content:
        return True
    if same_content is False and len(evidence.epochs) > 1:
        # Augmentation would also change a sample from one epoch to the next.
        later = evidence.epochs[1][0].known_hashes()
        if _agreement(first, later, attrgetter("content")):
            return False
    if traits.is_sharded or single_rank:
        return True

    if len(datasets) > 1:
        seeded = _agreement(datasets[0].seeded_hashes, datasets[1].seeded_hashes, int)
        if seeded is not None:
            return seeded
        if datasets[0].is_subset and first and same_content is None:
            return False
    # Augmentation changes the content, but seldom the labels.
    return False if _agreement(first, second, attrgetter("labels")) is False else None


def splits_a_dataset(evidence: SampleEvidence) -> bool:
    """Return whether several ranks read by index, as opposed to one rank or a stream."""
    has_indices = not evidence.traits.is_stream or key_kind_of(evidence.logs) == "index"
    return has_indices and len(evidence.logs) > 1


def _agreement(
    first: Mapping[int, Any], second: Mapping[int, Any], hash_of: Callable[[Any], int]
) -> bool | None:
    """Return whether most common indices have equal hashes, or None if no index is common."""
    common = first.keys() & second.keys()
    equal = sum(hash_of(first[index]) == hash_of(second[index]) for index in common)
    return 2 * equal > len(common) if common else None


def for_whole_job(evidence: SampleEvidence) -> tuple[SampleEvidence, ExpectedSamples]:
    """Return the evidence with traits and keys that hold on all ranks, and the expected samples.

    One rank's traits describe only its own dataset and sampler.
    """
    is_shared = share_one_dataset(evidence)
    # A watch may be the only look at a job, and ranks that lack a DistributedSampler are a common
    # fault. So it counts by index even without proof, and warns. The other tasks hold back.
    may_be_separate = is_shared is None and evidence.is_watched
    if is_shared or may_be_separate:
        traits = replace(evidence.traits, indices=_sampled_indices(evidence))
        evidence = replace(evidence, traits=traits)
    else:
        epochs = [[log.keyed_by_content() for log in logs] for logs in evidence.epochs]
        traits = replace(evidence.traits, size=None, indices=None)
        evidence = replace(evidence, epochs=epochs, traits=traits, swaps=Swaps())
        if key_kind_of(evidence.logs) == "index":  # there are no content hashes to use instead
            return evidence, ExpectedSamples(can_count_repeats=False, doubt=_MAY_BE_SEPARATE)
    evidence, identity = keyed_by_stable_fields(evidence)
    if identity:  # resuming is judged by whole samples, which still differ from pass to pass
        expected = _infer_expected(evidence) if identity.is_stable else _VARYING_CONTENT
        return evidence, replace(expected, keys_are_stable=False, identity=identity)
    return evidence, replace(_infer_expected(evidence), may_be_separate=may_be_separate)


def _sampled_indices(evidence: SampleEvidence) -> Ids | None:
    """Return the indices that the whole job draws from, if not all of the dataset's."""
    if evidence.single_rank.traits:
        return evidence.single_rank.traits.indices
    if not evidence.datasets:
        return evidence.traits.indices
    by_rank = [dataset.indices for dataset in evidence.datasets if dataset.indices is not None]
    if len(by_rank) < len(evidence.datasets):
        return None
    return np.unique(np.concatenate(list({id(each): each for each in by_rank}.values())))


def _infer_expected(evidence: SampleEvidence) -> ExpectedSamples:
    """Return what an epoch should hold, from the best source that there is.

    That is the dataset's size, or else the reference pass, or else a comparison of the two epochs.
    """
    epochs, logs, traits = evidence.epochs, evidence.logs, evidence.traits
    key_kind = key_kind_of(logs)
    if key_kind == "none":
        doubt = f"Samples could not be told apart. {SET_ID_KEY}"
        return ExpectedSamples(can_count_repeats=False, doubt=doubt)
    if evidence.due is not None:
        return ExpectedSamples(evidence.due)
    if traits.is_builtin and traits.size is None:  # a stream's ids hold for one epoch only
        return ExpectedSamples()
    if traits.indices is not None:
        return ExpectedSamples(len(traits.indices), traits.indices if key_kind == "index" else None)
    by_content = key_kind == "content"
    size_counts_keys = key_kind == "index" or all(log.index_is_sample for log in logs)
    if not by_content and traits.size is not None and size_counts_keys:
        return ExpectedSamples(traits.size)
    reference = evidence.single_rank.reference
    if reference is not None and not reference.ended:
        reference = None
    if reference is not None and (expected := _from_reference(logs, reference, by_content)):
        return expected

    if len(epochs) < 2 or not all_whole(epochs[1]) or not evidence.saw_all_ranks:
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
