"""Learning what the whole data holds, by opening the same loader as the only rank of a job.

The "reference pass" is an epoch of that loader with at most one worker. Nothing is split there,
so nothing can be lost or repeated by splitting.
"""

import math
from dataclasses import replace
from itertools import chain

from harness.adapters.base import LoaderTraits
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError
from harness.system.user_code import UserCodeError
from harness.tasks.audit.epoch_log import (
    DETAILED_SAMPLES,
    EpochLog,
    Epochs,
    all_ended,
    both_epochs_ended,
    key_kind_of,
)
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.expected import infer_expected
from harness.tasks.audit.gather.recording import (
    SecondStartError,
    TimeBudget,
    open_as_rank,
    record_epoch,
)


def evidence_from_epochs(
    config: LoaderConfig, epochs: Epochs, traits: LoaderTraits, cores: int, budget: TimeBudget
) -> Evidence:
    """Return the recorded epochs, together with what they should have held.

    This may open the loader again, so the ranks must have left their process group. If each rank
    turns out to have a separate dataset, the logs' keys become content hashes.
    """
    world_size = len(epochs[0])
    budget.report("reading the loader as the only rank")
    has_indices = not traits.is_stream or key_kind_of(epochs[0]) == "index"
    is_complete, reference, doubt = both_epochs_ended(epochs), None, None
    try:
        if config.runs_user_code and has_indices and world_size > 1:
            with open_as_rank(config, 0, 1, cores) as adapter:
                if adapter.traits.is_opaque:  # a wrapper shows its DataLoader only by running
                    next(adapter.epoch(0), None)
                single_rank_traits = adapter.traits
            traits = _traits_of_whole_job(traits, single_rank_traits, epochs)
        if all_ended(epochs[0]) and needs_reference(traits, world_size):
            reference = _record_reference(config, cores, budget)
            if not reference.ended:
                reference, is_complete = None, False
    except SecondStartError:
        if not (traits.is_sharded and has_indices):
            doubt = (
                "Not checked: what the whole data holds. That needs the script on one rank, and "
                "it is started only once. Audit it on one rank too."
            )
    except UserCodeError as error:  # it may insist on its number of ranks, as Lightning does
        if not (traits.is_sharded and has_indices):
            doubt = (
                "As the only rank of a job the loader fails, so what an epoch should hold is not "
                f"certain: {str(error).splitlines()[-1]}"
            )
    expected = replace(infer_expected(epochs, traits, reference), is_provisional=not is_complete)
    return Evidence(epochs, traits, replace(expected, doubt=expected.doubt or doubt), is_complete)


def needs_reference(traits: LoaderTraits, world_size: int) -> bool:
    """Return whether a user's loader splits data of unknown size among ranks or workers."""
    is_split = world_size > 1 or traits.workers > 1
    return is_split and traits.size is None and not traits.is_builtin


def _record_reference(config: LoaderConfig, cores: int, budget: TimeBudget) -> EpochLog:
    with open_as_rank(config, 0, 1, cores) as adapter:
        if adapter.dataset:
            adapter.dataset.read_everything_in_one_worker()
        log = record_epoch(adapter, 0, 0, budget)
    log.key_by_content()
    return log


def _traits_of_whole_job(
    traits: LoaderTraits, single_rank: LoaderTraits, epochs: Epochs
) -> LoaderTraits:
    """Correct one rank's traits, which describe only that rank's dataset and sampler."""
    if traits.is_builtin and traits.size != single_rank.size:
        raise InputError(
            f"The dataset has {traits.size} samples on one of several ranks, and "
            f"{single_rank.size} on a lone one. Our sampler splits it: give every rank the whole, "
            "or give a DataLoader."
        )
    if traits.size == single_rank.size and not _indices_differ_by_rank(epochs):
        return replace(traits, indices=single_rank.indices)
    # Each rank has a separate dataset, so only content can tell samples apart.
    for log in chain(*epochs):
        log.key_by_content()
    return replace(traits, size=None, indices=None)


def _indices_differ_by_rank(epochs: Epochs) -> bool:
    """Return whether an index gives the same content in each epoch, but not on the next rank."""
    if len(epochs) < 2:
        return False
    across_ranks = _agreement(epochs[0][0], epochs[0][1])
    return across_ranks < 0.5 < _agreement(epochs[0][0], epochs[1][0])


def _agreement(first: EpochLog, second: EpochLog) -> float:
    """Return the share of their common indices that gave equal content, or NaN without any."""
    in_first, in_second = _content_by_index(first), _content_by_index(second)
    common = in_first.keys() & in_second.keys()
    if not common:
        return math.nan
    return sum(in_first[index] == in_second[index] for index in common) / len(common)


def _content_by_index(log: EpochLog) -> dict[int, int]:
    indices = log.keys.load(DETAILED_SAMPLES).tolist()
    return dict(zip(indices, log.content_hashes.load(DETAILED_SAMPLES).tolist(), strict=False))
