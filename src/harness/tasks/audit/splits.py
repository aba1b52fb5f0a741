"""Gathering the splits of an audited script, from the other loaders that it has built by then.

Those loaders may never have run, so their use is told from the names of the variables that hold
them. They are not iterated: their keys are listed, and a few of their samples are read again.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from harness.adapters.config import CustomConfig
from harness.adapters.loader_keys import keys_of
from harness.adapters.loader_settings import traits_of
from harness.adapters.numbering import BuiltLoader, says_validation
from harness.adapters.random_transforms import field_hashes
from harness.adapters.sample_keys import spread
from harness.adapters.script import taken_loader
from harness.evidence.epoch_log import Column, Epochs
from harness.evidence.samples import SkippedCheck
from harness.evidence.splits import RankKeys, Split, SplitPair, Variation
from harness.loading.config import LoaderConfig
from harness.loading.global_generators import seeded_globally
from harness.system.placement import Placement
from harness.tasks.audit.recording import TimeBudget
from harness.verdicts.splits import Hashes, compare_readings

_READ_AGAIN, _READINGS = 16, 3


def own_splits(placement: Placement, budget: TimeBudget) -> list[Split]:
    """Return this rank's part of each of the script's loaders, with the audited one first."""
    script = taken_loader()
    if script is None or len(script.built) < 2:
        return []
    return [_split(built, placement, budget, built is script.built[0]) for built in script.built]


def _split(built: BuiltLoader, placement: Placement, budget: TimeBudget, is_audited: bool) -> Split:
    traits = traits_of(built.loader)
    if built.is_evaluation or (says_validation(built.names) and not is_audited):
        is_training, is_certain = False, True
    else:
        is_training = is_audited or "train" in built.names.lower() or traits.shuffles is not False
        is_certain = is_training
    ranks = []
    if listed := keys_of(built.loader, traits.indices, placement.rank, placement.world_size):
        keys = Column()
        for chunk in listed.chunks():
            keys.extend(chunk)
            if budget.is_spent():
                break
        if listed.facts.reaches_all or is_audited:
            own = RankKeys(placement.rank, listed.facts, keys, listed.indices)
            ranks.append(own if placement.rank else own._replace(contents=listed.contents()))
    variation = None
    if not (is_training or is_audited):
        variation = Variation()
        if listed and placement.rank == 0:
            variation = _read_again(built.loader, listed.indices, budget)
    name = f"the loader at {built.place}"
    return Split(name, is_training, ranks, is_certain, traits.is_sharded, variation)


def _read_again(loader: Any, indices: Any, budget: TimeBudget) -> Variation:
    """Read a few samples several times, each time under other seeds."""
    readings: list[tuple[int, Hashes, Hashes]] = []
    for index in (int(indices[at]) for at in spread(len(indices), _READ_AGAIN)):
        if readings and budget.is_spent():
            break
        with suppress(Exception):  # it may work only in a worker
            hashes = []
            for reading in range(_READINGS):
                with seeded_globally(index, reading):
                    hashes.append(field_hashes(loader.dataset[index]))
            readings += [(index, hashes[0], later) for later in hashes[1:]]
    return compare_readings(readings, draws=True)


def paired(by_rank: Sequence[list[Split]], epochs: Epochs) -> list[SplitPair]:
    """Join the ranks' splits, and pair the audited loader with each one of the other use."""
    splits = []
    for number, split in enumerate(by_rank[0]):
        # Lines may build several loaders, and a rank may lack some.
        place = [each.name for each in by_rank[0][:number]].count(split.name)
        alike = ([each for each in own if each.name == split.name] for own in by_rank)
        ranks = [keys for each in alike for own in each[place : place + 1] for keys in own.ranks]
        ranks = [keys if keys.facts.reaches_all else keys.among(epochs) for keys in ranks]
        splits.append(split._replace(ranks=ranks))
    pairs = []
    for other in splits[1:]:
        if other.is_training != splits[0].is_training:
            training, validation = sorted((splits[0], other), key=lambda each: not each.is_training)
            rest = [each for each in splits[1:] if each is not other]
            pairs.append(SplitPair(training, validation, rest))
    return pairs


def without_a_pair(config: LoaderConfig) -> list[SkippedCheck]:
    """Return the checks that need both a training and a validation loader."""
    if not isinstance(config.data, CustomConfig):
        return []
    reason = "only one loader is audited"
    if config.runs_script:
        reason = "the script had not built both loaders when it began to iterate this one"
    why = (
        f"Not checked: overlap between training and validation, since {reason}. task=watch checks "
        "that on a whole script."
    )
    return [SkippedCheck("split_overlap", why)]
