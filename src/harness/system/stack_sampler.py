"""Looks at the stack of one thread while it works, without favouring any kind of code.

A sampling thread alone would get the GIL only when a library call releases it, and so would charge
Python loops to that call. A signal handler alone runs only at the next call or loop, and so would
charge `a @ b` to a later line. So each tick of a CPU timer goes to whichever of the two comes
first. A blocked thread gets no ticks, so the sampling thread also looks at random moments.
"""

import gc
import os
import random
import select
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from harness.system.cpu_timer import CpuTimer, wake_promptly
from harness.system.signal_handlers import suppress_ours
from harness.system.threads import StoppableThread
from harness.system.transform_names import transform_in

State = Literal["running", "blocked", "gc"]

_LONG_COLLECTION_NS = 10**6  # a shorter one looks only at new objects, and is part of making them
_IDLE_NS = 80 * 10**6  # between the looks for a blocked thread, while it has seldom been blocked
_LATE_NS = 100_000  # over the usual delay; such a look has waited for the GIL


class Look(NamedTuple):
    places: tuple[tuple[CodeType, int], ...]  # each frame's code and instruction, outermost first
    transform: str | None
    state: State
    ns: int  # that it stands for
    picture: tuple[int, int] | None  # the size of one that Pillow is decoding


def frames_below(root: FrameType, top: FrameType | None) -> list[FrameType]:
    """Return the frames that a frame has called, outermost first."""
    frames = []
    while top is not None and top is not root:
        frames.append(top)
        top = top.f_back
    return frames[::-1] if top else []


def _decoding(frames: list[FrameType]) -> tuple[int, int] | None:
    if frames and frames[-1].f_code.co_name == "load":
        last = frames[-1]
        return last.f_locals["self"].size if last.f_globals["__name__"] == "PIL.ImageFile" else None
    return None


