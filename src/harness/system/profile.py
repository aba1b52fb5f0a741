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


def end() -> None:
    if _is_profiling:
        _watched.discard(threading.get_ident())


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
    return [frame.f_code for thread, frame in sys._current_frames().items() if thread in _watched]


def hottest(amounts: Mapping[str, int]) -> list[dict[str, Any]]:
    """Return the functions with the most self time, which includes compiled code."""
    times = {
        key.removeprefix(_PREFIX): ns for key, ns in amounts.items() if key.startswith(_PREFIX)
    }
    ranked = sorted(times, key=times.__getitem__, reverse=True)[:_LISTED]
    return [{"function": name, "share": times[name] / sum(times.values())} for name in ranked]
