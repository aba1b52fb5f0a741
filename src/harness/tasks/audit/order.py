"""Whether a loader that means to shuffle does so, anew each epoch and well."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.results.record import Finding
from harness.tasks.audit.findings import finding
from harness.tasks.audit.ledger import HEAD, EpochLog

_LEAST_TO_REPEAT = 8  # fewer samples may fall into the same order by chance
_LEAST_TO_MIX = 200
_ALIKE = 0.5  # the correlation of samples one batch apart
_NEAR = 0.1  # of an epoch; a full shuffle puts neighbours 0.29 apart, at the median


def judge_order(
    epochs: Sequence[Sequence[EpochLog]], traits: LoaderTraits, stable: bool
) -> list[Finding]:
    first = epochs[0]
    if traits.shuffles is False or (traits.is_builtin and traits.size is None):
        return []
    shuffles = traits.shuffles or _is_scrambled(first)
    findings = []
    if (shuffles or (traits.has_set_epoch and not _is_in_order(first[0]))) and len(epochs) > 1:
        findings += _same_order(first, epochs[1], traits)
    if not traits.is_builtin or traits.is_opaque:
        findings += _poor_shuffle(epochs, bool(shuffles), stable)
    return findings


def _numberings(ledger: EpochLog) -> dict[str, Ids]:
    """Whatever may number or label the first samples."""
    length = min(HEAD, len(ledger.keys))
    found = {name: own.load(length) for name, own in ledger.hints.items() if len(own) >= length}
    if ledger.identity in ("id", "index") and not ledger.names:
        found[ledger.identity] = ledger.keys.load(length)
    return found


def _by_worker(ledger: EpochLog, values: Ids) -> Iterator[Ids]:
    workers = ledger.first_workers(len(values))
    return (values[workers == worker] for worker in np.unique(workers))


def _is_in_order(ledger: EpochLog) -> bool:
    return any(
        all((np.diff(own) > 0).all() for own in _by_worker(ledger, values))
        for values in _numberings(ledger).values()
    )


def _is_scrambled(ledgers: Sequence[EpochLog]) -> bool:
    """Some field counts the samples, and does not come in rising order. Evaluation's would."""
    total, whole = sum(len(own.keys) for own in ledgers), all(own.whole for own in ledgers)
    for values in _numberings(ledgers[0]).values():
        counts_them = len(np.unique(values)) > 0.9 * len(values) >= 0.9 * _LEAST_TO_REPEAT
        if counts_them and (np.ptp(values) < 4 * total or not whole):
            steps = np.concatenate([np.diff(own) for own in _by_worker(ledgers[0], values)])
            # Interleaved sources fall and rise too, but by the same few amounts.
            varied = len(np.unique(steps)) > min(16, len(steps) // 3)
            if len(steps) and varied and 0.2 < np.mean(steps < 0) < 0.8:
                return True
    return False


def _same_order(
    first: Sequence[EpochLog], second: Sequence[EpochLog], traits: LoaderTraits
) -> list[Finding]:
    def repeats(before: EpochLog, after: EpochLog) -> bool:
        length = min(HEAD, len(before.keys), len(after.keys))
        if np.array_equal(before.keys.load(length), after.keys.load(length)):
            return True
        ours, theirs = _numberings(before), _numberings(after)  # contents may be augmented
        return any(
            len(np.unique(own)) > 0.9 * len(own) and np.array_equal(own, theirs.get(name, ()))
            for name, own in ours.items()
            if before.identity == "content"
        )

    compared = sum(min(len(a.keys), len(b.keys)) for a, b in zip(first, second, strict=True))
    if compared < _LEAST_TO_REPEAT or not all(map(repeats, first, second)):
        return []
    fix = (
        "Call set_epoch before each epoch (if your loop does, pass data.set_epoch=true). It "
        "reaches a dataset in persistent workers only through shared memory."
    )
    if traits.is_builtin:
        fix = "There may be too few samples of each cost to swap."
    what = f"Epoch 1 repeats the order of epoch 0, in all {compared:,} samples"
    return [
        finding(
            "same_order_every_epoch",
            what,
            fix,
            fails=False,
            count=compared,
            ranks=range(len(first)),
        )
    ]


def _poor_shuffle(
    epochs: Sequence[Sequence[EpochLog]], shuffles: bool, stable: bool
) -> list[Finding]:
    ledger = epochs[0][0]
    if len(ledger.keys) < _LEAST_TO_MIX or ledger.steps < 8:
        return []
    fields = {name: own for name, own in _numberings(ledger).items() if np.ptp(own)}
    labels = {name: own for name, own in fields.items() if 2 * len(np.unique(own)) < len(own)}
    near = _neighbours_stay(ledger, epochs[1][0]) if len(epochs) > 1 and stable else None
    if not shuffles and near is None:
        return []
    lag = int(ledger.counts.load().max())
    alike = {name: _correlation(ledger, own, lag) for name, own in (labels or fields).items()}
    if alike and max(alike.values()) > _ALIKE and (near is None or near < 2 * _NEAR):
        name = max(alike, key=alike.__getitem__)
        what = f"`{name or 'the value'}` correlates {alike[name]:.2f} from one batch to the next"
    elif not alike and near is not None and near < _NEAR:
        what = f"Samples that come together stay within {near:.0%} of an epoch of each other"
    else:
        return []
    fix = "Shuffle the data once where it is stored, or use a larger buffer and more shards."
    what = f"The shuffle is too local: {what}"
    return [
        finding("poor_shuffle", what, fix, fails=False, count=len(ledger.keys), ranks=[ledger.rank])
    ]


def _correlation(ledger: EpochLog, values: Ids, lag: int) -> float:
    parts = [own for own in _by_worker(ledger, values) if len(own) > lag]
    if not parts:
        return 0.0
    before, after = (
        np.concatenate([own[part] for own in parts]) for part in (slice(-lag), slice(lag, None))
    )
    return float(np.corrcoef(before, after)[0, 1]) if np.ptp(before) and np.ptp(after) else 0.0


def _neighbours_stay(first: EpochLog, second: EpochLog) -> float | None:
    """How far apart those a batch apart in one epoch are in the next. None if nothing moved."""
    before, after = first.keys.load(HEAD), second.keys.load(HEAD)
    if not len(after) or np.array_equal(before, after):
        return None
    order = np.argsort(after)
    places = order.take(np.searchsorted(after, before, sorter=order), mode="clip")
    places, lag = places[after[places] == before], int(first.counts.load().max())
    if len(places) < max(_LEAST_TO_MIX, 2 * lag):
        return None
    return float(np.median(np.abs(places[lag:] - places[:-lag])) / len(after))
