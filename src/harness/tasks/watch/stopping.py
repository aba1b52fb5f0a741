"""Ends a watched job early, under `watch.steps` or `watch.seconds`."""

import math
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from harness.tasks.watch.files import STOP_FILE, Instructions

_NOTICE_S = 1.5  # that the other ranks get, to learn of the step at which all stop
_DRAIN_S = 3  # that the main thread gets, to use the batches that another thread has queued
_exit_is_asked = threading.Event()


class Stopping:
    """Decides in one rank when `watch.steps` or `watch.seconds` is reached.

    All ranks end at the same step. One that left alone would crash the others in their next
    collective.
    """

    def __init__(self, instructions: Instructions, world_size: int) -> None:
        self._file = Path(instructions.folder, STOP_FILE)
        self._last_step = instructions.steps or math.inf
        self._seconds, self._is_alone = instructions.seconds, world_size == 1
        self._began: float | None = None
        self._is_announced = False

    def is_due(self, steps: int) -> bool:
        """Say whether the job ends now, after this many steps."""
        if self._seconds and steps and not self._is_announced:
            now = time.monotonic()
            self._began = self._began or now
            if (elapsed := now - self._began) >= self._seconds:
                notice = 0 if self._is_alone else 1 + math.ceil(_NOTICE_S * steps / elapsed)
                self._announce(steps + notice)
        if steps >= self._last_step and not self._is_announced:
            self._announce(steps)
        return steps >= self._last_step

    def listen(self) -> None:
        """Learn the last step from the rank whose time ran out first, if any has."""
        if self._seconds:
            with suppress(OSError, ValueError):
                self._last_step = min(self._last_step, int(self._file.read_text()))
                self._is_announced = True

    def _announce(self, last_step: int) -> None:
        """Propose the last step. Only the first proposal stands."""
        try:
            with self._file.open("x") as file:
                file.write(str(last_step))
        except FileExistsError:
            self.listen()
            return
        except OSError:  # the folder is gone, but this rank must still stop
            pass
        self._last_step, self._is_announced = min(self._last_step, last_step), True


def prepare_exit() -> None:
    """Let any thread end the main one, with a signal that programs otherwise ignore."""
    with suppress(ValueError, AttributeError):  # this is not the main thread, or not Unix
        signal.signal(signal.SIGURG, _exit_if_asked)


def exit_script() -> NoReturn:
    """End the script so that its `finally` blocks and exit handlers still run."""
    main = threading.main_thread()
    if threading.current_thread() is not main and hasattr(signal, "SIGURG"):
        _exit_is_asked.set()
        timer = threading.Timer(_DRAIN_S, signal.pthread_kill, (main.ident, signal.SIGURG))
        timer.daemon = True
        timer.start()
    sys.exit(0)


def _exit_if_asked(number: int, frame: object) -> None:
    if _exit_is_asked.is_set():
        _exit_is_asked.clear()
        sys.exit(0)
