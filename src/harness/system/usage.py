"""What this process has used since it was last asked: time in each stage, requests and bytes.

Workers send their counts along with each block. Times are nanoseconds of CPU, but for `BLOCKED`,
and are taken only in a trial.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import parent_process

from harness.system.trace import in_trial

BLOCKED = "blocked"  # neither running nor waiting for a core

_totals: Counter[str] = Counter()
_lock = threading.Lock()
_thread = threading.local()
_staged_ns = 0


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
def working(rest: str) -> Iterator[None]:
    """Around one unit of a worker's work. CPU time that no stage claims is charged to `rest`."""
    if not in_trial():
        yield
        return
    # A worker's threads all serve this work. A rank has others, which don't.
    cpu_clock = time.process_time_ns if parent_process() else time.thread_time_ns
    wall, cpu, queued, staged = time.perf_counter_ns(), cpu_clock(), _queued_ns(), _staged_ns
    try:
        yield
    finally:
        queued, cpu = _queued_ns() - queued, cpu_clock() - cpu
        wall = time.perf_counter_ns() - wall
        count(f"{rest}_ns", max(0, cpu - (_staged_ns - staged)))
        count(f"{BLOCKED}_ns", max(0, wall - cpu - queued))
        count("busy_ns", wall)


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
