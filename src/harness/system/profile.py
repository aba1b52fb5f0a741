"""Samples where a loader's code is while it makes a batch.

A thread looks at the working thread's stack at random moments. Three things keep that fair:

- A thread that wants the GIL normally gets it after 5 ms, or when a library call releases it, which
  would charge Python loops to the next such call. So while a batch is made, it asks for it sooner.
- A native call that holds the GIL delays the look. It is charged every moment that fell due in it.
- No signal is used, since one could interrupt a system call of the user's.

What is seen travels among the batch's counters, under keys that `observation` makes.
"""

import gc
import itertools
import json
import os
import random
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from multiprocessing import parent_process
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, Literal

from harness.system.threads import StoppableThread
from harness.system.transform_names import transform_in
from harness.system.user_code import is_library

OBSERVED = "\1"  # starts the name of each counter that `observation` makes
Count = Callable[[str, int], None]
Owner = Literal["user", "library", "harness"]

_VARIABLE = "HARNESS_PROFILE"
# The time between two looks is this share of the time so far, within these bounds. So a short job
# gets enough of them, and a long one pays almost nothing.
_PERIOD_SHARE, _SHORTEST_NS, _LONGEST_NS = 0.001, 5 * 10**6, 40 * 10**6
_DENSE_NS = 2 * 10**6  # in a trial whose rate is not kept
_SWITCH_S = 1e-5
_LONG_COLLECTION_NS = 10**6  # a shorter one looks only at new objects, and is part of making them
_UNUSUAL_FACTOR, _UNUSUAL_NS = 3, 20 * 10**6  # of a batch's time, over the usual one
_MOST_FRAMES = 48
_OUR_THREADS = ("harness-", "QueueFeederThread")
# The code that measures a loader, as opposed to the built-in loader, which is measured.
_PACKAGE = f"{PurePath(__file__).parents[1]}{os.sep}"
_MEASURING = tuple(f"{_PACKAGE}{name}{os.sep}" for name in ("adapters", "system", "tasks"))
_FETCHER = os.path.join("torch", "utils", "data", "_utils", "fetch.py")

collating: set[CodeType] = set()  # what runs inside these functions is collating
_spacing = 1
_mode = os.environ.get(_VARIABLE)  # "usual", "dense", or None if nothing is sampled


def start_profiling(is_dense: bool = False) -> None:
    """Profile this process, and the workers that it forks from now on."""
    global _mode
    _mode = "dense" if is_dense else "usual"


def stop_profiling() -> None:
    global _mode
    _mode = None
    os.environ.pop(_VARIABLE, None)


def is_profiling() -> bool:
    return _mode is not None


def profile_spawned_workers() -> None:
    os.environ[_VARIABLE] = _mode or "usual"


def observation(kind: str, *facts: Any) -> str:
    """Return the name of the counter for something that was seen, such as a stack or a size."""
    return OBSERVED + json.dumps([kind, *facts], separators=(",", ":"))


class _Work:
    """One thread's making of one batch."""

    __slots__ = ("began_ns", "is_paused", "root", "seen", "switch_s")

    def __init__(self, root: FrameType) -> None:
        self.root, self.began_ns, self.is_paused = root, time.perf_counter_ns(), False
        self.seen: list[tuple[tuple[Any, ...], int]] = []  # the facts of a stack, and its time
        self.switch_s: float | None = None  # the interpreter's own switch interval


_working: dict[int, _Work] = {}  # by thread


def look_less_often(factor: int) -> None:
    """Lengthen the time between looks, where other processes do the same work or have done it."""
    global _spacing
    _spacing = factor


def begin(root: FrameType) -> bool:
    """Sample what this thread calls from a frame, until `end`. Return whether it is sampled."""
    thread = threading.get_ident()
    if _mode is None or thread in _working:
        return False
    sampler, work = _sampler(), _Work(root)
    if thread == sampler.eager_thread:
        work.switch_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_S)
    _working[thread] = work
    return True


def end(count: Count) -> None:
    """Stop sampling this thread, and count what was seen."""
    if (work := _working.pop(threading.get_ident(), None)) is None:
        return
    if work.switch_s and sys.getswitchinterval() < 2 * _SWITCH_S:  # or the user's code has set it
        sys.setswitchinterval(work.switch_s + 1e-7)  # which rounds down to a microsecond
    took_ns = time.perf_counter_ns() - work.began_ns
    if (batch := _usual.kind_of(took_ns)) != "usual":
        count(f"{batch}_batches", 1)
        count(f"{batch}_ns", took_ns)
    while _lasting and batch != "first":  # a worker's first batch may not be timed
        count(_lasting.pop(), 1)
    for facts, ns in work.seen:
        count(_stack_key(facts, batch), ns)
    if work.seen:
        count(_LOOKS, len(work.seen))