class StackSampler:
    """Samples the thread that creates it, between `begin` and `end`."""

    def __init__(self) -> None:
        self.is_paused = False
        self.is_often_blocked = True
        self.only_core: tuple[int, int] | None = None  # if it is pinned, with the cores allowed
        self._root: FrameType | None = None
        self._period_ns, self._is_ticking = _IDLE_NS, False
        self._looks: deque[Look] = deque()
        self._target, self._stat = threading.get_ident(), f"/proc/{threading.get_native_id()}/stat"
        self._collections, self._timer = _collections(), CpuTimer.for_this_thread(self._on_tick)
        self._thread = StoppableThread("harness-profile", self._run)
        self._thread.start()

    @property
    def is_active(self) -> bool:
        return self._root is not None

    @property
    def is_fair(self) -> bool:
        """Whether the timer ran in the last batch. Without it, Python loops are seldom seen."""
        return self._is_ticking

    def begin(self, root: FrameType, period_ns: int) -> None:
        """Sample what is called from a frame, about once in each period."""
        self._collections.forget()
        self._root, self._period_ns, self.is_paused = root, period_ns, False
        if timer := self._timer:
            self._period_ns = max(period_ns, timer.shortest_ns)
            self._is_ticking = timer.start(self._period_ns)

    def end(self) -> list[Look]:
        if self._timer:
            self._timer.stop()
        self._root = None
        return [self._looks.popleft() for _ in range(len(self._looks))]

    def leave_to_parent(self) -> None:
        """Undo what a process has inherited, if it was forked while this sampled."""
        if self._timer:
            self._timer.release_descriptor()

    def _on_tick(self, frame: FrameType | None) -> None:
        with suppress_ours(Exception):  # the script must not hear of a fault of ours
            self._answer_ticks(self._look(frame))

    def _look(self, top: FrameType | None) -> Look | None:
        if (root := self._root) is None or self.is_paused:
            return None
        frames = frames_below(root, top)
        places = tuple([(frame.f_code, frame.f_lasti) for frame in frames])
        return Look(places, transform_in(frames)[0], "running", self._period_ns, _decoding(frames))

    def _answer_ticks(self, look: Look | None) -> None:
        if self._timer and (ticks := self._timer.take_ticks()) and look:
            self._add_running(look._replace(ns=ticks * look.ns))

    def _add_running(self, look: Look) -> None:
        if collecting_ns := self._collections.take_ns(look.ns):
            self._looks.append(look._replace(state="gc", ns=collecting_ns))
        if look.ns > collecting_ns:
            self._looks.append(look._replace(ns=look.ns - collecting_ns))

    def _run(self) -> None:
        self._note_cores()
        wake_promptly()
        # Only `select` takes a timeout finer than a millisecond, and only for low descriptors.
        pipes = [self._timer.pipe] if self._timer and self._timer.pipe < 1024 else []
        jitter, usual_delay_ns = random.Random(), _LATE_NS
        period_ns, due_ns = _IDLE_NS, time.perf_counter_ns()
        while not self._thread.stopping.is_set():
            wait_s = max(0, due_ns - time.perf_counter_ns()) / 1e9
            has_ticks = select.select(pipes, [], [], wait_s)[0] if pipes else time.sleep(wait_s)
            delay_ns = time.perf_counter_ns() - due_ns
            with suppress(Exception):  # the thread may change what we read
                if (top := sys._current_frames().get(self._target)) is None:
                    return
                look, top = self._look(top), None  # a frame would keep its tensors alive
                if has_ticks:
                    self._answer_ticks(look)
                elif look and not self._is_ticking:
                    look = look._replace(ns=period_ns + max(0, delay_ns))
                    self._add_unticked(look)
                elif look and delay_ns < usual_delay_ns + _LATE_NS and self._is_blocked():
                    self._looks.append(look._replace(state="blocked", ns=period_ns))
            if delay_ns >= 0:
                usual_delay_ns = min(usual_delay_ns + usual_delay_ns // 16, max(delay_ns, 10_000))
                is_needed = self.is_often_blocked or not self._is_ticking
                period_ns = self._period_ns if is_needed else max(self._period_ns, _IDLE_NS)
                due_ns = time.perf_counter_ns() + int(period_ns * jitter.uniform(0.5, 1.5))

    def _add_unticked(self, look: Look) -> None:
        if self._is_blocked():
            self._looks.append(look._replace(state="blocked"))
        else:
            self._add_running(look)

    def _is_blocked(self) -> bool:
        """Say whether the thread waits, as on a disk, a socket or a lock. Only Linux says."""
        if sys.platform != "linux":
            return False
        # Reading releases the GIL, so a thread that only waited for that shows as running.
        with open(self._stat, "rb", buffering=0) as file:
            return file.read(200).rpartition(b") ")[2][:1] != b"R"

    def _note_cores(self) -> None:
        if sys.platform != "linux" or len(pinned := os.sched_getaffinity(0)) > 1:
            return
        with suppress(OSError):  # these calls change only this thread
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
            allowed = len(os.sched_getaffinity(0))
            os.sched_setaffinity(0, pinned)
            self.only_core = min(pinned), allowed


class _Collections:
    """The CPU time of long garbage collections that no look has been charged yet."""

    def __init__(self) -> None:
        self._starts: deque[int] = deque(maxlen=64)
        self._stops: deque[int] = deque(maxlen=64)
        self._owed_ns = 0

        # The callback runs no Python code. If it did, a signal handler could run inside it, and
        # the collector would swallow that handler's exception, such as a KeyboardInterrupt.
        def noting(times: deque[int]) -> property:
            return property(partial(next, map(times.append, iter(time.thread_time_ns, None))))

        phases = type("Phases", (), {"start": noting(self._starts), "stop": noting(self._stops)})
        gc.callbacks.append(partial(getattr, phases()))

    def take_ns(self, most_ns: int) -> int:
        while self._stops and len(self._stops) == len(self._starts):  # or one is under way
            took_ns = self._stops.pop() - self._starts.pop()
            self._owed_ns += took_ns if took_ns >= _LONG_COLLECTION_NS else 0
        taken_ns = min(self._owed_ns, most_ns)
        self._owed_ns -= taken_ns
        return taken_ns

    def forget(self) -> None:
        """Drop the collections that ran between two batches."""
        self._starts.clear()
        self._stops.clear()


@cache
def _collections() -> _Collections:  # a forked process keeps its parent's callback
    return _Collections()
