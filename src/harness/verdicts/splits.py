"""Checks of a validation loader: that it is held out from training, and that it is not random."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.adapters.reports import REPEATS, Basis
from harness.evidence.epoch_log import Epochs, concatenate, is_in, reports_of, split_repeats
from harness.evidence.samples import SampleEvidence, SkippedCheck
from harness.evidence.splits import Split, SplitPair, Variation
from harness.loading.plan import Ids
from harness.results.result import Finding
from harness.verdicts.findings import MAX_EXAMPLES, make_finding

Outcomes = list[Finding | SkippedCheck]
Hashes = dict[str, list[int]]  # of each field's shape and content

_USUAL_REPEATS = 0.05  # of a list's files; with more, one file may hold several samples


class _Overlap(NamedTuple):
    shared: int  # validation samples that training has too
    total: int  # validation samples
    covers_training: bool
    is_within_a_rank: bool
    has_repeats: bool  # many indices of one loader lead to the same key
    indices: list[int]  # examples, as the validation loader numbers them
    ranks: list[int]  # that validate on them


def check_splits(evidence: SampleEvidence) -> Outcomes:
    outcomes: Outcomes = []
    for pair in evidence.splits:
        variation = pair.validation.variation or _variation_in(evidence.epochs, pair.validation)
        outcomes += [*_check_overlap(pair), *_check_randomness(pair, variation)]
    return outcomes


def _check_overlap(pair: SplitPair) -> Outcomes:
    training, validation, others = pair

    def not_made(reason: str) -> Outcomes:
        why = f"Not checked: whether {validation.name} overlaps {training.name}, since {reason}."
        return [SkippedCheck("split_overlap", why)]

    if not (training.ranks and validation.ranks):
        return not_made("one of them has no indices that lead to its samples")
    if _is_of_an_earlier_fold(pair):
        return not_made("a training loader had been built anew over other samples")
    if not _are_comparable(training, validation):
        return not_made("they share neither a list of files nor a dataset")
    overlap = _overlap(training, validation)
    if not overlap.shared:
        if copies := _copied_files(training, validation):
            return [copies]
        if not all(map(_is_whole, (training, validation))):
            return not_made(
                "only some of their samples were identified, and none of those is shared"
            )
        return []
    # In a k-fold job, each fold's validation samples are in the other folds' training sets.
    is_held_out = any(
        other.is_training
        and _are_comparable(other, validation)
        and not _overlap(other, validation).shared
        and (overlap.covers_training or _overlap(other, training).shared)
        for other in others
    )
    if is_held_out:
        return []
    is_nested = overlap.shared == overlap.total or overlap.covers_training
    if is_nested and not _read_alike(training, validation):
        return not_made("their datasets share rows, but may read different parts of each")
    is_inside = overlap.shared == overlap.total and _is_alike_on_all_ranks(training)
    has_held_out = (is_inside or overlap.covers_training) and any(
        not other.is_training and not _is_inside(other, training) for other in others
    )
    if overlap.covers_training:
        if has_held_out or not validation.is_role_certain:
            return not_made("it reads the whole training set, which is taken to be meant")
        what = f"{_sentence(validation.name)} evaluates on all that {training.name} trains on"
        fix = "That measures the fit to the training set. To validate, hold samples out."
        return [make_finding("split_overlap", what, fix, fails=False, count=overlap.shared)]
    return [_overlap_finding(pair, overlap, may_be_meant=has_held_out)]


def _overlap_finding(pair: SplitPair, overlap: _Overlap, may_be_meant: bool) -> Finding:
    training, validation, _ = pair
    basis = min(each.facts.basis for split in (training, validation) for each in split.ranks)
    fix = "This inflates the validation score. Split once, and give each loader its own part."
    if not overlap.is_within_a_rank and not _is_alike_on_all_ranks(training):
        fix = (
            "The split differs by rank. Make it the same on all ranks, as with random_split(..., "
            "generator=torch.Generator().manual_seed(0))."
        )
    may_be_separate = not (overlap.is_within_a_rank or training.is_sharded)
    is_alike = _read_alike(training, validation)
    relation = "are also" if is_alike else "come from the same rows as"
    doubts = {
        "the two datasets read different parts of each row": not is_alike,
        "the two lists name files in different folders": basis == Basis.NAMES,
        "each rank has data of its own": basis == Basis.OBJECT and may_be_separate,
        "they are different parts of the same files": overlap.has_repeats,
        "this loader is meant to measure the fit to the training set": may_be_meant,
        "this loader is not for validation": not validation.is_role_certain,
    }
    doubt = next((text for text, applies in doubts.items() if applies), None)
    return make_finding(
        "split_overlap",
        f"{overlap.shared:,} of the {overlap.total:,} validation samples of {validation.name} "
        f"{relation} training samples of {training.name}",
        f"{fix} Ignore this if {doubt}." if doubt else fix,
        fails=doubt is None,
        count=overlap.shared,
        examples=[f"index {index}" for index in overlap.indices],
        ranks=overlap.ranks if len(training.ranks) > 1 else (),
    )


def _copied_files(training: Split, validation: Split) -> Finding | None:
    """Find validation files that have the bytes of a training file, under another path."""
    own, trained = validation.ranks[0], training.ranks[0].contents

    def occurs_once(contents: Ids) -> Ids:  # unlike a blank picture or an empty mask
        values, counts = np.unique(contents, return_counts=True)
        return np.asarray(values[counts == 1])

    shared = np.intersect1d(occurs_once(own.contents), occurs_once(trained))
    found = np.flatnonzero(np.isin(own.contents, shared))
    if not len(found):
        return None
    return make_finding(
        "split_overlap",
        f"{len(found):,} of the {len(own.contents):,} validation files of {validation.name} that "
        f"were compared are copies of training files of {training.name}",
        "This inflates the validation score. Take the copies out of one of the two.",
        fails=False,  # only parts of the files were compared
        count=len(found),
        examples=[f"index {own.indices[at]}" for at in found[:MAX_EXAMPLES]],
    )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _is_of_an_earlier_fold(pair: SplitPair) -> bool:
    """Say whether the training loader's keys may be of another fold than the validation's."""
    training, validation, others = pair
    began = {each.rank: each.facts.began_at for each in validation.ranks}
    # A fold's training loader may have taken the number of any earlier fold's.
    folds = [each for each in others if each.is_training and _are_comparable(each, training)]
    ranks = [each for split in (training, *folds) for each in split.ranks]
    replaced = [(each.rank, at) for each in ranks if (at := each.facts.replaced_at)]
    if any(at < began.get(rank, 0) for rank, at in replaced):
        return True
    # A trainer may try a fold's validation loader before it begins to train on that fold.
    return bool(replaced) and any(
        not other.is_training
        and _are_comparable(training, other)
        and other.ranks[0].facts.began_at < validation.ranks[0].facts.began_at
        for other in others
    )


def _are_comparable(first: Split, second: Split) -> bool:
    sources = {source for each in first.ranks for source in each.facts.sources}
    return any(not sources.isdisjoint(each.facts.sources) for each in second.ranks)


def _read_alike(training: Split, validation: Split) -> bool:
    """Say whether a row that both have gives both the same sample, but for its transforms."""
    trained, validated = (
        {reader for each in split.ranks for reader in each.facts.readers}
        for split in (training, validation)
    )
    return validated == trained or (bool(validated) and validated <= trained)


def _is_whole(split: Split) -> bool:
    """Say whether the ranks together have the key of every sample that the loader draws from."""
    facts = split.ranks[0].facts
    has_every_share = len({each.facts.first for each in split.ranks}) == facts.stride
    return has_every_share and all(
        len(each.keys) == len(each.indices) and not each.facts.is_excerpt for each in split.ranks
    )


def _is_alike_on_all_ranks(split: Split) -> bool:
    return len({each.facts.signature for each in split.ranks}) == 1


def _is_inside(validation: Split, training: Split) -> bool:
    if not _are_comparable(training, validation):
        return False
    overlap = _overlap(training, validation)
    return overlap.shared == overlap.total


def _overlap(training: Split, validation: Split) -> _Overlap:
    """Compare the keys of all ranks, with only one rank's training keys in memory at a time."""
    held_out = split_repeats(concatenate(each.keys for each in validation.ranks)).distinct
    is_shared = np.zeros(len(held_out), bool)
    own_keys = {each.rank: each.keys for each in validation.ranks}
    covers = validation.ranks[0].facts.size >= training.ranks[0].facts.size
    is_within_a_rank = has_repeats = False
    for each in training.ranks:
        trained, repeats = split_repeats(each.keys.load())
        has_repeats |= len(repeats) > _USUAL_REPEATS * len(trained)
        is_held_out = is_in(trained, held_out)
        covers &= bool(is_held_out.all())
        shared = trained[is_held_out]
        del trained, repeats
        is_shared[np.searchsorted(held_out, shared)] = True
        if not is_within_a_rank and each.rank in own_keys:
            is_within_a_rank = bool(is_in(own_keys[each.rank].load(), shared).any())
    shared, indices, ranks = held_out[is_shared], list[int](), []
    for each in validation.ranks if len(shared) else ():
        keys = each.keys.load()
        if len(found := np.flatnonzero(is_in(keys, shared))):
            indices = indices or [int(each.indices[at]) for at in found[:MAX_EXAMPLES]]
            ranks.append(each.rank)
        has_repeats |= len(split_repeats(keys).repeats) > _USUAL_REPEATS * len(keys)
    # Only files can hold several samples. Repeated rows are oversampling.
    has_repeats &= any(each.facts.has_files for each in validation.ranks)
    totals = len(shared), len(held_out)
    return _Overlap(*totals, covers, is_within_a_rank, has_repeats, indices, ranks)


