"""Ending tidily when told to."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    """SIGTERM, which is handled like Ctrl-C."""

    def __str__(self) -> str:
        return "Stopped by SIGTERM."


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal raises. A second one does not cut the clean-up short."""
    numbers = [signal.SIGINT, signal.SIGTERM]

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated

    before = [signal.signal(number, interrupt) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
