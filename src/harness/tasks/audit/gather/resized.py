"""Checking that a job of another shape would deliver what this one had left of an epoch."""

import time
from collections.abc import Sequence

import numpy as np

from harness.adapters.base import LoaderAdapter
from harness.tasks.audit.epoch_log import EpochLog, all_ended
from harness.tasks.audit.evidence import Divergence, ResumeOutcome
from harness.tasks.audit.findings import MAX_EXAMPLES, describe_keys
from harness.tasks.audit.keys import without


def resume_resized(adapter: LoaderAdapter, logs: Sequence[EpochLog]) -> list[ResumeOutcome]:
    """Compare the second half of the first epoch, as delivered, with its plan after resizing."""
    step, began = logs[0].steps // 2, time.perf_counter()
    if adapter.plan is None or not step or not all_ended(logs) or any(log.skipped for log in logs):
        return []
    world_size = 3 if len(logs) == 2 else 2
    resized = adapter.plan.resized_ids(0, step, world_size, (adapter.traits.batch_size or 0) + 1)
    if resized is None:
        return []
    rest = [log.keys.load()[int(log.step_sizes.load(step).sum()) :] for log in logs]
    due, resized = np.sort(np.concatenate(rest)), np.sort(resized)
    divergence = None
    if not np.array_equal(due, resized):
        lost = without(due, resized)
        repeated = len(resized) - (len(due) - len(lost))
        what = f"lost {len(lost):,} samples and repeated {repeated:,}"
        divergence = Divergence(
            what, len(lost) + repeated, describe_keys(lost[:MAX_EXAMPLES], logs)
        )
    return [ResumeOutcome("resized", 0, time.perf_counter() - began, divergence)]
