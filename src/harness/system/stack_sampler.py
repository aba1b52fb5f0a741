"""Looks at the stack of one thread while it works, without favouring any kind of code.

A sampling thread alone would get the GIL only when a library call releases it, and so would charge
Python loops to that call. A signal handler alone runs only at the next call or loop, and so would
charge `a @ b` to a later line. So each tick of a CPU timer goes to whichever of the two comes
first. A blocked thread gets no ticks, so a second thread looks at random moments.
"""

import gc
import os
import random
import select
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache, partial
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from harness.system.cpu_timer import CpuTimer, wake_promptly
from harness.system.signal_handlers import suppress_ours
from harness.system.threads import StoppableThread, frame_of
from harness.system.transform_names import transform_in

if sys.platform == "linux":
    import resource

State = Literal["running", "blocked", "gc"]

_LONG_COLLECTION_NS = 10**6  # a shorter one looks only at new objects, and is part of making them
_IDLE_NS = 80 * 10**6  # between the looks for a blocked thread, while it has seldom been blocked
_FIRST_WAIT_NS = 4 * 10**6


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
        self._target, thread = threading.get_ident(), threading.get_native_id()
        self._stat_path = f"/proc/self/task/{thread}/stat"  # which is quicker than the process's
        self._collections, self._timer = _collections(), CpuTimer.for_this_thread(self._on_tick)
        self._owner = threading.current_thread()
        self._looking = StoppableThread("harness-profile", self._keep_looking)
        self._answering = StoppableThread("harness-ticks", self._keep_answering)
        self._looking.start()
        if self._timer:
            self._answering.start()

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

    def _look_from_outside(self) -> Look | None:
        return self._look(frame_of(self._target))

    def _keep_answering(self) -> None:
        """Answer the ticks that come while native code runs without the GIL."""
        assert self._timer
        wake_promptly()
        ticks = select.poll()
        ticks.register(self._timer.pipe, select.POLLIN)
        while not self._answering.stopping.is_set():
            if ticks.poll(_IDLE_NS / 1e6):
                look = None
                with suppress(Exception):  # the thread may change what we read
                    look = self._look_from_outside()
                self._answer_ticks(look)

    def _keep_looking(self) -> None:
        """Look at random moments, and note a blocked thread. Without ticks, note any."""
        self._note_cores()
        wake_promptly()
        with suppress(OSError), ExitStack() as files:
            if sys.platform == "linux":
                self._stat = files.enter_context(open(self._stat_path, "rb", buffering=0))
            self._look_until_stopped()

    def _look_until_stopped(self) -> None:
        jitter, period_ns, due_ns = random.Random(), _FIRST_WAIT_NS, time.perf_counter_ns()
        while not self._looking.stopping.is_set() and self._owner.is_alive():
            # The moments must not depend on when the last look got its turn.
            while due_ns <= time.perf_counter_ns():
                due_ns += int(period_ns * jitter.uniform(0.5, 1.5))
            with suppress(Exception):
                sleeps, cpu_ns = self._activity()
                time.sleep(max(0, due_ns - time.perf_counter_ns()) / 1e9)
                look, after = self._look_from_outside(), self._activity()
                # If we had to wait for the GIL, the thread may have blocked after our moment.
                is_on_time = after[0] - sleeps < 2 or after[1] == cpu_ns
                if look and not self._is_ticking:
                    late_ns = time.perf_counter_ns() - due_ns
                    self._add_unticked(look._replace(ns=period_ns + late_ns))
                elif look and is_on_time and self._is_blocked():
                    self._looks.append(look._replace(state="blocked", ns=period_ns))
            is_needed = self.is_often_blocked or not self._is_ticking
            period_ns = self._period_ns if is_needed else max(self._period_ns, _IDLE_NS)

    def _activity(self) -> tuple[int, int]:
        """Return how often the calling thread has slept, and the sampled thread's CPU time."""
        if self._timer is None or sys.platform != "linux":
            return 0, 0
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        return sleeps, time.clock_gettime_ns(self._timer.clock)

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
        return os.pread(self._stat.fileno(), 200, 0).rpartition(b") ")[2][:1] != b"R"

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
