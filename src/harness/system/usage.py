"""Counters of what this process has used: time in each stage, requests and bytes.

Workers send their counts along with each block. Times are in nanoseconds, and are taken only in a
trial.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import parent_process

from harness.system.profile import profiled
from harness.system.trace import in_trial

# Asking how long a thread has waited for a core is slow, so a recent answer serves, and a brief
# wait is let go.
_STALE_NS, _NOTABLE_NS = 20 * 10**6, 200_000
_UNTIMED = nullcontext()


class _Thread(threading.local):
    staged_ns = 0
    claimed_ns = 0  # blocked time that a stage has taken on
    queued_ns = 0  # when it was last asked
    asked_ns = 0


@dataclass
class _Spent:
    blocked_ns: int = 0  # neither running nor waiting for a core
    queued_ns: int = 0  # waiting for a core
    cpu_ns: int = 0
    wall_ns: int = 0


_totals: Counter[str] = Counter()
_lock = threading.Lock()
_thread = _Thread()
_staged_ns = 0  # on all threads


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _totals[name] += amount


def drain() -> dict[str, int]:
    """Return the counters, and reset them."""
    with _lock:
        drained = dict(_totals)
        _totals.clear()
    return drained


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Charge this thread's CPU time to a stage, except for what inner stages take."""
    global _staged_ns
    if not in_trial():
        yield
        return
    began, inner = time.thread_time_ns(), _thread.staged_ns
    yield
    whole = time.thread_time_ns() - began
    exclusive = whole - (_thread.staged_ns - inner)
    _thread.staged_ns = inner + whole
    with _lock:
        _totals[f"{name}_ns"] += exclusive
        _staged_ns += exclusive


def whole_stage(name: str) -> AbstractContextManager[None]:
    """Charge a stage its CPU time and its blocked time, which would otherwise count as reading."""
    return _whole_stage(name) if in_trial() else _UNTIMED


@contextmanager
def _whole_stage(name: str) -> Iterator[None]:
    with _spending() as spent, stage(name):
        yield
    count(f"{name}_ns", spent.blocked_ns)
    _thread.claimed_ns += spent.blocked_ns


def working(rest: str) -> AbstractContextManager[None]:
    """Time one unit of a worker's work. CPU time that no stage claims is charged to `rest`."""
    return _working(rest) if in_trial() else _UNTIMED


@contextmanager
def _working(rest: str) -> Iterator[None]:
    staged, claimed = _staged_ns, _thread.claimed_ns
    with _spending() as spent, profiled(count):
        yield
    with _lock:
        _totals[f"{rest}_ns"] += max(0, spent.cpu_ns - (_staged_ns - staged))
        _totals["blocked_ns"] += max(0, spent.blocked_ns - (_thread.claimed_ns - claimed))
        _totals["queued_ns"] += spent.queued_ns
        _totals["busy_ns"] += spent.wall_ns


@contextmanager
def _spending() -> Iterator[_Spent]:
    # A worker's threads all serve its work. A rank has others, which don't.
    cpu_clock, spent = time.process_time_ns if parent_process() else time.thread_time_ns, _Spent()
    is_stale = time.perf_counter_ns() > _thread.asked_ns + _STALE_NS
    queued = _queued_ns() if is_stale else _thread.queued_ns
    wall, cpu = time.perf_counter_ns(), cpu_clock()
    yield spent
    spent.cpu_ns, spent.wall_ns = cpu_clock() - cpu, time.perf_counter_ns() - wall
    waited = spent.wall_ns - spent.cpu_ns
    if waited > _NOTABLE_NS:
        spent.queued_ns = min(waited, _queued_ns() - queued)
        spent.blocked_ns = waited - spent.queued_ns


def _queued_ns() -> int:
    """Return how long this thread has waited for a core, or 0 if the system doesn't say."""
    _thread.asked_ns = time.perf_counter_ns()
    with suppress(OSError, IndexError), open("/proc/thread-self/schedstat", "rb", 0) as figures:
        _thread.queued_ns = int(figures.read(100).split()[1])
    return _thread.queued_ns


def _start_afresh() -> None:
    global _lock, _thread
    _lock, _thread = threading.Lock(), _Thread()
    _totals.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
