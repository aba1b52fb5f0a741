"""`missing`: an epoch lacks samples. coverage.py counts them, and this finds the cause."""

import numpy as np

from harness.results.result import Finding
from harness.tasks.audit.epoch_log import batch_sizes
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import describe_keys, make_finding


def check(evidence: Evidence) -> list[Finding]:
    coverage = evidence.coverage
    if not coverage.missing:
        return []
    by_design = _explain_by_design(evidence, coverage.missing)
    if by_design:
        fix = by_design
    elif coverage.duplicated:
        fix = "Shuffle with one seed on all ranks before splitting, and swap in no other sample."
    else:
        fix = "Split so that every remainder goes to some rank and worker."
    finding = make_finding(
        "missing",
        f"{coverage.missing:,} samples were not delivered",
        fix,
        fails=not by_design,
        count=coverage.missing,
        examples=describe_keys(coverage.missing_keys, evidence.logs),
        ranks=range(len(evidence.logs)),
    )
    return [finding]


def _explain_by_design(evidence: Evidence, missing: int) -> str | None:
    """Return what to tell the user if the loader is meant to lose these samples, or else None."""
    traits, world_size = evidence.traits, len(evidence.logs)
    sizes = batch_sizes(evidence.logs)
    fit_in_last_batches = missing < int(sizes.max(initial=0)) * world_size
    if traits.inexact_by == "replacement":
        return "Its sampler draws at random, so that is by design."
    if traits.inexact_by == "dali" and fit_in_last_batches:
        return "DALI's last batch policy does that. Use LastBatchPolicy.PARTIAL and pad_last_batch."
    if evidence.coverage.duplicated:  # drop_last repeats nothing
        return None
    # Where the loader's settings can't be seen, only batches that are all full suggest drop_last.
    hides_settings = traits.is_opaque and not traits.is_builtin
    are_all_full = len(sizes) > 1 and np.ptp(sizes) == 0
    looks_dropped = hides_settings and are_all_full and fit_in_last_batches
    if missing < traits.droppable * world_size or looks_dropped:
        return "That is what drop_last costs; turn it off to see every sample."
    return None
