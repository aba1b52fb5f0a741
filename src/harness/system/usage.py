"""Counters of what this process has used: time in each stage, requests and bytes.

Workers send their counts along with each block. Times are in nanoseconds, and are taken only
while a task measures.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import wraps
from multiprocessing import parent_process
from typing import ParamSpec, TypeVar

from harness.system import profile
from harness.system.signal_handlers import suppress_ours
from harness.system.trace import in_trial

P = ParamSpec("P")
T = TypeVar("T")

# Asking how long a thread has waited for a core is slow, so a recent answer serves, and a brief
# wait is let go.
_STALE_NS, _NOTABLE_NS = 20 * 10**6, 200_000
_OFTEN = 0.03
WARNING = "\0"  # starts the name of a counter that is a warning, and ends its text
_UNTIMED = nullcontext()


class _Descriptor(int):
    """A file descriptor that is closed when its thread ends."""

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        with suppress(OSError):
            close(self)


class _Thread(threading.local):
    schedstat: _Descriptor | None = None
    staged_ns = 0
    claimed_ns = 0  # blocked time that a stage has taken on
    queued_ns = 0  # when it was last asked
    asked_ns = 0
    idle_share = 0.05  # of its recent work, in which it did not run or wait for a core
    checks_ns = checks_cpu_ns = 0  # in our own checks, during the present unit of work


_totals: dict[str, int] = {}
_lock = threading.Lock()
_thread = _Thread()
_staged_ns = 0  # on all threads
_is_timing = in_trial()


def start_timing() -> None:
    """Turn the stage timers on. A worker that is spawned within a trial has them on already."""
    global _is_timing
    _is_timing = True


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _totals[name] = _totals.get(name, 0) + amount


def warn(place: object, warning: str) -> None:
    """Warn of something in the data. It reaches the loader among the counters."""
    count(f"{WARNING}{warning}{WARNING}{place}")


def worded_warnings(places: Mapping[str, str]) -> list[str]:
    """Return warnings as the user reads them, given the first place that each applied to."""
    return [f"{place}, and perhaps others: {warning}" for warning, place in places.items()]


def drain() -> dict[str, int]:
    """Return the counters, and reset them."""
    global _totals
    with _lock:
        drained, _totals = _totals, {}
    return drained


def stage(name: str) -> AbstractContextManager[None]:
    """Charge this thread's CPU time to a stage, except for what inner stages take."""
    return _Stage(name) if _is_timing else _UNTIMED


