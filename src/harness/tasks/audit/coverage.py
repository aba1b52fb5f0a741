"""Whether all ranks together delivered each sample once, in an equal number of steps."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from harness.adapters.base import LoaderTraits
from harness.loading.plan import Ids
from harness.results.record import Audit, Finding
from harness.tasks.audit.findings import EXAMPLES, finding
from harness.tasks.audit.keys import Counted, count_keys, gaps, without
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.repeats import endless_repeats, named, repeat_finding
from harness.tasks.audit.universe import ExpectedSamples, identity_of


def judge_epoch(
    ledgers: Sequence[EpochLog], traits: LoaderTraits, universe: ExpectedSamples
) -> Audit:
    """Its counts and findings, without a verdict."""
    whole, keys = all(ledger.whole for ledger in ledgers), count_keys(ledgers)
    owed = [ledger.owed for ledger in ledgers if ledger.owed is not None]
    audit = Audit(
        expected=sum(owed) if owed else universe.size,
        delivered=keys.total,
        padded=sum(ledger.padded for ledger in ledgers),
        skipped=sum(ledger.skipped for ledger in ledgers),
        findings=[*_off_plan(ledgers), *(_uneven(ledgers) if whole else ())],
    )
    if traits.is_stream and (not whole or (universe.is_rough and not universe.tells_repeats)):
        audit.findings += endless_repeats(ledgers) if identity_of(ledgers) != "none" else []
        return audit
    if not universe.tells_repeats:
        return audit
    extra = without(keys.extra, universe.ambiguous) if len(universe.ambiguous) else keys.extra
    audit.duplicated, audit.missing = len(extra), None if audit.expected is None and whole else 0
    absent: Ids = extra[:0]
    if whole and audit.expected is not None:
        audit.missing, absent = _missing(
            keys, audit.expected - (audit.skipped or 0), universe, ledgers
        )
    if audit.missing:
        audit.findings.append(
            _missing_finding(audit.missing, absent, bool(len(extra)), ledgers, traits)
        )
    if len(extra):
        audit.findings.append(repeat_finding(extra, audit.missing or 0, ledgers, traits))
    return audit


def _missing(
    keys: Counted, due: int, universe: ExpectedSamples, ledgers: Sequence[EpochLog]
) -> tuple[int, Ids]:
    if universe.keys is not None:
        absent = without(universe.keys, keys.distinct)
        return len(absent), absent[:EXAMPLES]
    count, distinct, size = max(0, due - len(keys.distinct)), keys.distinct, universe.size or 0
    dense = len(distinct) and distinct[0] >= 0 and distinct[-1] < size
    if count and dense and not any(ledger.skipped for ledger in ledgers):
        return count, gaps(distinct, size, EXAMPLES)
    return count, distinct[:0]


def _missing_finding(
    count: int, absent: Ids, repeats: bool, ledgers: Sequence[EpochLog], traits: LoaderTraits
) -> Finding:
    sizes = np.concatenate([ledger.counts.load() for ledger in ledgers])
    batch, world = int(sizes.max(initial=0)), len(ledgers)
    looks_dropped = (
        traits.is_opaque
        and not traits.is_builtin
        and len(sizes) > 1
        and np.ptp(sizes) == 0
        and count < batch * world
    )
    fails, fix = False, "That is what drop_last costs; turn it off to see every sample."
    if traits.inexact_by == "replacement":
        fix = "Its sampler draws at random, so that is by design."
    elif traits.inexact_by == "dali" and count < batch * world:
        fix = "DALI's last batch policy does that. Use LastBatchPolicy.PARTIAL and pad_last_batch."
    elif repeats or not (count < traits.droppable * world or looks_dropped):
        fails = True
        fix = (
            "Shuffle with one seed on all ranks before splitting, and swap in no other sample."
            if repeats
            else "Split so that every remainder goes to some rank and worker."
        )
    return finding(
        "missing",
        f"{count:,} samples were not delivered",
        fix,
        fails=fails,
        count=count,
        examples=named(absent, ledgers),
        ranks=range(world),
    )


def _uneven(ledgers: Sequence[EpochLog]) -> list[Finding]:
    steps = Counter(ledger.steps for ledger in ledgers)
    if len(steps) == 1:
        return []
    usual = steps.most_common(1)[0][0]
    extremes = (pick(ledgers, key=lambda ledger: ledger.steps) for pick in (min, max))
    return [
        finding(
            "uneven_steps",
            f"Ranks take {min(steps):,} to {max(steps):,} steps, so training would hang",
            "Pad or cut every rank to one number of batches, or train under torch's Join.",
            fails=True,
            count=max(steps) - min(steps),
            examples=[f"{own.steps:,} on rank {own.rank}" for own in extremes],
            ranks=[ledger.rank for ledger in ledgers if ledger.steps != usual],
        )
    ]


def _off_plan(ledgers: Sequence[EpochLog]) -> list[Finding]:
    if not (count := sum(ledger.strayed for ledger in ledgers)):
        return []
    what, fix = f"{count:,} slots strayed from the plan", "Try another backend, and report it."
    ranks = [ledger.rank for ledger in ledgers if ledger.strayed]
    return [finding("off_plan", what, fix, fails=True, count=count, ranks=ranks)]
