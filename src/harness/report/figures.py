"""Numbers and lists as people read them."""

import math

from harness.results.record import RESULT_FILE, Interval, Result

_LISTED = 10


def figure(value: float) -> str:
    """Three significant digits, two for a small value, and never an exponent."""
    digits = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    if 0 < value < 0.0995:
        digits = min(1 - math.floor(math.log10(value)), 6)
    return f"{value:,.{digits}f}"


def interval(rate: Interval) -> str:
    if rate.low is None or rate.high is None:
        return ""
    return f"{figure(rate.low)}–{figure(rate.high)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unit_of(result: Result) -> str:
    return str(result.details.get("sample_unit", "samples"))


def abridged(lines: list[str], key: str) -> list[str]:
    rest = [f"and {len(lines) - _LISTED:,} more (details.{key} in {RESULT_FILE})"]
    return lines if len(lines) <= _LISTED else lines[:_LISTED] + rest
