"""Ends a watched job's ranks early, under `watch.steps` or `watch.seconds`.

A rank leaves by `SystemExit`, so its `finally` blocks run. Its process then waits until the
supervisor has ended whatever started it, since a shell would otherwise go on to its next stage.
ending.py is the supervisor's side, and describes the files through which the two talk.
"""

import math
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

from harness.system.threads import StoppableThread, frame_of
from harness.tasks.watch.ending import GRACE_S, STOP_NOW, EndingFolder, Stage
from harness.tasks.watch.files import STOP_FILE, Instructions

_NOTICE_S = 1.5  # that the other ranks get, to learn of the step at which all stop
_DRAIN_S = 3  # that a thread which takes no batches gets, to finish the steps that it was given
_GATHERING_S = 10  # that a rank waits for the others, before its exit breaks their collectives
_THREADS_S = 3  # that the script's other threads get, once its main thread has ended
_TEARDOWN_S = 20  # for the GPU's queue and the process group
_POLL_S, _LISTEN_EVERY_S = 0.1, 0.5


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
        _this_exit().ranks_with_loader = world_size

    def is_due(self, steps: int) -> bool:
        """Say whether the job ends now, after this many steps."""
        if not steps:  # training may begin after a validation, and its first step is not timed
            self._began = None
        elif self._seconds and not self._is_announced:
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


_instructions: Instructions | None = None


def prepare_exit(instructions: Instructions) -> None:
    """Let this process be ended with the job's other ranks, even if it iterates no loader."""
    global _instructions
    _instructions = instructions
    # Programs ignore this signal by default. It lets any thread end the main one.
    with suppress(ValueError, AttributeError):  # this is not the main thread, or not Unix
        if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            signal.signal(signal.SIGURG, _exit_if_asked)
    _this_exit()


def exit_script() -> NoReturn:
    """End the script so that its `finally` blocks and exit handlers still run."""
    _this_exit().leave()
    sys.exit(0)


class _Exit:
    """One process's way out of a job that is being stopped."""

    def __init__(self, instructions: Instructions) -> None:
        self.ranks_with_loader = 0  # the job's world size, once this process has a loader
        self.is_asked = False  # the main thread exits at its next SIGURG
        self._folder, self._task = EndingFolder(Path(instructions.folder)), instructions.task
        self._pid, self._world_size = os.getpid(), 0  # which is set as it begins to leave
        self._exit_at_once = os._exit
        self._listener = StoppableThread("harness-stop", self._listen)
        self._listener.start()

    def leave(self) -> None:
        """Prepare to exit, on the thread that would have taken the next batch."""
        if self._world_size:  # the script has caught an earlier SystemExit
            return
        self._begin()
        if threading.current_thread() is threading.main_thread():
            self._gather()
        else:
            timer = threading.Timer(_DRAIN_S, self._gather_and_interrupt)
            timer.daemon = True
            timer.start()

    def _begin(self) -> None:
        group = _process_group()
        self._world_size = group.get_world_size() if group else self.ranks_with_loader
        # This runs after the figures are written, and also where multiprocessing skips atexit.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=-1000)
        os._exit = self._finish_and_exit
        if hasattr(signal, "setitimer"):  # Python looks this function up as it exits
            vars(threading)["_shutdown"] = partial(_join_briefly, vars(threading)["_shutdown"])

    def _gather(self) -> None:
        """Say that this rank is leaving, and wait until the others are."""
        if self._folder.mark(Stage.LEAVING, self._world_size) and _process_group():
            _wait_until(lambda: len(self._folder.stages()) >= self._world_size, _GATHERING_S)

    def _gather_and_interrupt(self) -> None:
        self._gather()
        self._interrupt()

    def _interrupt(self) -> None:
        if hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) is _exit_if_asked:
            self.is_asked = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _listen(self) -> None:
        """Interrupt a rank that will never come to the last step by itself.

        It may get its batches from another rank, or hang. If it is blocked in a collective, it
        exits when that fails, and so before the script sees the failure.
        """
        others_left_at = math.inf
        while not self._listener.stopping.wait(_LISTEN_EVERY_S) and not self._world_size:
            if not (self.ranks_with_loader or _process_group()):
                continue  # it is no rank, but a launcher or a worker
            if self._folder.stages():
                others_left_at = min(others_left_at, time.monotonic())
            is_left_behind = time.monotonic() > others_left_at + _DRAIN_S and (
                not self.ranks_with_loader or _is_in_collective()
            )
            if (is_left_behind or self._folder.has(STOP_NOW)) and not self._world_size:
                self._begin()
                self._interrupt()
                self._folder.mark(Stage.INTERRUPTED, self._world_size)

    def _finish(self) -> None:
        """Wind up the GPU and the process group, and wait for the supervisor's leave to exit."""
        self.is_asked = False
        os._exit = self._exit_at_once
        is_torn_down = _tear_down()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with suppress(ValueError):  # a launcher's end signals its ranks, which have yet to flush
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        if self._folder.mark(Stage.LEFT, self._world_size):
            _wait_until(lambda: self._folder.is_released(self._task), 2 * GRACE_S)
        if not is_torn_down:  # Python's own shutdown would hang as well
            os._exit(0)

    def _finish_and_exit(self, status: int) -> NoReturn:
        """Stand in for `os._exit`, with which a `finally` block would skip `_finish`."""
        if os.getpid() == self._pid:
            self._finish()
        self._exit_at_once(status)