def _check_randomness(pair: SplitPair, variation: Variation) -> Outcomes:
    training, validation, _ = pair
    facts = validation.ranks[0].facts if validation.ranks else None
    transforms = ", ".join(facts.random_transforms[:MAX_EXAMPLES]) if facts else ""
    if not validation.is_role_certain and not _has_own_samples(pair):
        return []  # it may only compute statistics of the training set
    if variation.indices:
        fields = ", ".join(variation.fields[:MAX_EXAMPLES])
        where = f" in field {fields}" if fields else ""  # a bare array has no name
        what = (
            f"{len(variation.indices):,} of {variation.compared:,} validation samples of "
            f"{validation.name} changed{where} when they were read again"
        )
    elif variation.compared:
        return []
    elif variation.draws and transforms:
        what = f"{_sentence(validation.name)} draws random numbers to make its validation samples"
    else:
        why = (
            f"Not checked: whether {validation.name} is random, since no sample was read twice "
            "under the same settings."
        )
        return [SkippedCheck("random_validation", why)]
    fix = f"Take {transforms or 'the random transforms'} out of validation, so that scores repeat."
    trainers = {each.rank: each.facts.preparers for each in training.ranks}
    if facts and set(facts.preparers) <= set(trainers.get(validation.ranks[0].rank, ())):
        fix = (
            f"It shares one dataset object with {training.name}, and so that dataset's transform. "
            f"Build the dataset twice, and give each subset its own. {fix}"
        )
    examples = [f"index {index}" for index in variation.indices]
    count = len(examples) or None
    return [
        make_finding("random_validation", what, fix, fails=False, count=count, examples=examples)
    ]


