"""Decides from two audits whether a setting breaks something that the starting one did not."""

from typing import NamedTuple

from harness.results.result import Audit, Finding

_HARMLESS_KINDS = ("idle_workers", "memory_growth", "poor_shuffle")  # they change no sample


class SettingAudit(NamedTuple):
    """The short audit of one setting, and how much it was able to see."""

    audit: Audit
    saw_whole_epoch: bool = False
    has_ids: bool = False  # `data.id_key` is set, so repeats show even in part of an epoch
    droppable: int = 0  # samples that drop_last may cost an epoch

    @property
    def is_clean(self) -> bool:
        return self.audit.verdict == "pass" and not self.audit.findings


def reason_to_reject(
    candidate: SettingAudit, start: SettingAudit, is_resharded: bool
) -> str | None:
    """Return what is wrong with the candidate that was not wrong at the start, if anything.

    `is_resharded` is for a stream with another number of workers than at the start. Each worker
    might yield the whole stream, or a fixed quota, so the audit must show that the epoch is intact.
    """
    at_start = {finding.kind: finding for finding in start.audit.findings}
    for finding in candidate.audit.findings:
        if finding.kind not in _HARMLESS_KINDS and _is_worse(finding, at_start.get(finding.kind)):
            return f"{finding.kind}: {finding.message}"
    delivered = candidate.audit.delivered
    if delivered is None:
        return "Its audit did not finish."
    if not is_resharded:
        return None
    if candidate.saw_whole_epoch and start.saw_whole_epoch:
        delivered_at_start = start.audit.delivered or 0
        if abs(delivered - delivered_at_start) > max(candidate.droppable, start.droppable):
            return f"An epoch has {delivered:,} samples, where it had {delivered_at_start:,}."
    elif start.saw_whole_epoch and delivered > (start.audit.delivered or 0) + start.droppable:
        return f"An epoch has over {delivered:,} samples, where it had {start.audit.delivered:,}."
    elif not candidate.has_ids:
        return (
            "An epoch is too long to count here, and other workers may repeat the stream or change "
            "its length. Raise tune.budget_s, or set data.id_key so that repeats show."
        )
    return None


def _is_worse(finding: Finding, before: Finding | None) -> bool:
    """Return whether a finding is new, has become a failure, or fails on more samples."""
    if before is None:
        return True
    if finding.severity != "failure":
        return False
    return before.severity != "failure" or (finding.count or 0) > (before.count or 0)
