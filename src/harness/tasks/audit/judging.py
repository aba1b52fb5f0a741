"""From all ranks' ledgers to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.adapters.base import LoaderTraits
from harness.loading.config import LoaderConfig
from harness.results.record import Audit, Finding
from harness.system.notes import Notes
from harness.tasks.audit.coverage import judge_epoch
from harness.tasks.audit.findings import conclude
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.order import judge_order
from harness.tasks.audit.recording import Clock
from harness.tasks.audit.reference import (
    needs_reference,
    of_all_ranks,
    record_reference,
    traits_alone,
)
from harness.tasks.audit.universe import ExpectedSamples, identity_of, universe_of
from harness.tasks.audit.workers import judge_workers

Epochs = Sequence[Sequence[EpochLog]]

_TOLD_APART = {"id": "their ids", "index": "sampler indices and content", "content": "content"}


@dataclass
class Verdict:
    audit: Audit = field(default_factory=Audit)
    notes: Notes = field(default_factory=Notes)
    files: dict[str, bytes] = field(default_factory=dict)
    whole: bool = True
    doubts: list[str] = field(default_factory=list)

    def concluded(self, strict: bool) -> "Verdict":
        conclude(self.audit, self.whole, not self.doubts, strict)
        if not self.whole:
            self.notes.warnings.append("audit.budget_s ran out before all was checked.")
        elif self.audit.verdict != "fail":
            self.notes.warnings += self.doubts
        return self


def judged(
    config: LoaderConfig, epochs: Epochs, traits: LoaderTraits, cores: int, clock: Clock
) -> tuple[Verdict, ExpectedSamples]:
    whole, reference = are_whole(epochs), None
    is_indexed = config.runs_user_code and not traits.is_stream
    if is_indexed and len(epochs[0]) > 1:
        traits = of_all_ranks(traits, traits_alone(config, cores), epochs)
    if all(own.whole for own in epochs[0]) and needs_reference(traits, len(epochs[0])):
        reference = record_reference(config, cores, clock)
        whole &= reference.whole
    universe = universe_of(epochs, traits, reference if reference and reference.whole else None)
    universe.is_rough = not whole
    verdict = Verdict(judge_epochs(epochs, traits, universe), whole=whole)
    verdict.doubts += filter(None, [universe.doubt])
    verdict.notes.details |= {
        "told_apart_by": _TOLD_APART.get(identity_of(epochs[0])),
        "steps": [own.steps for own in epochs[0]],
        "epochs_seen": sum(all(own.whole for own in ledgers) for ledgers in epochs),
    }
    if traits.is_opaque and not traits.is_builtin:
        verdict.notes.details["unchecked"] = [
            "idle_workers",
            "same_random_across_workers",
            "memory_growth",
        ]
    return verdict, universe


def judge_epochs(epochs: Epochs, traits: LoaderTraits, universe: ExpectedSamples) -> Audit:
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