def staged(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that runs a function as this stage."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def in_stage(*args: P.args, **kwargs: P.kwargs) -> T:
            with stage(name):
                return function(*args, **kwargs)

        return in_stage

    return decorate


def whole_stage(name: str) -> AbstractContextManager[None]:
    """Charge a stage its CPU time and its blocked time, which would otherwise count as reading."""
    return _WholeStage(name) if _is_timing else _UNTIMED


def working(rest: str) -> AbstractContextManager[None]:
    """Time one unit of a worker's work. CPU time that no stage claims is charged to `rest`."""
    return _Working(rest) if _is_timing else _UNTIMED


@contextmanager
def uncharged() -> Iterator[None]:
    """Keep one of our own checks out of the stages and the profile, and count it as `checks_ns`."""
    was_paused = profile.set_paused(True)
    wall, cpu = time.perf_counter_ns(), time.thread_time_ns()
    try:
        yield
    finally:
        _thread.checks_cpu_ns += time.thread_time_ns() - cpu
        _thread.checks_ns += time.perf_counter_ns() - wall
        profile.set_paused(was_paused)


# The timers are classes, since they run several times for each batch, and a generator takes
# several times as long to enter.


class _Stage:
    __slots__ = ("_began", "_inner", "_key")

    def __init__(self, name: str) -> None:
        self._key = name + "_ns"

    def __enter__(self) -> None:
        self._began, self._inner = time.thread_time_ns(), _thread.staged_ns

    def __exit__(self, *exception: object) -> None:
        self._charge()

    def _charge(self) -> int:
        """Charge the stage, and return its CPU time with that of inner stages."""
        global _staged_ns
        whole = time.thread_time_ns() - self._began
        exclusive = max(0, whole - (_thread.staged_ns - self._inner))
        _thread.staged_ns = self._inner + whole
        with _lock:
            _totals[self._key] = _totals.get(self._key, 0) + exclusive
            _staged_ns += exclusive
        return whole


class _WholeStage(_Stage):
    __slots__ = ("_process", "_queued", "_wall")

    def __enter__(self) -> None:
        self._queued, self._wall = _recent_queued_ns(), time.perf_counter_ns()
        self._process = time.process_time_ns() if parent_process() else None
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        cpu = self._charge()
        wall = time.perf_counter_ns() - self._wall
        if wall - cpu > _NOTABLE_NS:
            if self._process is not None:
                cpu = time.process_time_ns() - self._process
            blocked = _split_wait(wall - cpu, self._queued)[0]
            count(self._key, blocked)
            _thread.claimed_ns += blocked


class _Working:
    __slots__ = (
        "_claimed",
        "_clock",
        "_cpu",
        "_is_sampled",
        "_key",
        "_own",
        "_own_cpu",
        "_queued",
        "_staged",
        "_wall",
    )

    def __init__(self, rest: str) -> None:
        self._key = rest + "_ns"
        # A worker's threads all serve its work. A rank has others, which don't.
        self._clock = time.process_time_ns if parent_process() else time.thread_time_ns

    def __enter__(self) -> None:
        self._staged, self._own, self._claimed = _staged_ns, _thread.staged_ns, _thread.claimed_ns
        self._queued = _recent_queued_ns()
        _thread.checks_ns = _thread.checks_cpu_ns = 0
        self._is_sampled = profile.begin(sys._getframe(1))
        self._wall, self._cpu = time.perf_counter_ns(), self._clock()
        self._own_cpu = time.thread_time_ns()

    def __exit__(self, *exception: object) -> None:
        cpu, wall = self._clock() - self._cpu, time.perf_counter_ns() - self._wall
        own_cpu = time.thread_time_ns() - self._own_cpu - _thread.checks_cpu_ns
        cpu, wall = max(0, cpu - _thread.checks_cpu_ns), wall - _thread.checks_ns
        # This thread is idle while it is blocked, and also while it waits for its process's others.
        idle, queued = _split_wait(wall - own_cpu, self._queued)
        queued = max(0, min(queued, wall - cpu))
        blocked = max(0, wall - cpu - queued) if wall - cpu > _NOTABLE_NS else 0
        if self._is_sampled:
            _thread.idle_share += (min(1, idle / max(1, wall)) - _thread.idle_share) / 8
            profile.end(count, is_often_blocked=_thread.idle_share > _OFTEN)
        amounts = {
            "idle_ns": idle,
            self._key: max(0, cpu - (_staged_ns - self._staged)),
            "blocked_ns": max(0, blocked - (_thread.claimed_ns - self._claimed)),
            "queued_ns": queued,
            "busy_ns": wall,
        }
        if _thread.checks_ns:
            amounts["checks_ns"] = _thread.checks_ns
        _thread.staged_ns = self._own + cpu  # a stage around this one must not count it again
        with _lock:
            for key, amount in amounts.items():
                _totals[key] = _totals.get(key, 0) + amount


def _split_wait(waited_ns: int, queued_before_ns: int) -> tuple[int, int]:
    """Split the time in which this thread did not run into blocked, and waiting for a core."""
    if waited_ns <= _NOTABLE_NS:
        return 0, 0
    queued = min(waited_ns, _queued_ns() - queued_before_ns)
    return waited_ns - queued, queued


def _recent_queued_ns() -> int:
    is_stale = time.perf_counter_ns() > _thread.asked_ns + _STALE_NS
    return _queued_ns() if is_stale else _thread.queued_ns


def _queued_ns() -> int:
    """Return how long this thread has waited for a core, or 0 if the system doesn't say."""
    _thread.asked_ns = time.perf_counter_ns()
    with suppress_ours(OSError, IndexError):
        # Opening the file takes far longer than reading it, so each thread keeps it open.
        if _thread.schedstat is None:
            _thread.schedstat = _Descriptor(os.open("/proc/thread-self/schedstat", os.O_RDONLY))
        _thread.queued_ns = int(os.pread(_thread.schedstat, 100, 0).split()[1])
    return _thread.queued_ns


def _start_afresh() -> None:
    global _lock, _thread
    _lock, _thread = threading.Lock(), _Thread()
    _totals.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
