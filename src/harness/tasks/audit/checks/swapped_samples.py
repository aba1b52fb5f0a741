"""A dataset answers an index with another's sample, which is both `duplicated` and `missing`.

The keys don't show this, since every index still comes once. gather/swaps.py detects it.
"""

import numpy as np

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding
from harness.tasks.audit.keys import is_in


def check(evidence: Evidence) -> list[Finding]:
    indices = sorted(evidence.swaps.indices)
    if not indices:
        return []
    how_many = f"At least {len(indices):,}" if evidence.swaps.may_be_more else f"{len(indices):,}"
    wording_by_kind = {
        "duplicated": f"{how_many} indices were answered with another's sample, or a placeholder",
        "missing": f"{how_many} samples were never delivered, since others were swapped in",
    }
    ranks = [log.rank for log in evidence.logs if is_in(log.keys.load(), np.array(indices)).any()]
    fix = "Let __getitem__ raise on a bad sample"
    if caught := evidence.swaps.caught:
        fix = f"The dataset catches {caught}. Let that raise, and remove or repair the bad samples"
    elif len(evidence.logs) > 1:
        fix += ", and build the same dataset on every rank"
    return [
        make_finding(
            kind,
            what,
            f"{fix}.",
            fails=True,
            count=len(indices),
            examples=[f"index {index}" for index in indices],
            ranks=ranks,
        )
        for kind, what in wording_by_kind.items()
    ]
