"""Whether a setting breaks what the start did not."""

from harness.results.record import Audit

_HARMLESS = ("idle_workers", "memory_growth", "poor_shuffle")  # they change no sample


def new_harm(own: Audit, start: Audit) -> str | None:
    before = {found.kind: found for found in start.findings}
    for found in own.findings:
        old = before.get(found.kind)
        is_worse = old is None or (
            found.severity == "failure"
            and (old.severity != "failure" or (found.count or 0) > (old.count or 0))
        )
        if is_worse and found.kind not in _HARMLESS:
            return f"{found.kind}: {found.message}"
    # Where samples can't be told apart, their number still shows a stream that multiplies.
    if "unchecked" in (own.verdict, start.verdict) and "partial" not in (
        own.verdict,
        start.verdict,
    ):
        ours, theirs = own.delivered or 0, start.delivered or 0
        if abs(ours - theirs) > 0.2 * theirs:
            return f"An epoch has {ours:,} samples, where it had {theirs:,}."
    return None
