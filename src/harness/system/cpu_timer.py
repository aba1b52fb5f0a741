"""A timer that signals the main thread as it uses CPU time, and never interrupts a system call.

Recent Linux kernels raise such a signal only as the thread returns to its own code. Each tick also
writes a byte to a pipe, so that another thread can answer it while native code runs.
"""

import ctypes
import os
import re
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

_SIGNAL = 59  # a real-time signal, far from those that libraries take first
# The first release that does so, by the kind of machine.
_SAFE_KERNELS = {"x86_64": (5, 9), "aarch64": (5, 16)}
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call's number
_SIGEV_THREAD_ID, _CLOCK_MONOTONIC_COARSE = 4, 6
# This thread's CPU time as the kernel's ticks count it. A timer on the exact clock would go off at
# the next tick after its time, and so favour the code that follows a long computation.
_CLOCK_OF_TICKS = -4
_TIME_SLICE_NS = 100_000
_Times = ctypes.c_long * 4  # the interval and the time left, each in seconds and nanoseconds


class CpuTimer:
    """It runs between `start` and `stop`, and then goes on from where it stopped."""

    def __init__(self, on_tick: Callable[[FrameType | None], None]) -> None:
        self._library, self._timer = ctypes.PyDLL("librt.so.1"), ctypes.c_void_p()
        thread = threading.get_native_id()
        event = struct.pack("Piii44x", 0, _SIGNAL, _SIGEV_THREAD_ID, thread)
        if self._library.timer_create(_CLOCK_OF_TICKS, event, ctypes.byref(self._timer)):
            raise OSError("No timer could be made.")
        # The kernel looks at its timers only so often.
        self.shortest_ns = round(1e9 * time.clock_getres(_CLOCK_MONOTONIC_COARSE))
        self.clock = time.pthread_getcpuclockid(threading.get_ident())  # the thread's exact one
        self._times, self._stopped = _Times(), _Times()
        self.pipe, self._writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_running = False
        self._handler = _Handler(on_tick)
        signal.signal(_SIGNAL, self._handler)
        signal.siginterrupt(_SIGNAL, False)

    @classmethod
    def for_this_thread(cls, on_tick: Callable[[FrameType | None], None]) -> "CpuTimer | None":
        """Return a timer, or None where it would not be safe or the script uses its signal."""
        if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
            return None
        system, handler = os.uname(), signal.getsignal(_SIGNAL)
        release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
        is_free = handler == signal.SIG_DFL or isinstance(handler, _Handler)
        if is_free and release >= _SAFE_KERNELS.get(system.machine, (sys.maxsize,)):
            with suppress(OSError):
                return cls(on_tick)
        return None

    def start(self, period_ns: int) -> bool:
        """Start ticking, unless the script has taken the signal or the wake-up descriptor."""
        if _installed_handler(_SIGNAL) is not self._handler:
            return False
        if (theirs := signal.set_wakeup_fd(self._writing_end, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
            return False
        times = self._times
        times[0], times[1] = divmod(period_ns, 10**9)
        if not (times[2] or times[3]):
            times[3] = min(period_ns, 10**9) // 2
        self._is_running = True
        self._library.timer_settime(self._timer, 0, times, None)
        return True

    def stop(self) -> None:
        if self._is_running:
            self._library.timer_settime(self._timer, 0, self._stopped, self._times)
            self.release_descriptor()

    def release_descriptor(self) -> None:
        if self._is_running:
            self._is_running = False
            if (current := signal.set_wakeup_fd(-1)) != self._writing_end:  # the dataset set it
                signal.set_wakeup_fd(current)

    def take_ticks(self) -> int:
        """Return the number of ticks that no one has answered yet."""
        try:
            return os.read(self.pipe, 4096).count(_SIGNAL)
        except BlockingIOError:
            return 0


class _Handler:
    def __init__(self, on_tick: Callable[[FrameType | None], None]) -> None:
        self._on_tick = on_tick

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._on_tick(frame)


# `signal.getsignal` is slow, since it tries to turn each handler into a member of an enum.
_installed_handler = sys.modules["_signal"].getsignal


def wake_promptly() -> None:
    """Let this thread take a core as soon as it wakes, even where the cores are full.

    Linux 6.12 and later favour a thread that asks for a short time slice.
    """
    if sys.platform == "linux" and (call := _SCHED_SETATTR.get(os.uname().machine)):
        with suppress(OSError):
            policy, nice = os.sched_getscheduler(0), os.getpriority(os.PRIO_PROCESS, 0)
            attributes = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, _TIME_SLICE_NS, 0, 0)
            ctypes.CDLL(None).syscall(call, 0, attributes, 0)
