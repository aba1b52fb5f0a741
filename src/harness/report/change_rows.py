"""The words for what changed between two watched runs, in the terminal and on their page."""

from collections.abc import Callable

from harness.report.cause_rows import cut_code
from harness.report.formatting import figure, ratio_interval, times
from harness.results.details import Changes, FindingChange, Pair, TimeChange
from harness.results.result import Result

NOT_SEEN = "–"

_LINES_SHOWN, _TRANSFORMS_SHOWN = 3, 2
_ALIKE = 1.1  # a factor between the whole ratio and the loader's part of it
_WIDE = 2  # a range whose ends lie further apart could hide a large change
_STATES = {"stays": "still there", "unchecked": "not known"}


def headline(changes: Changes) -> str:
    """Say in a few words how the rate changed. One that may be noise is not called a change."""
    if changes.ratio is None:
        return "The rates can't be compared"
    if changes.verdict in ("faster", "slower"):
        return f"{changes.verdict.capitalize()}: {times(changes.ratio)} the earlier rate"
    doubt = "Too short to tell"
    if changes.ratio_low:
        doubt = "Too noisy to tell" if _is_wide(changes) else "No clear change"
    return f"{doubt}: {times(changes.ratio)} the earlier rate"


def _is_wide(changes: Changes) -> bool:
    return (changes.ratio_high or 0) > _WIDE * (changes.ratio_low or 0)


def certainty(changes: Changes) -> str:
    """Say how sure the ratio is, and how much of it is the loader's."""
    if changes.ratio is None:
        return "A run gave too few batches to time."
    if not (changes.ratio_low and changes.ratio_high):
        return "How much of that is noise is not known. Watch more steps."
    text = f"Likely {ratio_interval(changes.ratio_low, changes.ratio_high)}×, from one run each."
    if changes.verdict not in ("faster", "slower"):
        return f"{text} Watch both for longer, on a quiet machine." if _is_wide(changes) else text
    if not changes.loader_ratio:
        return f"{text} The loader's part in it is not known."
    if 1 / _ALIKE < changes.loader_ratio / changes.ratio < _ALIKE:
        return text
    return f"{text} Waiting for data explains {times(changes.loader_ratio)}, and the step the rest."


def percent(share: float) -> str:
    return f"{share:.1%}"


def pair_text(pair: Pair, write: Callable[[float], str], absent: str = "not known") -> str:
    return " → ".join(absent if value is None else write(value) for value in pair)


def name_of(change: TimeChange) -> str:
    """Name a line or a transform as the later run does, if that has it."""
    return change.names[1] or f"{change.names[0]}{' (before)' if change.function else ''}"


def state_of(change: FindingChange) -> str:
    return _STATES.get(change.state, change.state)


def doubt_of(change: FindingChange) -> str:
    """Say why a finding can't be called new or gone, or return "" if it can."""
    if not change.why:
        return ""
    return f"the {'earlier' if change.state == 'found' else 'later'} run {change.why}"


def rate_lines(changes: Changes) -> list[str]:
    return [
        f"{headline(changes)}. {certainty(changes)}",
        f"{pair_text(changes.samples_per_s, figure)} samples/s; "
        f"waiting for data {pair_text(changes.wait_share, percent)}",
        *changes.cautions,
    ]


def code_lines(changes: Changes) -> list[str]:
    """List the lines, and then the transforms, whose time clearly changed."""
    if not (changes.lines or changes.transforms):
        return ["not known, since a run has no times by line"]
    listed = changes.lines[:_LINES_SHOWN] + changes.transforms[:_TRANSFORMS_SHOWN]
    entries = [
        (name_of(change), pair_text(change.ms, figure, NOT_SEEN), change.code or "")
        for change in listed
        if change.is_clear
    ]
    name_width = max((len(name) for name, _, _ in entries), default=0)
    ms_width = max((len(ms) for _, ms, _ in entries), default=0)
    return [
        f"{name:<{name_width}}  {ms:>{ms_width}} ms a sample  {cut_code(code)}".rstrip()
        for name, ms, code in entries
    ] or ["no line's or transform's time clearly changed"]


def finding_lines(changes: Changes) -> list[str]:
    """Give a line to each state, with the kinds of finding in it."""
    by_state: dict[tuple[str, str], list[str]] = {}
    for change in changes.findings:
        where = "" if change.loader is None else f" in loader {change.loader}"
        by_state.setdefault((state_of(change), doubt_of(change)), []).append(change.kind + where)
    return [
        f"{state}: {', '.join(kinds)}{f' ({doubt})' if doubt else ''}"
        for (state, doubt), kinds in by_state.items()
    ]


def changed_code(result: Result) -> list[str]:
    return code_lines(result.details.changes) if result.details.changes else []


def changed_findings(result: Result) -> list[str]:
    return finding_lines(result.details.changes) if result.details.changes else []
