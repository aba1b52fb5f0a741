"""What the supervisor shows and saves while a watched job runs, which may be for days."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.config.secrets import without_secrets
from harness.report.formatting import figure
from harness.report.job_page import page_path, write_job_page
from harness.report.terminal import console, plain
from harness.results.result import Result
from harness.tasks.job import Job
from harness.tasks.watch.ending import open_wait_s
from harness.tasks.watch.figures import add_figures
from harness.tasks.watch.files import ProcessFigures, read_figures
from harness.tasks.watch.progress import Progress, progress
from harness.tasks.watch.stalls import STALLS_FOLDER

NO_LOADER_REMEDY = (
    "If its batches come from a function or a loader of another kind, name that with "
    "watch.function=file.py:name. A job can't be watched in a container of its own, under "
    "python -I, or if it sets PYTHONPATH anew."
)
_NO_LOADER_S = 60
_SOONEST_S = 2  # between two readings of the processes' files, or two saves
_READING_SHARE = 0.005  # of one core, at most, goes to each of those, unless a line is due
_LINE_SHARE = 0.05  # of one core, at most, goes to saving the result along with each line
_PAGE_EVERY_S = 30  # at the soonest
_NOTED_WAIT_S = 5
_STALLS_A_MINUTE = 4  # that are printed whole, since a dead file server stalls every rank at once


class LiveReport:
    """Prints the progress lines and stalls, and keeps result.json and the page current.

    Times are `time.monotonic` readings.
    """

    def __init__(self, job: Job, folder: Path, since: float, began: float) -> None:
        self.processes: list[ProcessFigures] = []  # at the latest reading
        self._job, self._folder, self._since, self._began = job, folder, since, began
        self._every_s = job.config.watch.every_s or math.inf
        self._at_last_line: list[ProcessFigures] = []
        self._read_at = self._save_at = began + min(_SOONEST_S, self._every_s)
        self._line_at, self._notice_at = began + self._every_s, began + _NO_LOADER_S
        self._page_at = began + _PAGE_EVERY_S
        self._stalls_printed_at: list[float] = []

    def update(self, now: float) -> None:
        """Do whatever is due."""
        self._print_stalls(now)
        if now < min(self._read_at, self._line_at, self._notice_at):
            return
        cpu_s, self._read_at = time.thread_time(), now + _SOONEST_S
        is_line_due, is_notice_due = now >= self._line_at, now >= self._notice_at
        self._line_at = now + self._every_s if is_line_due else self._line_at
        self._notice_at = math.inf if is_notice_due else self._notice_at
        self.processes = read_figures(self._folder, self._since) or self.processes
        self._read_at = max(self._read_at, now + (time.thread_time() - cpu_s) / _READING_SHARE)
        if is_notice_due and not self.processes:
            say(f"No loader has been seen yet. The job may still be starting. {NO_LOADER_REMEDY}")
        if is_line_due and self.processes:
            recent = progress(self._at_last_line, self.processes)
            self._at_last_line = self.processes
            say(progress_line(now - self._began, recent, self.processes))
        if now >= self._save_at:
            self._save(now)

    def _save(self, now: float) -> None:
        """Write the result that also stands if the harness is killed together with the job."""
        cpu_s = time.thread_time()
        try:
            result = self._job.result.model_copy(deep=True)
            add_figures(result, self.processes, self._folder)
            result.status = "running"
            result = without_secrets(result)
            result.write(self._job.folder)
        finally:
            cpu_s = time.thread_time() - cpu_s
            usual_s = max(cpu_s / _READING_SHARE, (now - self._began) / 4, _SOONEST_S)
            self._save_at = now + max(min(usual_s, self._every_s, 60), cpu_s / _LINE_SHARE)
        if now >= self._page_at:
            self._save_page(result, now)

    def _save_page(self, result: Result, now: float) -> None:
        cpu_s, folder = time.thread_time(), self._job.folder
        try:
            write_job_page(result, folder, page_path(result, folder))
        finally:
            self._page_at = now + max(_PAGE_EVERY_S, (time.thread_time() - cpu_s) / _READING_SHARE)

    def _print_stalls(self, now: float) -> None:
        unprinted = 0
        for path in sorted((self._folder / STALLS_FOLDER).glob("[!.]*.txt")):
            with suppress(OSError):
                report = path.read_text("utf-8")
                path.unlink()
                self._stalls_printed_at = [at for at in self._stalls_printed_at if now < at + 60]
                if len(self._stalls_printed_at) < _STALLS_A_MINUTE or self._is_small():
                    self._stalls_printed_at.append(now)
                    say(report)
                else:
                    unprinted += 1
        if unprinted:
            say(f"Other ranks that have waited as long: {unprinted:,}.")

    def _is_small(self) -> bool:
        return max((each.world_size for each in self.processes), default=1) <= 2 * _STALLS_A_MINUTE


def progress_line(
    elapsed_s: float, recent: Progress | None, processes: Sequence[ProcessFigures]
) -> str:
    """Word the figures since the last line. Those that are not known are left out."""
    minutes, seconds = divmod(round(elapsed_s), 60)
    parts = [f"{recent.batches:,} batches" if recent else "no batch yet"]
    if recent and recent.loader:
        parts[0] += f" of {recent.loader}"
    if recent and recent.wait_share is not None:
        parts.append(f"{recent.wait_share:.1%} waiting for data")
    if recent and recent.samples_per_s is not None:
        parts.append(f"{figure(recent.samples_per_s)} samples/s")
    if recent and recent.memory_mb is not None:
        parts.append(f"{recent.memory_mb:,.0f} MB of memory")
    longest = max(processes, key=open_wait_s)
    if (waited_s := open_wait_s(longest)) >= _NOTED_WAIT_S:
        parts.append(f"rank {longest.rank} has waited {waited_s:,.0f} s for its next batch")
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}  {', '.join(parts)}"


def say(text: str) -> None:
    """Print among the script's own output, in a way that tells the two apart."""
    console(stderr=True).print(plain(f"harness: {text}"))
