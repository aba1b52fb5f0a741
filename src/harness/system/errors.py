"""Errors meant for users: each message gives the cause and the remedy."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, Literal

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_AUDIT_FAILED = 3
EXIT_SLOWER = 4
EXIT_INTERRUPTED = 130


class HarnessError(Exception):
    """The run failed. Every error that the harness raises on purpose is one of these."""

    status: Literal["failed", "timeout", "unsupported"] = "failed"
    exit_code = EXIT_FAILED
    details: Mapping[str, Any] = MappingProxyType({})  # evidence, for the result


class InputError(HarnessError):
    """A setting or a data file is wrong."""

    exit_code = EXIT_BAD_INPUT


class UnsupportedError(InputError):
    """The settings are valid, but can't run on this machine or on this data."""

    status = "unsupported"


class StorageError(HarnessError):
    """A server failed or refused us. No file is to blame, so `data.on_error` doesn't apply."""


class DeadlineError(HarnessError):
    """A trial did not end in time."""

    status = "timeout"


def require_at_least(key: str, value: float | None, least: float) -> None:
    """Refuse a number below `least`, infinite or NaN. None means unset, and passes."""
    if value is not None and not least <= value < 2**62:
        raise InputError(f"{key}={value} is out of range: use a number from {least} up.")


def require_one_of(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{key}={value} is not a choice: use one of {', '.join(choices)}.")


def bad_place(place: str, why: str) -> str:
    """Word a bad file or row for a person. A row whose reason names its line needs no number."""
    file, separator, row = place.rpartition(" row ")
    names_line = separator and row.isdecimal() and why.startswith("line ")
    return f"{file} {why}" if names_line else f"{place}: {why}"