def _this_exit() -> _Exit:
    return _exit_of(os.getpid())  # a forked rank needs its own


@cache
def _exit_of(pid: int) -> _Exit:
    assert _instructions is not None
    return _Exit(_instructions)


def _exit_if_asked(number: int, frame: object) -> None:
    if _this_exit().is_asked:
        _this_exit().is_asked = False
        sys.exit(0)


def _join_briefly(join_threads: Callable[[], None]) -> None:
    """Wait for the script's threads as Python does at exit, but only for a few seconds.

    A prefetching thread would wait for ever for the loop that we ended to take its next batch.
    """

    def give_up(number: int, frame: object) -> None:
        with suppress(OSError):
            os.write(2, b"harness: the script has ended, so its other threads are ended too.\n")
        sys.unraisablehook = lambda _: None  # Python 3.13 would print the exception
        raise SystemExit

    hook, handler = sys.unraisablehook, signal.signal(signal.SIGALRM, give_up)
    with suppress(SystemExit):
        signal.setitimer(signal.ITIMER_REAL, _THREADS_S)
        try:
            join_threads()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    sys.unraisablehook = hook
    signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _process_group() -> Any:
    """Return `torch.distributed`, if the script has a process group."""
    distributed = sys.modules.get("torch.distributed")
    is_initialized = getattr(distributed, "is_initialized", None)
    return distributed if is_initialized and is_initialized() else None


def _is_in_collective() -> bool:
    frame = frame_of(threading.main_thread().ident)
    return frame is not None and frame.f_globals.get("__name__", "").endswith("distributed_c10d")


def _tear_down() -> bool:
    """Wait for the GPU's queue, and destroy the process group. Say whether that ended in time."""
    cuda = sys.modules.get("torch.cuda")
    device = cuda.current_device() if cuda and cuda.is_initialized() else None

    def work() -> None:
        with suppress(Exception):  # a collective with a rank that has gone can't succeed
            if cuda and device is not None:
                cuda.synchronize(device)
        with suppress(Exception):
            if group := _process_group():
                group.destroy_process_group()

    thread = threading.Thread(target=work, name="harness-teardown", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # early releases of Python 3.12 start no thread at exit
        work()
        return True
    thread.join(_TEARDOWN_S)
    return not thread.is_alive()


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
