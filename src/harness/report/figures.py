"""Numbers as people read them."""

from harness.results.record import Interval


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    digits = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:,.{digits}f}"


def interval(rate: Interval) -> str:
    if rate.low is None or rate.high is None:
        return ""
    return f"{figure(rate.low)}–{figure(rate.high)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
