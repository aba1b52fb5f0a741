"""Recognising the ways of sampling that repeat some samples, and omit others, by design.

A loader's parts may declare such a design. Otherwise the pattern of its repeats has to show it.
Ranks or workers that deliver the same sequence are never a design, except under repeated
augmentation, which hands each view of a sample to another rank.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from harness.evidence.epoch_log import DETAILED_SAMPLES, EpochLog, key_kind_of, split_repeats
from harness.loading.plan import Ids
from harness.verdicts.assessment import Assessment

SAME_SEQUENCE = 0.99  # of two sources' samples are equal; a watch has few from later shards
_LEAST_RUNS = 8
_LEAST_SAMPLES = 16  # fewer may be alike by chance
_LEAST_OWN_REPEATS = 0.05  # of a stream's samples; fewer are more likely swapped in on errors
_MOST_GROUPS = 32  # of a batch sampler, each of which may fill or drop its last batch
_MOST_COMPARED = 16  # sources, in pairs
_BEYOND_CHANCE = 4


def explain_by_design(evidence: Assessment) -> str | None:
    """Return a sentence on the design that repeats and omits this epoch's samples, or None."""
    traits, logs = evidence.traits, evidence.logs
    if key_kind_of(logs) == "none":
        return None
    if traits.is_builtin and traits.inexact_by != "replacement":  # its plan says what is meant
        return None
    if not traits.is_stream and (views := _views_of_each(evidence)):
        return (
            f"Its sampler gives each sample {views} times running, as repeated augmentation does, "
            "so that is by design."
        )
    sources = _keys_by_source(logs, traits.is_stream)
    if _have_twins(sources):
        return None
    if traits.inexact_by == "replacement":
        who = "It draws its shards" if traits.is_stream else "Its sampler draws"
        return f"{who} with replacement, so that is by design."
    if traits.inexact_by == "groups" and _fills_groups(evidence, sources):
        return "Its batch sampler fills or drops each group's last batch, so that is by design."
    looks_drawn = _stream_looks_drawn if traits.is_stream else _indices_look_drawn
    if looks_drawn(evidence, sources):
        return "It seems to draw its samples or shards with replacement, which does that by design."
    return None


def _keys_by_source(logs: Sequence[EpochLog], is_stream: bool) -> list[Ids]:
    """Return the first keys of each rank, or of each worker if the workers choose what to read."""
    sources = []
    for log in logs:
        keys = log.keys.load(_limit(logs))
        workers = log.sample_workers(len(keys)) if is_stream else np.zeros(len(keys), int)
        sources += [keys[workers == worker] for worker in np.unique(workers)]
    return sources


def _limit(logs: Sequence[EpochLog]) -> int:
    return max(1000, DETAILED_SAMPLES // len(logs))


def _have_twins(sources: Sequence[Ids]) -> bool:
    """Return whether two sources give one sequence, for as long as the shorter one lasts."""
    by_start: dict[bytes, list[Ids]] = {}
    for keys in sources:
        if len(keys) >= _LEAST_SAMPLES:
            by_start.setdefault(keys[:_LEAST_SAMPLES].tobytes(), []).append(keys)
    return any(
        np.mean(first[: len(second)] == second[: len(first)]) > SAME_SEQUENCE
        for alike in by_start.values()
        for first, second in combinations(alike[:_MOST_COMPARED], 2)
    )


def _own_repeats(sources: Sequence[Ids]) -> int:
    return sum(len(keys) - len(np.unique(keys)) for keys in sources)


def _all_repeats(sources: Sequence[Ids]) -> Ids:
    return split_repeats(np.concatenate([*sources, np.empty(0, np.int64)])).repeats


def _views_of_each(evidence: Assessment) -> int | None:
    """Return how often each sample comes in a row, if the sampler repeats them all so."""
    logs, is_declared = evidence.logs, evidence.traits.inexact_by == "repeats"
    if key_kind_of(logs) != "index" and not is_declared:  # or the dataset may be repeating them
        return None
    length = min(_limit(logs), *(len(log.keys) for log in logs))
    by_rank = np.stack([log.keys.load(length) for log in logs])
    # With as many ranks as views, all ranks get one sequence, as they do if nothing is split.
    is_split = is_declared and len({log.replica for log in logs}) == len(logs)
    if _have_twins(list(by_rank)) and not is_split:
        return None
    if not is_declared and not _own_repeats(list(by_rank)):
        return None
    for keys in (by_rank.T.ravel(), by_rank.ravel()):  # the ranks take turns, or each has a part
        starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])[: len(keys)]
        runs = np.diff(starts)
        if len(runs) < _LEAST_RUNS or len(np.unique(keys)) < 0.9 * len(starts):
            continue
        views = int(np.median(runs) + 0.5)
        if views > 1 and np.mean(np.abs(runs - views) <= 1) > 0.9:
            return views
    return None


