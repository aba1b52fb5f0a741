"""The checks of `audit.against`, which compares a loader with another backend or version.

Batches are compared as they arrive, since an audit keeps none. These checks word the outcome.
"""

from harness.evidence.samples import FieldDifference
from harness.results.result import Finding
from harness.verdicts.assessment import Assessment
from harness.verdicts.findings import MAX_EXAMPLES, make_finding


def check_backend_mismatch(evidence: Assessment) -> list[Finding]:
    """`backend_mismatch`: another backend delivers other batches."""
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


def check_samples_differ(evidence: Assessment) -> list[Finding]:
    """`samples_differ`: another version of the loader delivers other samples."""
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
