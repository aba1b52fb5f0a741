"""Decides from two audits whether a setting breaks something that the starting one did not."""

from typing import NamedTuple

from harness.results.result import Audit, Finding

_HARMLESS_KINDS = ("idle_workers", "memory_growth", "poor_shuffle")  # they change no sample
_EPOCH_SIZE_TOLERANCE = 0.2  # the share by which the size of a stream's epoch may change


class SettingAudit(NamedTuple):
    """The short audit of one setting, and how much it was able to see."""

    audit: Audit
    saw_whole_epoch: bool = False
    has_ids: bool = False  # `data.id_key` is set, so repeats show even in part of an epoch

    @property
    def is_clean(self) -> bool:
        return self.audit.verdict == "pass" and not self.audit.findings


def reason_to_reject(candidate: SettingAudit, start: SettingAudit, may_repeat: bool) -> str | None:
    """Return what is wrong with the candidate that was not wrong at the start, if anything.

    `may_repeat` is for a stream with more workers than at the start. Each of them might yield the
    whole stream, so the audit must show that they don't.
    """
    at_start = {finding.kind: finding for finding in start.audit.findings}
    for finding in candidate.audit.findings:
        if finding.kind not in _HARMLESS_KINDS and _is_worse(finding, at_start.get(finding.kind)):
            return f"{finding.kind}: {finding.message}"
    delivered = candidate.audit.delivered
    if delivered is None:
        return "Its audit did not finish."
    if not may_repeat:
        return None
    if candidate.saw_whole_epoch and start.saw_whole_epoch:
        delivered_at_start = start.audit.delivered or 0
        if abs(delivered - delivered_at_start) > _EPOCH_SIZE_TOLERANCE * delivered_at_start:
            return f"An epoch has {delivered:,} samples, where it had {delivered_at_start:,}."
    elif not candidate.has_ids:
        return (
            "An epoch is too long to count here, and more workers may only repeat the stream. "
            "Set data.id_key to let the tuner tell."
        )
    return None


def _is_worse(finding: Finding, before: Finding | None) -> bool:
    """Return whether a finding is new, has become a failure, or fails on more samples."""
    if before is None:
        return True
    if finding.severity != "failure":
        return False
    return before.severity != "failure" or (finding.count or 0) > (before.count or 0)
