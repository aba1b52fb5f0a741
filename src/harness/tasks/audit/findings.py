"""Wording a finding, and the verdict that findings add up to."""

from collections.abc import Iterable, Sequence

from harness.results.record import Audit, Finding

EXAMPLES = 5
_LISTED = 8


def finding(
    kind: str,
    what: str,
    fix: str,
    *,
    fails: bool,
    count: int | None = None,
    examples: Iterable[object] = (),
    ranks: Iterable[int] = (),
    workers: Iterable[int] = (),
) -> Finding:
    shown = [str(own) for own in examples][:EXAMPLES]
    ranks, workers = sorted(set(ranks)), sorted(set(workers))
    places = [_listed(noun, own) for noun, own in (("rank", ranks), ("worker", workers)) if own]
    where = f" ({'; '.join(places)})" if places else ""
    such_as = f", such as {', '.join(shown)}" if shown else ""
    return Finding(
        kind=kind,
        message=f"{what}{such_as}{where}. {fix}",
        severity="failure" if fails else "warning",
        count=count,
        examples=shown,
        ranks=ranks,
        workers=workers,
        fix=fix,
    )


def _listed(noun: str, numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _LISTED:,} more" if len(numbers) > _LISTED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}"


def conclude(audit: Audit, whole: bool, decided: bool, strict: bool = False) -> Audit:
    if strict:
        for own in audit.findings:
            own.severity = "failure"
    audit.findings.sort(key=lambda own: own.severity)
    if any(own.severity == "failure" for own in audit.findings):
        audit.verdict = "fail"
    else:
        audit.verdict = "partial" if not whole else "pass" if decided else "unchecked"
    return audit
