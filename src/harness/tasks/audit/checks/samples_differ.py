"""`samples_differ`: the loader of `audit.against` delivers other samples.

gather/other_loader.py compares them as they arrive, since an audit keeps no batch.
"""

from harness.results.result import Finding
from harness.tasks.audit.evidence import Evidence, FieldDifference
from harness.tasks.audit.findings import MAX_EXAMPLES, make_finding


def check(evidence: Evidence) -> list[Finding]:
    differences = evidence.other_loader
    if differences is None or not (differences.fields or any(differences.unmatched)):
        return []
    first, second = differences.names
    fields = list(differences.fields.items())
    clauses = [_describe(name, field, differences.compared) for name, field in fields]
    del clauses[MAX_EXAMPLES:]
    if len(fields) > MAX_EXAMPLES:
        clauses.append(f"{len(fields) - MAX_EXAMPLES:,} more fields differ")
    for name, count in zip(differences.names, differences.unmatched, strict=True):
        if count:
            clauses.append(f"{name} delivers {count:,} that the other does not")
    finding = make_finding(
        "samples_differ",
        f"{first} and {second} give different samples: {'; '.join(clauses)}",
        "If the change is not meant, mend the newer loader. A random field is equal only if both "
        "draw their random numbers in the same order.",
        fails=True,
        count=max([sum(differences.unmatched), *(field.samples for _, field in fields)]),
        examples=differences.examples if any(differences.unmatched) else (),
    )
    finding.examples = finding.examples or [f"`{name}` {field.example}" for name, field in fields]
    del finding.examples[MAX_EXAMPLES:]
    return [finding]


def _describe(name: str, field: FieldDifference, compared: int) -> str:
    size = f", by up to {field.greatest_gap:.3g}" if field.greatest_gap else ""
    return f"`{name}` differs in {field.samples:,} of {compared:,}{size} ({field.example})"
