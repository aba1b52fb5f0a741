"""Running the checks on the evidence, and adding their findings up to a verdict."""

from collections.abc import Callable, Sequence
from importlib import import_module

from harness.results.result import Audit, Finding
from harness.tasks.audit.evidence import Evidence

Check = Callable[[Evidence], list[Finding]]


def _check_in(module: str) -> Check:
    """Return the function `check` of a module in checks/."""
    check: Check = import_module(f"{__package__}.checks.{module}").check
    return check


def check_second_epoch(evidence: Evidence) -> list[Finding]:
    """Run the checks of one epoch again, on the second."""
    if len(evidence.epochs) < 2:
        return []
    second = Evidence(evidence.epochs[1:], evidence.traits, evidence.expected)
    return _prefixed("In epoch 1: ", run_checks(second, EPOCH_CHECKS))


def _check_plan(evidence: Evidence) -> list[Finding]:
    """Run the checks of one epoch on both epochs of the plan, which may reach further."""
    if evidence.plan is None:
        return []
    findings = run_checks(evidence.plan, [*EPOCH_CHECKS, check_second_epoch])
    return _prefixed("In the plan: ", findings)


# These look at one epoch. They also run on the second epoch, on the plan, and in `task=bench`.
EPOCH_CHECKS = (
    _check_in("off_plan"),
    _check_in("uneven_steps"),
    _check_in("missing"),
    _check_in("duplicated"),
)

# Findings of equal severity are reported in this order.
ALL_CHECKS = (
    *EPOCH_CHECKS,
    check_second_epoch,
    _check_in("same_order_every_epoch"),
    _check_in("poor_shuffle"),
    _check_in("idle_workers"),
    _check_in("same_random_across_workers"),
    _check_in("memory_growth"),
    _check_plan,
    _check_in("swapped_samples"),
    _check_in("resume_mismatch"),
    _check_in("backend_mismatch"),
    _check_in("samples_differ"),
)


def judge(evidence: Evidence, checks: Sequence[Check] = ALL_CHECKS, strict: bool = False) -> Audit:
    """Return the findings, the first epoch's counts and the verdict.

    `strict` turns every warning into a failure.
    """
    findings = run_checks(evidence, checks)
    if strict:
        for finding in findings:
            finding.severity = "failure"
    findings.sort(key=lambda finding: finding.severity != "failure")

    coverage = evidence.coverage
    audit = Audit(
        expected=coverage.expected,
        delivered=coverage.delivered,
        missing=coverage.missing,
        duplicated=coverage.duplicated,
        padded=sum(log.padded for log in evidence.logs),
        skipped=sum(log.skipped for log in evidence.logs),
        findings=findings,
    )
    if swapped := len(evidence.swaps.indices):  # each loses one sample and repeats another
        audit.missing = (audit.missing or 0) + swapped
        audit.duplicated = (audit.duplicated or 0) + swapped

    if any(finding.severity == "failure" for finding in findings):
        audit.verdict = "fail"
    elif not evidence.is_complete:
        audit.verdict = "partial"
    elif evidence.doubts:
        audit.verdict = "unchecked"
    else:
        audit.verdict = "pass"
    return audit


def run_checks(evidence: Evidence, checks: Sequence[Check]) -> list[Finding]:
    """Return the checks' findings. A kind is reported a second time only if it is then worse."""
    findings: list[Finding] = []
    for check in checks:
        for finding in check(evidence):
            reported = {earlier.severity for earlier in findings if earlier.kind == finding.kind}
            if "failure" not in reported and finding.severity not in reported:
                findings.append(finding)
    return findings


def _prefixed(prefix: str, findings: list[Finding]) -> list[Finding]:
    for finding in findings:
        finding.message = prefix + finding.message
    return findings
