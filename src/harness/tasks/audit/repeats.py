"""Who repeated a sample, and whether the loader's design explains it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.results.record import Finding
from harness.tasks.audit.findings import EXAMPLES, finding
from harness.tasks.audit.keys import among, counted
from harness.tasks.audit.ledger import HEAD, EpochLog
from harness.tasks.audit.universe import identity_of

_TRACED = 10_000
_SYSTEMATIC = 0.1
_BY_WORKER = "Give each worker its own part, by get_worker_info(), or fewer workers."
_BY_RANK = "Split by rank, with a DistributedSampler or its like, and one seed on all ranks."


class _Sightings(NamedTuple):
    keys: Ids
    ranks: Ids
    workers: Ids
    steps: Ids
    is_last: Ids  # in its rank's last batch


def named(keys: Ids, ledgers: Sequence[EpochLog]) -> list[str]:
    """Those of these keys that mean something to the user."""
    identity = identity_of(ledgers)
    if not any(ledger.names for ledger in ledgers):
        return [] if identity == "content" else [f"{identity} {key}" for key in keys.tolist()]
    names = (next((own.names[k] for own in ledgers if k in own.names), None) for k in keys.tolist())
    return [f"id {name}" for name in names if name is not None]


def _sightings(
    wanted: Ids | None, ledgers: Sequence[EpochLog], most: int | None = None
) -> _Sightings:
    parts = []
    for ledger in ledgers:
        keys = ledger.keys.load(most)
        places = np.arange(len(keys)) if wanted is None else np.flatnonzero(among(keys, wanted))
        steps = np.searchsorted(np.cumsum(ledger.counts.load()), places, side="right")
        rank, workers = np.full(len(places), ledger.rank), ledger.workers.load()[steps]
        parts.append(np.stack([keys[places], rank, workers, steps, steps == ledger.steps - 1]))
    return _Sightings(*np.concatenate(parts, axis=1))


def _spread(seen: _Sightings, *sources: Ids) -> int:
    """How many deliveries repeat a sample that came from another of these sources."""
    return int(
        np.unique(np.stack([seen.keys, *sources]), axis=1).shape[1] - len(np.unique(seen.keys))
    )


def repeat_finding(
    extra: Ids, missing: int, ledgers: Sequence[EpochLog], traits: LoaderTraits
) -> Finding:
    traced = np.unique(extra[:_TRACED])
    seen, world = _sightings(traced, ledgers), len(ledgers)
    batch = max(int(ledger.counts.load().max(initial=0)) for ledger in ledgers)
    at_the_end = np.isin(traced, seen.keys[seen.is_last == 1]).all()
    is_replica = missing and 2 * len(extra) >= sum(len(ledger.keys) for ledger in ledgers)
    fails = False
    if traits.inexact_by == "replacement" and not _in_unison(ledgers):
        fix = "Its sampler draws with replacement, so that is by design."
    elif (
        traits.inexact_by == "dali"
        and len(extra) <= batch * world
        and at_the_end
        and not is_replica
    ):
        fix = (
            "DALI pads a last batch with samples of the next shard or epoch. Use "
            "LastBatchPolicy.PARTIAL, with pad_last_batch=True and reader_name."
        )
    elif (
        len(extra) < world
        and at_the_end
        and not (missing and not traits.droppable)
        and (traits.is_sharded or not traits.is_stream)
    ):
        fix = "The sampler pads so that ranks are even. That skews evaluation: drop them there."
    else:
        fails, by_rank = True, _spread(seen, seen.ranks)
        fixes = [_BY_RANK] * bool(by_rank)
        fixes += [_BY_WORKER] * (
            traits.is_stream and _spread(seen, seen.ranks, seen.workers) > by_rank
        )
        fix = (
            " ".join(fixes) or "Look for a sample that is swapped in on error, or an id used twice."
        )
    return _duplicated(
        len(extra), seen, fix, fails, ledgers, traits.workers > 0 and traits.is_stream
    )


def _in_unison(ledgers: Sequence[EpochLog]) -> bool:
    heads = {ledger.keys.load(64).tobytes() for ledger in ledgers}
    return len(heads) < len(ledgers) and len(ledgers[0].keys) >= 16


def endless_repeats(ledgers: Sequence[EpochLog]) -> list[Finding]:
    """A stream that hasn't ended may rightly go round again, or draw at random.

    So we look only at the time in which it still had much that was new, and only for sources that
    repeat each other but not themselves.
    """
    seen = _sightings(None, ledgers, max(1000, HEAD // len(ledgers)))
    order = np.argsort(seen.steps, kind="stable")
    firsts = order[np.unique(seen.keys[order], return_index=True)[1]]
    early = _Sightings(*np.stack(seen)[:, 2 * seen.steps <= seen.steps[firsts].max(initial=0)])
    extra = counted(early.keys.copy()).extra
    crossed = _spread(early, early.ranks, early.workers)
    if crossed < len(extra) or crossed <= _SYSTEMATIC * len(early.keys):
        return []
    repeated = _Sightings(*np.stack(early)[:, np.isin(early.keys, extra)])
    fix = _BY_RANK if _spread(repeated, repeated.ranks) else _BY_WORKER
    return [_duplicated(len(extra), repeated, fix, True, ledgers, True)]


def _duplicated(
    count: int,
    seen: _Sightings,
    fix: str,
    fails: bool,
    ledgers: Sequence[EpochLog],
    by_worker: bool,
) -> Finding:
    keys = np.unique(seen.keys)[:EXAMPLES]
    places = [
        f"step {step} of rank {rank}"
        for key, rank, _, step, _ in zip(*seen, strict=True)
        if key == keys[0]
    ]
    return finding(
        "duplicated",
        f"{count:,} deliveries repeated a sample",
        fix,
        fails=fails,
        count=count,
        examples=named(keys, ledgers) or [f"one at {' and '.join(places[:2])}"],
        ranks=seen.ranks.tolist(),
        workers=seen.workers.tolist() if by_worker else (),
    )
