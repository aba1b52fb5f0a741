"""Writing to the terminal. Nothing here is parsed as markup, so users' text stays text."""

import re
import time
from multiprocessing import parent_process

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from harness.system.progress import Progress

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LOG_EVERY_S = 30
_REDRAW_S = 0.5


def printable(text: str) -> str:
    """Escape control characters. A file's name may hold some that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    """Wrap text so that it is printed as it is, in one style."""
    return Text(printable(text), style)


def console(stderr: bool = False) -> Console:
    # Lines are left whole, so that paths can be copied and logs searched.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_error(message: str, label: str = "Error") -> None:
    console(stderr=True).print(plain(f"{label}: ", "bold red") + plain(message))


class TerminalProgress(Progress):
    """Progress shown as a bar on a terminal, and as a line every half minute in a log.

    It starts no thread, so it redraws only when it is updated.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._console = console(stderr=True)
        self._console.quiet = quiet
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            auto_refresh=False,
        )
        self._activity = ""
        self._last_shown = time.monotonic()

    def update(self, activity: str, done: float, total: float | None) -> None:
        now = time.monotonic()
        if not self._console.is_terminal or parent_process():  # parallel jobs share the screen
            if now - self._last_shown > _LOG_EVERY_S:
                self._last_shown = now
                self.note(f"{activity}, {done / total:.0%}" if total else activity)
        elif activity != self._activity:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._activity = activity
            self._bar.start()
            self._bar.add_task(activity, total=total)
        elif now - self._last_shown > _REDRAW_S:
            self._last_shown = now
            self._bar.update(self._bar.task_ids[0], completed=done, refresh=True)

    def note(self, message: str) -> None:
        self._console.print(plain(message, "dim"))

    def close(self) -> None:
        if self._activity:
            self._bar.stop()
            self._activity = ""  # so that the next update starts the bar again