def _has_own_samples(pair: SplitPair) -> bool:
    training, validation, _ = pair
    return not (_are_comparable(training, validation) and _overlap(*pair[:2]).covers_training)


def _variation_in(epochs: Epochs, split: Split) -> Variation:
    """Compare the samples that were hashed in both of a loader's first passes."""
    reports = [each.content for _, each in reports_of(epochs, REPEATS)]
    streams = [[log.random_streams for log in logs] for logs in epochs]
    draws = any(report["draws"] for report in reports) or any(
        stream > 0
        for by_worker in streams[0]
        for each in by_worker.values()
        for stream in each.values()
    )
    facts = [each.facts for each in split.ranks]
    is_other_data = not facts or any(each.replaced_at for each in facts)
    # A loader that was built anew may have been given another fixed transform.
    if len(epochs) < 2 or is_other_data or (not draws and any(each.is_rebuilt for each in facts)):
        return Variation(draws=draws)
    passes: list[dict[tuple[int, int], Hashes]] = [{}, {}]
    for hashes, logs in zip(passes, epochs, strict=False):
        for log, report in reports_of([logs], REPEATS):
            hashes |= {(log.rank, index): each for index, each in report.content["samples"]}
    first, second = passes
    both = sorted(first.keys() & second.keys())
    variation = compare_readings([(key[1], first[key], second[key]) for key in both], draws)
    setups = [
        {each.content.get("setup") for _, each in reports_of([logs], REPEATS)}
        for logs in epochs[:2]
    ]
    if variation.indices and not draws and setups[0] - {None} != setups[1] - {None}:
        return Variation()  # the script changed the transform, as for test-time augmentation
    # Workers that are seeded alike in each pass repeat their augmentation.
    repeats_draws = draws and any(streams[0]) and streams[0] == streams[1]
    return Variation(draws=True) if repeats_draws and not variation.indices else variation


def compare_readings(readings: Sequence[tuple[int, Hashes, Hashes]], draws: bool) -> Variation:
    """Compare two readings of each index. Without draws, a new shape is a new setting."""
    compared, differing, fields = set(), set(), dict[str, None]()
    for index, first, second in readings:
        for name in first.keys() & second.keys():
            compared.add(index)
            if first[name] != second[name] and (draws or first[name][0] == second[name][0]):
                differing.add(index)
                fields[name] = None
    return Variation(len(compared), sorted(differing), sorted(fields), draws)
