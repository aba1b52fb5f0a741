"""What this process has used since it was last asked: time in each stage, requests and bytes.

Workers send their counts along with each block. Times are in nanoseconds, and are taken only in a
trial. Where units of work are short, only some are timed, and each stands for those passed over.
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

_TIMED_EVERY_NS = 25 * 10**6  # timing a unit takes under a hundredth of that
_UNTIMED = nullcontext()


class _Thread(threading.local):
    weight = 1  # the units that the current one stands for; 0 if it is passed over
    passed_over = 0
    due_ns = 0
    staged_ns = 0
    claimed_ns = 0  # blocked time that a stage has taken on


@dataclass
class _Spent:
    blocked_ns: int = 0  # neither running nor waiting for a core
    cpu_ns: int = 0


_totals: Counter[str] = Counter()
_lock = threading.Lock()
_thread = _Thread()
_staged_ns = 0  # on all threads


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
    if not (_thread.weight and in_trial()):
        yield
        return
    began, inner = time.thread_time_ns(), _thread.staged_ns
    yield
    whole = time.thread_time_ns() - began
    own, _thread.staged_ns = whole - (_thread.staged_ns - inner), inner + whole
    with _lock:
        _totals[f"{name}_ns"] += own * _thread.weight
        _staged_ns += own


def whole_stage(name: str) -> AbstractContextManager[None]:
    """A stage that is also charged the time that it is blocked, which would count as reading."""
    return _whole_stage(name) if _thread.weight and in_trial() else _UNTIMED


@contextmanager
def _whole_stage(name: str) -> Iterator[None]:
    with _spending() as spent, stage(name):
        yield
    _charge(name, spent.blocked_ns)
    _thread.claimed_ns += spent.blocked_ns


@contextmanager
def working(rest: str) -> Iterator[None]:
    """Around one unit of a worker's work. CPU time that no stage claims is charged to `rest`."""
    began = time.perf_counter_ns()
    is_due = began >= _thread.due_ns and in_trial()
    _thread.weight = is_due * (_thread.passed_over + 1)
    try:
        if not is_due:
            _thread.passed_over += 1
            yield
            return
        _thread.passed_over, _thread.due_ns = 0, began + _TIMED_EVERY_NS
        staged, claimed = _staged_ns, _thread.claimed_ns
        with _spending() as spent, profiled(count):
            yield
        _charge(rest, spent.cpu_ns - (_staged_ns - staged))
        _charge("blocked", spent.blocked_ns - (_thread.claimed_ns - claimed))
        _charge("busy", time.perf_counter_ns() - began)
    finally:
        _thread.weight = 1


def _charge(name: str, nanoseconds: int) -> None:
    count(f"{name}_ns", max(0, nanoseconds) * _thread.weight)


@contextmanager
def _spending() -> Iterator[_Spent]:
    # A worker's threads all serve its work. A rank has others, which don't.
    cpu_clock, spent = time.process_time_ns if parent_process() else time.thread_time_ns, _Spent()
    queued, wall, cpu = _queued_ns(), time.perf_counter_ns(), cpu_clock()
    yield spent
    spent.cpu_ns = cpu_clock() - cpu
    waited = time.perf_counter_ns() - wall - spent.cpu_ns
    spent.blocked_ns = max(0, waited - (_queued_ns() - queued))


def _queued_ns() -> int:
    """How long this thread has waited for a core, where the system says."""
    with suppress(OSError, IndexError), open("/proc/thread-self/schedstat", "rb", 0) as figures:
        return int(figures.read(100).split()[1])
    return 0


def _start_afresh() -> None:
    global _lock, _thread
    _lock, _thread = threading.Lock(), _Thread()
    _totals.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