def _fills_groups(evidence: Assessment, sources: Sequence[Ids]) -> bool:
    coverage, logs = evidence.coverage, evidence.logs
    room = _MOST_GROUPS * sum(int(log.step_sizes.load().max(initial=0)) for log in logs)
    across_ranks = len(_all_repeats(sources)) - _own_repeats(sources)
    missing = coverage.missing or 0
    lacks_little = missing <= room and 3 * missing <= (coverage.expected or 0)
    return across_ranks < len(logs) and (coverage.duplicated or 0) <= room and lacks_little


def _has_uneven_counts(keys: Ids) -> bool:
    """Return whether samples come once, twice and more often, as draws do and rounds don't."""
    return len(np.unique(np.unique(keys, return_counts=True)[1])) > 2


def _indices_look_drawn(evidence: Assessment, sources: Sequence[Ids]) -> bool:
    """Return whether each rank's sampler repeats indices, and at irregular distances."""
    own = _own_repeats(sources)
    if key_kind_of(evidence.logs) == "content" or own < _LEAST_RUNS:
        return False
    # By chance, a rank repeats each other rank as often as it repeats itself.
    if len(_all_repeats(sources)) - own > _BEYOND_CHANCE * own * (len(sources) - 1):
        return False
    keys = max(sources, key=len)
    if evidence.traits.size and len(keys) > evidence.traits.size and not evidence.saw_whole_epoch:
        return False  # it may just be going round
    by_key = np.argsort(keys, kind="stable")
    distances = np.diff(by_key)[np.diff(keys[by_key]) == 0]
    if len(np.unique(distances)) < min(_LEAST_SAMPLES, len(distances) / 2):
        return False
    if key_kind_of(evidence.logs) == "id":  # the dataset may be swapping samples in
        return _has_uneven_counts(keys) and 4 * (evidence.coverage.missing or 0) > len(keys)
    may_omit = bool(evidence.coverage.missing) or not evidence.saw_whole_epoch
    return may_omit or _has_uneven_counts(keys)


def _stream_looks_drawn(evidence: Assessment, sources: Sequence[Ids]) -> bool:
    """Return whether a stream's workers repeat themselves as random draws would.

    A worker that is not given its own part repeats the others, but never itself. Data that holds
    a sample twice gives the same repeats in every epoch.
    """
    if not evidence.saw_whole_epoch:
        return any(np.ptp(np.unique(keys, return_counts=True)[1]) > 2 for keys in sources)
    others = [_keys_by_source(logs, True) for logs in evidence.other_epochs]
    repeats, total = _all_repeats(sources), sum(map(len, sources))
    do_repeats_change = any(
        len(np.setxor1d(repeats, _all_repeats(other))) > _LEAST_OWN_REPEATS * total
        or abs(len(repeats) - len(_all_repeats(other))) > _LEAST_OWN_REPEATS * total
        for other in others
    )
    if max(map(_own_repeats, [sources, *others])) > _LEAST_OWN_REPEATS * total:
        return do_repeats_change or any(map(_has_uneven_counts, sources))
    # With few draws no worker may repeat itself. Each then takes a fixed number of samples, alone
    # or among others, and they are not the same ones.
    reference = evidence.single_rank.reference
    has_quota = reference is not None and {len(reference.keys)} == set(map(len, sources))
    are_all_shared = len(repeats) > 0.9 * (total - total / max(1, len(sources)))
    return len(sources) > 1 and has_quota and not are_all_shared
