"""What this process has used since it was last asked: time in each stage, requests and bytes.

Workers send their counts along with each block. Times are nanoseconds of CPU, but for the blocked
and the busy time, and are taken only in a trial.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import parent_process

from harness.system.profile import profiled
from harness.system.trace import in_trial

_totals: Counter[str] = Counter()
_lock = threading.Lock()
_thread = threading.local()
_staged_ns = _claimed_ns = 0


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _totals[name] += amount


def drain() -> dict[str, int]:
    with _lock:
        drained = dict(_totals)
        _totals.clear()
    return drained


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Charge this thread's CPU time to a stage, but for what inner stages claim."""
    global _staged_ns
    if not in_trial():
        yield
        return
    began, inner = time.thread_time_ns(), getattr(_thread, "staged_ns", 0)
    try:
        yield
    finally:
        whole = time.thread_time_ns() - began
        own = whole - (getattr(_thread, "staged_ns", 0) - inner)
        _thread.staged_ns = inner + whole
        with _lock:
            _totals[f"{name}_ns"] += own
            _staged_ns += own


@contextmanager
def whole_stage(name: str) -> Iterator[None]:
    """A stage that is also charged the time that it is blocked, which would count as reading."""
    global _claimed_ns
    with _blocked_time() as blocked, stage(name):
        yield
    count(f"{name}_ns", blocked.ns)
    _claimed_ns += blocked.ns


@contextmanager
def working(rest: str) -> Iterator[None]:
    """Around one unit of a worker's work. CPU time that no stage claims is charged to `rest`."""
    if not in_trial():
        yield
        return
    began, staged, claimed = time.perf_counter_ns(), _staged_ns, _claimed_ns
    with _blocked_time() as blocked, profiled(count):
        yield
    count(f"{rest}_ns", max(0, blocked.cpu_ns - (_staged_ns - staged)))
    count("blocked_ns", max(0, blocked.ns - (_claimed_ns - claimed)))
    count("busy_ns", time.perf_counter_ns() - began)


@dataclass
class _Blocked:
    ns: int = 0  # neither running nor waiting for a core
    cpu_ns: int = 0


@contextmanager
def _blocked_time() -> Iterator[_Blocked]:
    blocked = _Blocked()
    if not in_trial():
        yield blocked
        return
    # A worker's threads all serve its work. A rank has others, which don't.
    cpu_clock = time.process_time_ns if parent_process() else time.thread_time_ns
    queued, wall, cpu = _queued_ns(), time.perf_counter_ns(), cpu_clock()
    yield blocked
    blocked.cpu_ns = cpu_clock() - cpu
    blocked.ns = max(0, time.perf_counter_ns() - wall - blocked.cpu_ns - (_queued_ns() - queued))


def _queued_ns() -> int:
    """How long this thread has waited for a core, where the system says."""
    with suppress(OSError, IndexError), open("/proc/thread-self/schedstat", "rb", 0) as figures:
        return int(figures.read(100).split()[1])
    return 0


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _totals.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
