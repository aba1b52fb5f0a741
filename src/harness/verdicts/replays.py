"""`replayed_batches`: the loop gets the same batches again, because of how it calls its loader."""

import numpy as np

from harness.evidence.samples import LEAST_RESTARTS, Restarts
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import MAX_EXAMPLES, describe_keys, make_finding

_KEEP_THE_ITERATOR = "Call iter(loader) once, before the loop, and again only when it is exhausted."


def check_replayed_batches(evidence: Assessment) -> list[Finding]:
    """Report a loop that restarts its loader at each step, or that cycles over one epoch."""
    if evidence.restarts:
        return [_restarting(evidence, evidence.restarts)]
    if evidence.traits.is_cycled:
        finding = make_finding(
            "replayed_batches",
            "itertools.cycle keeps the first epoch's batches in memory and replays them, with no "
            "new shuffle or augmentation",
            "Use a generator instead: `while True: yield from loader`.",
            fails=False,
            ranks=[log.rank for log in evidence.logs],
        )
        return [finding]
    return _check_one_batch_for_ever(evidence)


def _restarting(evidence: Assessment, restarts: Restarts) -> Finding:
    what = f"The loop restarted the loader {restarts.total:,} times, as next(iter(loader)) does"
    is_same = restarts.same > restarts.changed
    if is_same:
        what += ", and so got the same first samples again and again"
    elif restarts.changed:
        what += ". Its batches differ, but no epoch ends, so samples may repeat before others come"
    else:
        what += ", and so may get its first batch again and again"
    return make_finding(
        "replayed_batches",
        what,
        _KEEP_THE_ITERATOR,
        fails=is_same and evidence.is_training,
        count=restarts.total,
        examples=[f"index {index}" for index in restarts.indices] if is_same else (),
        ranks=[log.rank for log in evidence.logs],
    )


def _check_one_batch_for_ever(evidence: Assessment) -> list[Finding]:
    """Find a loader that restarts a DataLoader inside it, and so has only one batch to give."""
    log, size = evidence.logs[0], evidence.traits.size
    if log.key_kind not in ("id", "index") or log.steps < LEAST_RESTARTS:
        return []
    first = log.keys.load(int(log.step_sizes.load(1)[0]))
    is_all_data = size is not None and len(first) * len(evidence.logs) >= size
    if is_all_data or len(first) < 2 or len(log.keys) != log.steps * len(first):
        return []
    start = log.keys.load(100 * len(first))
    if len(np.unique(first)) < len(first) or (start.reshape(-1, len(first)) != first).any():
        return []
    finding = make_finding(
        "replayed_batches",
        "Every step got the same samples, as next(iter(loader)) would give them",
        _KEEP_THE_ITERATOR,
        fails=evidence.is_training and size is not None,  # or one batch may be all the data
        count=log.steps - 1,
        examples=describe_keys(first[:MAX_EXAMPLES], evidence.logs),
        ranks=[log.rank],
    )
    return [finding]
