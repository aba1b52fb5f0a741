"""`resume_mismatch`: a resumed loader does not go on as the uninterrupted one did.

gather/resume.py compares the two on each rank. This makes one finding of all their outcomes.
"""

from collections import defaultdict

from harness.results.result import Finding
from harness.tasks.audit.evidence import RESIZED_SCENARIO, RESUME_SCENARIOS, Divergence, Evidence
from harness.tasks.audit.findings import make_finding


def check(evidence: Evidence) -> list[Finding]:
    divergences: list[Divergence] = []
    what_by_scenario: dict[str, str] = {}  # on the first rank that diverged
    ranks = []
    for scenario, rank, _, divergence in evidence.resumes:
        if divergence and (evidence.expected.keys_are_stable or not divergence.needs_stable_keys):
            divergences.append(divergence)
            what_by_scenario.setdefault(scenario, divergence.what)
            ranks.append(rank)
    if not divergences:
        return []
    worst = max(divergences, key=lambda divergence: divergence.fails)
    finding = make_finding(
        "resume_mismatch",
        _describe(what_by_scenario),
        "Save the epoch, the position consumed, the generator and any shuffle buffer in the "
        "state, and reset the position when an epoch ends.",
        fails=worst.fails,
        count=worst.samples,
        examples=worst.examples,
        ranks=ranks,
    )
    return [finding]


def _describe(what_by_scenario: dict[str, str]) -> str:
    """Return one sentence, in which scenarios that went wrong alike are named together."""
    whens_by_what = defaultdict(list)
    for scenario, when in (RESUME_SCENARIOS | RESIZED_SCENARIO).items():
        if scenario in what_by_scenario:
            whens_by_what[what_by_scenario[scenario]].append(when)
    clauses = (f"{' or '.join(whens)}, it {what}" for what, whens in whens_by_what.items())
    return "Resumed " + "; resumed ".join(clauses)
