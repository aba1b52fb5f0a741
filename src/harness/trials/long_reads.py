"""Tells a rank that is busy reading from one that has stalled, when it can't send heartbeats."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from harness.system.trace import files_being_read
from harness.trials.blame import RankOutcome

_PROGRESS_BYTES = 10**6  # more than an idle rank reads from /proc before the stall limit


class LongReads:
    """Watches, from outside, the bytes read by ranks that have said that they are reading.

    DALI opens every video of a folder in one call that holds the GIL, and that may take an hour.
    """

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}  # by process, when it last made progress

    def have_progressed(self, outcomes: Mapping[Path, RankOutcome]) -> bool:
        """Say whether any such rank has read more since this last said so."""
        for folder, outcome in outcomes.items():
            pid = outcome.status.pid
            if not pid or not files_being_read(folder):
                continue
            with suppress(psutil.Error, AttributeError):  # only Linux counts `read_chars`
                read = psutil.Process(pid).io_counters().read_chars
                if read >= self._bytes.setdefault(pid, read) + _PROGRESS_BYTES:
                    self._bytes[pid] = read
                    return True
        return False
