"""What the whole data holds, by the same loader on a lone rank with at most one worker."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain

from harness.audit.ledger import HEAD, Ledger
from harness.audit.recording import Clock, record_epoch
from harness.contracts.errors import InputError
from harness.contracts.progress import Progress
from harness.loader.config import LoaderConfig
from harness.subjects.data_loader import Probed
from harness.subjects.opening import open_subject
from harness.subjects.pretending import pretending
from harness.subjects.subject import Traits


def needs_reference(traits: Traits, world_size: int) -> bool:
    is_split = world_size > 1 or traits.workers > 1
    return is_split and traits.size is None and not traits.ours


def traits_alone(config: LoaderConfig, cores: int) -> Traits:
    with pretending(0, 1, cores) as alone, closing(open_subject(config, alone, Progress())) as own:
        return own.traits


def of_all_ranks(traits: Traits, alone: Traits, epochs: Sequence[Sequence[Ledger]]) -> Traits:
    """A rank knows only its own dataset and sampler. If each has its own, content must tell."""
    if traits.ours and traits.size != alone.size:
        raise InputError(
            f"The dataset has {traits.size} samples on one of several ranks, and {alone.size} on "
            "a lone one. Our sampler splits it: give every rank the whole, or give a DataLoader."
        )
    if traits.size == alone.size and not _are_local(epochs):
        return replace(traits, members=alone.members)
    for ledger in chain(*epochs):
        ledger.key_by_content()
    return replace(traits, size=None, members=None)


def _are_local(epochs: Sequence[Sequence[Ledger]]) -> bool:
    """An index gives the same content in each epoch, and another on the next rank."""

    def agreement(first: Ledger, second: Ledger) -> float:
        ours, theirs = (
            dict(zip(o.keys.load(HEAD), o.contents.load(HEAD), strict=False))
            for o in (first, second)
        )
        shared = ours.keys() & theirs.keys()
        return sum(ours[key] == theirs[key] for key in shared) / len(shared) if shared else math.nan

    return len(epochs) > 1 and agreement(*epochs[0][:2]) < 0.5 < agreement(
        epochs[0][0], epochs[1][0]
    )


def record_reference(config: LoaderConfig, cores: int, clock: Clock) -> Ledger:
    with pretending(0, 1, cores) as alone:
        with closing(open_subject(config, alone, Progress(), deep=True)) as subject:
            if isinstance(subject, Probed):
                workers = min(1, subject.loader.num_workers)
                vars(subject.loader).update(num_workers=workers, drop_last=False)
            ledger = record_epoch(subject, 0, 0, clock)
    ledger.key_by_content()
    return ledger
