"""From all ranks' ledgers to findings."""

from collections.abc import Sequence

from harness.audit.coverage import judge_epoch
from harness.audit.ledger import Ledger
from harness.audit.order import judge_order
from harness.audit.universe import Universe
from harness.audit.workers import judge_workers
from harness.results.record import Audit, Finding
from harness.subjects.subject import Traits

Epochs = Sequence[Sequence[Ledger]]


def judge_epochs(epochs: Epochs, traits: Traits, universe: Universe) -> Audit:
    """The counts are the first epoch's. A later one adds only what is new, or worse."""
    audit = judge_epoch(epochs[0], traits, universe)
    for number, ledgers in enumerate(epochs[1:], 1):
        add_findings(audit, judge_epoch(ledgers, traits, universe).findings, f"In epoch {number}: ")
    audit.findings += judge_order(epochs, traits, universe.stable) + judge_workers(
        epochs[0], traits
    )
    return audit


def add_findings(audit: Audit, findings: Sequence[Finding], preface: str = "") -> None:
    for own in findings:
        known = {old.severity for old in audit.findings if old.kind == own.kind}
        if not known & {"failure", own.severity}:
            own.message = preface + own.message
            audit.findings.append(own)


def are_whole(epochs: Epochs) -> bool:
    return len(epochs) == 2 and all(ledger.whole for ledgers in epochs for ledger in ledgers)
