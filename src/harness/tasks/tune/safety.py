"""Whether a setting breaks what the start did not."""

from typing import NamedTuple

from harness.results.record import Audit

_HARMLESS = ("idle_workers", "memory_growth", "poor_shuffle")  # they change no sample
_MULTIPLIED = 0.2


class Audited(NamedTuple):
    audit: Audit
    is_counted: bool = False  # a whole epoch was seen
    has_ids: bool = False

    @property
    def is_clean(self) -> bool:
        return self.audit.verdict == "pass" and not self.audit.findings


def new_harm(own: Audited, start: Audited, may_multiply: bool) -> str | None:
    """`may_multiply` is for a stream with more workers, which must show that it doesn't."""
    before = {found.kind: found for found in start.audit.findings}
    for found in own.audit.findings:
        old = before.get(found.kind)
        is_worse = old is None or (
            found.severity == "failure"
            and (old.severity != "failure" or (found.count or 0) > (old.count or 0))
        )
        if is_worse and found.kind not in _HARMLESS:
            return f"{found.kind}: {found.message}"
    if own.audit.delivered is None:
        return "Its audit did not finish."
    if may_multiply and own.is_counted and start.is_counted:
        ours, theirs = own.audit.delivered, start.audit.delivered or 0
        if abs(ours - theirs) > _MULTIPLIED * theirs:
            return f"An epoch has {ours:,} samples, where it had {theirs:,}."
    elif may_multiply and not own.has_ids:
        return (
            "An epoch is too long to count here, and more workers may only repeat the stream. "
            "Set data.id_key to let the tuner tell."
        )
    return None
