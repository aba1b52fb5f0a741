"""How long work tells its caller where it stands."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_ESTIMATE_AFTER_S = 3
_LONG_S = 60


class Progress:
    """A listener for progress. This one ignores it; the terminal has a subclass that draws it."""

    def update(self, activity: str, done: float, total: float | None) -> None:
        """Report that `done` of `total` units are finished. The total may be unknown."""

    def note(self, message: str) -> None:
        """Show a message that the user should read now."""


def tracked(
    work: Iterable[T], total: int, activity: str, progress: Progress, about: str = ""
) -> Iterator[T]:
    """Report each unit of work once it is dealt with, and warn early if all will take long."""
    began, warned = time.monotonic(), False
    for done, unit in enumerate(work, 1):
        yield unit
        progress.update(activity, done, total)
        elapsed = time.monotonic() - began
        if not warned and elapsed > _ESTIMATE_AFTER_S and elapsed / done * total > _LONG_S:
            warned = True
            progress.note(
                f"{activity} will take about {elapsed / done * total / 60:.0f} min, once.{about} "
                "To try a subset first, pass data.limit=200."
            )
