"""What the whole data holds, by the same loader on a lone rank with at most one worker."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

from harness.adapters.base import LoaderTraits
from harness.adapters.opening import open_adapter
from harness.loading.config import LoaderConfig
from harness.system.errors import InputError
from harness.system.fake_process_group import fake_process_group
from harness.system.progress import Progress
from harness.tasks.audit.ledger import HEAD, EpochLog
from harness.tasks.audit.recording import Clock, record_epoch


def needs_reference(traits: LoaderTraits, world_size: int) -> bool:
    is_split = world_size > 1 or traits.workers > 1
    return is_split and traits.size is None and not traits.is_builtin


def traits_alone(config: LoaderConfig, cores: int) -> LoaderTraits:
    with (
        fake_process_group(0, 1, cores) as alone,
        closing(open_adapter(config, alone, Progress())) as own,
    ):
        return own.traits


def of_all_ranks(
    traits: LoaderTraits, alone: LoaderTraits, epochs: Sequence[Sequence[EpochLog]]
) -> LoaderTraits:
    """A rank knows only its own dataset and sampler. If each has its own, content must tell."""
    if traits.is_builtin and traits.size != alone.size:
        raise InputError(
            f"The dataset has {traits.size} samples on one of several ranks, and {alone.size} on "
            "a lone one. Our sampler splits it: give every rank the whole, or give a DataLoader."
        )
    if traits.size == alone.size and not _are_local(epochs):
        return replace(traits, indices=alone.indices)
    for ledger in chain(*epochs):
        ledger.key_by_content()
    return replace(traits, size=None, indices=None)


def _are_local(epochs: Sequence[Sequence[EpochLog]]) -> bool:
    """An index gives the same content in each epoch, and another on the next rank."""

    def agreement(first: EpochLog, second: EpochLog) -> float:
        ours, theirs = (
            dict(zip(o.keys.load(HEAD), o.contents.load(HEAD), strict=False))
            for o in (first, second)
        )
        shared = ours.keys() & theirs.keys()
        return sum(ours[key] == theirs[key] for key in shared) / len(shared) if shared else math.nan

    return len(epochs) > 1 and agreement(*epochs[0][:2]) < 0.5 < agreement(
        epochs[0][0], epochs[1][0]
    )


def record_reference(config: LoaderConfig, cores: int, clock: Clock) -> EpochLog:
    with fake_process_group(0, 1, cores) as alone:
        with closing(open_adapter(config, alone, Progress(), inspect_samples=True)) as adapter:
            adapter.read_everything_in_one_worker()
            ledger = record_epoch(adapter, 0, 0, clock)
    ledger.key_by_content()
    return ledger
