"""`backend_mismatch`: the backend of `audit.against` delivers other batches.

gather/backends.py compares them as they arrive, since an audit keeps no batch.
"""

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    if evidence.backends is None or not evidence.backends.places:
        return []
    names, places = evidence.backends.names, evidence.backends.places
    finding = make_finding(
        "backend_mismatch",
        f"{names[0]} and {names[1]} differ in {len(places):,} places",
        "Look at the contact sheet, and at task=scan for rotation, colour tags and frame rates.",
        fails=True,
        count=len(places),
        examples=places,
        ranks=[0],
    )
    return [finding]