def set_paused(is_paused: bool) -> bool:
    """Pause or resume the sampling of this thread. Return whether it was paused."""
    if (work := _working.get(threading.get_ident())) is None:
        return False
    was_paused, work.is_paused = work.is_paused, is_paused
    return was_paused


class _UsualTime:
    """A running estimate of the median time of a batch, which follows a change only slowly."""

    def __init__(self) -> None:
        self._first: list[int] = []
        self._ns = 0.0

    def kind_of(self, ns: int) -> str:
        """Say whether a batch that took this long is a worker's first, unusual or usual."""
        if len(self._first) < 5:
            self._first.append(ns)
            self._ns = sorted(self._first)[(len(self._first) - 1) // 2]
        else:
            self._ns *= 1.01 if ns > self._ns else 0.99
        if len(self._first) == 1 and parent_process():
            return "first"
        return "unusual" if ns > _UNUSUAL_FACTOR * self._ns + _UNUSUAL_NS else "usual"


_usual = _UsualTime()
_lasting: list[str] = []  # observations of this process that are still to be counted
_LOOKS = observation("looks")


class _Collections:
    """The times of the latest garbage collections."""

    def __init__(self) -> None:
        self._starts: deque[int] = deque(maxlen=16)
        self._stops: deque[int] = deque(maxlen=16)

        # The callback runs no Python code. If it did, a signal handler could run inside it, and
        # the collector would swallow that handler's exception, such as a KeyboardInterrupt.
        def noting(times: deque[int]) -> property:
            return property(partial(next, map(times.append, iter(time.perf_counter_ns, None))))

        phases = type("Phases", (), {"start": noting(self._starts), "stop": noting(self._stops)})
        gc.callbacks.append(partial(getattr, phases()))

    def long_ones(self) -> list[tuple[int, int]]:
        pairs = zip(list(self._starts)[::-1], list(self._stops)[::-1], strict=False)
        return [(start, stop) for start, stop in pairs if stop - start >= _LONG_COLLECTION_NS]


@cache
def _collections() -> _Collections:  # a forked process keeps its parent's callback
    return _Collections()


class _ThreadState:
    """Tells whether a thread is blocked, as on a disk, a socket or a lock. Only Linux says."""

    def __init__(self, thread: int) -> None:
        self._clock, self._stat = None, ""
        self._cpu_ns = self._at_ns = 0
        self._answers: defaultdict[Any, list[int]] = defaultdict(lambda: [0, 0, 0])
        native = next((t.native_id for t in threading.enumerate() if t.ident == thread), None)
        if sys.platform == "linux" and native:
            # A forked process's main thread may still have its parent's id.
            native = os.getpid() if thread == threading.main_thread().ident else native
            self._clock, self._stat = time.pthread_getcpuclockid(thread), f"/proc/{native}/stat"

    def blocked_share(self, place: Any, now_ns: int) -> float:
        """Return the share of its time at this place for which the thread is blocked."""
        if self._clock is None:
            return 0
        cpu_ns = time.clock_gettime_ns(self._clock)
        has_run = cpu_ns - self._cpu_ns > 0.9 * (now_ns - self._at_ns)
        self._cpu_ns, self._at_ns = cpu_ns, now_ns
        if has_run:
            return 0
        looks, asked, blocked = answers = self._answers[place]
        answers[0] += 1
        if asked < 4 or not looks % 8:  # asking costs as much as the rest of a look
            # Reading releases the GIL, so a thread that only waited for that shows as running.
            with open(self._stat, "rb", buffering=0) as file:
                blocked += file.read(200).rpartition(b") ")[2][:1] != b"R"
            answers[1:] = (asked := asked + 1), blocked
        return blocked / asked


class _Sampler:
    def __init__(self) -> None:
        self._random, self._collections = random.Random(os.getpid()), _collections()
        self._states: dict[int, _ThreadState] = {}
        self.eager_thread = threading.main_thread().ident  # the GIL is taken from it at once
        self._thread = StoppableThread("harness-profile", self._run)
        self._thread.start()

    def _run(self) -> None:
        self._note_cores()
        moments = self._moments()
        moment = next(moments)
        for look in itertools.count():
            if self._thread.stopping.wait(max(0, moment[0] - time.perf_counter_ns()) / 1e9):
                return
            now, due = time.perf_counter_ns(), []
            while moment[0] <= now:
                due.append(moment)
                moment = next(moments)
            if _working:
                with suppress(Exception):  # the thread may have ended, or changed what we read
                    self._look(due, now)
            if not look % 32 and parent_process():
                self._spare_other_threads()

    def _moments(self) -> Iterator[tuple[int, int]]:
        """Yield each moment for a look, and the time that it stands for."""
        began = at = time.perf_counter_ns()
        while True:
            period = max(_SHORTEST_NS * _spacing, int(_PERIOD_SHARE * (at - began)))
            period = _DENSE_NS if _mode == "dense" else min(period, _LONGEST_NS)
            at += int(period * self._random.uniform(0.7, 1.3))  # never in step with the loop
            yield at, period

    def _look(self, due: list[tuple[int, int]], now: int) -> None:
        tops = sys._current_frames()
        for thread, work in list(_working.items()):
            moments = [moment for moment in due if moment[0] >= work.began_ns]
            if work.is_paused or not moments:
                continue
            frames = frames_below(work.root, tops[thread])
            places = tuple([(frame.f_code, frame.f_lasti) for frame in frames])
            transform = transform_in(frames)[0]
            del frames, tops[thread]  # they would keep the batch's tensors alive
            all_ns, collecting_ns = sum(ns for _, ns in moments), 0
            if now - moments[0][0] > _LONG_COLLECTION_NS // 4:
                for start, stop in self._collections.long_ones():
                    collecting_ns += sum(ns for at, ns in moments if start <= at <= stop)
            if thread not in self._states:
                self._states[thread] = _ThreadState(thread)
            rest_ns = all_ns - collecting_ns
            blocked_ns = int(rest_ns * self._states[thread].blocked_share(places[-1:], now))
            parts = {"gc": collecting_ns, "blocked": blocked_ns, "running": rest_ns - blocked_ns}
            work.seen += [((places, transform, state), ns) for state, ns in parts.items() if ns]

    def _spare_other_threads(self) -> None:
        """Leave the switch interval alone in a worker whose dataset runs threads of its own."""
        main = threading.main_thread()
        others = (t for t in threading.enumerate() if not t.name.startswith(_OUR_THREADS))
        self.eager_thread = main.ident if all(thread is main for thread in others) else None

    def _note_cores(self) -> None:
        """Note the core of a process that is pinned to one, and how many it may have."""
        if sys.platform != "linux" or len(pinned := os.sched_getaffinity(0)) > 1:
            return
        with suppress(OSError):  # these calls change only this thread
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
            allowed = len(os.sched_getaffinity(0))
            os.sched_setaffinity(0, pinned)
            _lasting.append(observation("pinned", *pinned, allowed))


@cache
def _sampler() -> _Sampler:
    return _Sampler()


def frames_below(root: FrameType, top: FrameType | None) -> list[FrameType]:
    """Return the frames that a frame has called, outermost first."""
    frames = []
    while top is not None and top is not root:
        frames.append(top)
        top = top.f_back
    return frames[::-1] if top else []


@lru_cache(maxsize=1024)
def _stack_key(facts: tuple[Any, ...], batch: str) -> str:
    places, transform, state = facts
    is_collating = any(code in collating for code, _ in places)
    frames = [frame for place in places if (frame := _frame(*place))]
    if len(frames) > _MOST_FRAMES:
        frames = frames[: _MOST_FRAMES // 2] + frames[-_MOST_FRAMES // 2 :]
    span = _span(*places[-1]) if places and _frame(*places[-1]) else None
    return observation("stack", frames, span, transform, state, is_collating, batch)


@lru_cache(maxsize=4096)
def _frame(code: CodeType, offset: int) -> tuple[str, int, str, Owner] | None:
    """Return the file, line, function and owner of a place, or None if it only measures."""
    file = code.co_filename
    if file.startswith(_MEASURING) or file.endswith(_FETCHER):
        return None
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop)
    owner: Owner = "library" if is_library(file) else "user"
    if file.startswith(_PACKAGE):
        owner = "harness"
    path = file if file.startswith("<") else os.path.abspath(file)
    name = getattr(code, "co_qualname", code.co_name)
    return path, next(lines, None) or code.co_firstlineno, name, owner


def _span(code: CodeType, offset: int) -> tuple[int | None, ...] | None:
    """Return the lines and columns of the expression at a place. Python 3.10 has none."""
    positions: Any = getattr(code, "co_positions", tuple)()
    return next(itertools.islice(positions, max(0, offset) // 2, None), None)


def _start_afresh() -> None:
    global _usual
    for work in _working.values():  # a dataset has forked while it made a batch
        if work.switch_s:
            sys.setswitchinterval(work.switch_s + 1e-7)
    _working.clear()
    _sampler.cache_clear()
    _lasting.clear()
    _usual = _UsualTime()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
