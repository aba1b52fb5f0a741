"""A clock for deadlines, which stands still while the job is suspended."""

import time

_LONGEST_GAP_S = 5


class AwakeClock:
    """Seconds for a loop that reads them at least every second or so.

    A much longer gap means that this process was stopped, as when Slurm suspends a job. What it
    waits for was then stopped too, so only the first seconds of the gap count.
    """

    def __init__(self) -> None:
        self._last_read = self._seconds = time.monotonic()

    def now(self) -> float:
        reading = time.monotonic()
        self._seconds += min(reading - self._last_read, _LONGEST_GAP_S)
        self._last_read = reading
        return self._seconds
