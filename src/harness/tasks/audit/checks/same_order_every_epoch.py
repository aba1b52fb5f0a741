"""`same_order_every_epoch`: a loader that means to shuffle gives the same order twice."""

import numpy as np

from harness.results.result import Finding
from harness.tasks.audit import order
from harness.tasks.audit.epoch_log import DETAILED_SAMPLES, EpochLog
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    if len(evidence.epochs) < 2 or not _means_to_shuffle(evidence):
        return []
    pairs = list(zip(evidence.epochs[0], evidence.epochs[1], strict=True))
    compared = sum(min(len(first.keys), len(second.keys)) for first, second in pairs)
    if compared < order.MIN_SAMPLES or not all(_have_same_order(*pair) for pair in pairs):
        return []
    if evidence.traits.is_builtin:
        fix = "There may be too few samples of each cost to swap."
    else:
        fix = (
            "Call set_epoch before each epoch (if your loop does, pass data.set_epoch=true). It "
            "reaches a dataset in persistent workers only through shared memory."
        )
    finding = make_finding(
        "same_order_every_epoch",
        f"Epoch 1 repeats the order of epoch 0, in all {compared:,} samples",
        fix,
        fails=False,
        count=compared,
        ranks=range(len(pairs)),
    )
    return [finding]


def _means_to_shuffle(evidence: Evidence) -> bool:
    traits = evidence.traits
    if not order.has_order_to_check(traits):
        return False
    if traits.shuffles or order.looks_shuffled(evidence.logs):
        return True
    return traits.has_set_epoch and not _is_in_order(evidence.logs[0])


def _is_in_order(log: EpochLog) -> bool:
    """Return whether some field only ever rises, within each worker."""
    return any(
        all((np.diff(part) > 0).all() for part in order.split_by_worker(log, values))
        for values in order.integer_fields(log).values()
    )


def _have_same_order(first: EpochLog, second: EpochLog) -> bool:
    length = min(DETAILED_SAMPLES, len(first.keys), len(second.keys))
    if np.array_equal(first.keys.load(length), second.keys.load(length)):
        return True
    if first.key_kind != "content":
        return False
    # Augmentation changes a sample's content, but not a field that numbers it.
    second_fields = order.integer_fields(second)
    return any(
        order.is_nearly_unique(values) and np.array_equal(values, second_fields.get(name, ()))
        for name, values in order.integer_fields(first).items()
    )
