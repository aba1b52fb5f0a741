"""Sampling which function a worker is in, for `profile=true` and `task=watch`."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import PurePath
from types import CodeType
from typing import Any

from harness.system.threads import StoppableThread

_VARIABLE = "HARNESS_PROFILE"
_PREFIX = "in:"
_EVERY_S = 0.002
_LISTED = 10
# The code that measures a loader, as opposed to the built-in loader, which is measured.
_MEASURING_FOLDERS = tuple(
    f"{PurePath(__file__).parents[1] / name}{os.sep}" for name in ("adapters", "system", "tasks")
)

_watched: set[int] = set()
_is_profiling = _VARIABLE in os.environ
_every_s = _EVERY_S


def start_profiling(every_s: float = _EVERY_S) -> None:
    """Profile this process, and the workers that it forks from now on."""
    global _is_profiling, _every_s
    _is_profiling, _every_s = True, every_s


def stop_profiling() -> None:
    global _is_profiling
    _is_profiling = False
    os.environ.pop(_VARIABLE, None)


def profile_spawned_workers() -> None:
    os.environ[_VARIABLE] = "1"


def begin(count: Callable[[str, int], None]) -> None:
    """If profiling is on, count this thread's time by function until it calls `end`."""
    if _is_profiling:
        _start_sampler(os.getpid(), count)
        _watched.add(threading.get_ident())


def end() -> bool:
    """Stop counting this thread's time, and return whether it was being counted."""
    was_counted = threading.get_ident() in _watched
    _watched.discard(threading.get_ident())
    return was_counted


@cache
def _start_sampler(pid: int, count: Callable[[str, int], None]) -> None:
    def sample() -> None:
        last = time.perf_counter_ns()
        while not sampler.stopping.wait(_every_s):
            # A call that holds the GIL delays the sample, and so is charged its whole time.
            elapsed, last = time.perf_counter_ns() - last, time.perf_counter_ns()
            for code in _running_code():
                file = "/".join(PurePath(code.co_filename).parts[-2:])
                count(f"{_PREFIX}{code.co_name} ({file}:{code.co_firstlineno})", elapsed)

    _watched.clear()
    sampler = StoppableThread("harness-profile", sample)
    sampler.start()


def _running_code() -> list[CodeType]:
    """Return the code that each watched thread is in. Its frame would keep its tensors alive."""
    codes = [frame.f_code for thread, frame in sys._current_frames().items() if thread in _watched]
    return [code for code in codes if not code.co_filename.startswith(_MEASURING_FOLDERS)]


def hottest(amounts: Mapping[str, int]) -> list[dict[str, Any]]:
    """Return the functions with the most self time, which includes compiled code."""
    times = {
        key.removeprefix(_PREFIX): ns for key, ns in amounts.items() if key.startswith(_PREFIX)
    }
    ranked = sorted(times, key=times.__getitem__, reverse=True)[:_LISTED]
    return [{"function": name, "share": times[name] / sum(times.values())} for name in ranked]
