"""Profiles a loader's code while it makes a batch.

What is seen travels among the batch's counters, under names that `observation` makes.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from multiprocessing import parent_process
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, Literal

from harness.system.stack_sampler import StackSampler
from harness.system.user_code import is_library

OBSERVED = "\1"  # starts the name of each counter that `observation` makes
Owner = Literal["user", "library", "harness"]

_VARIABLE = "HARNESS_PROFILE"
# The first looks come often, so that a short job gets enough. A long one pays almost nothing.
_FIRST_LOOKS, _FIRST_PERIOD_NS, _LATER_PERIOD_NS = 1200, 4 * 10**6, 80 * 10**6
_DENSE_NS = 2 * 10**6  # in a trial whose rate is not kept
_UNUSUAL_FACTOR, _UNUSUAL_NS = 3, 20 * 10**6  # of a batch's time, over the usual one
_MOST_FRAMES = 48
# The code that measures a loader, as opposed to the built-in loader, which is measured.
_PACKAGE = f"{PurePath(__file__).parents[1]}{os.sep}"
_MEASURING = tuple(f"{_PACKAGE}{name}{os.sep}" for name in ("adapters", "system", "tasks"))
_TIMER_FILE = os.path.join(_PACKAGE, "system", "cpu_timer.py")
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


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sampler: StackSampler | None = None
        self.usual = _UsualTime()
        self.looks = self.began_ns = 0


_thread = _Thread()
_LOOKS, _UNFAIR_LOOKS = observation("looks", True), observation("looks", False)


def look_less_often(factor: int) -> None:
    """Lengthen the time between looks, where other processes do the same work or have done it."""
    global _spacing
    _spacing = factor


def begin(root: FrameType) -> bool:
    """Sample what this thread calls from a frame, until `end`. Return whether it is sampled."""
    if _mode is None:
        return False
    sampler = _thread.sampler = _thread.sampler or StackSampler()
    if sampler.is_active:
        return False
    period_ns = _LATER_PERIOD_NS
    if _mode == "dense":
        period_ns = _DENSE_NS
    elif _thread.looks * _spacing < _FIRST_LOOKS:
        period_ns = min(period_ns, _FIRST_PERIOD_NS * max(1, _spacing // 2))
    _thread.began_ns = time.perf_counter_ns()
    sampler.begin(root, period_ns)
    return True


def end(count: Callable[[str, int], None], is_often_blocked: bool | None = None) -> None:
    """Stop sampling this thread, and count what was seen."""
    if (sampler := _thread.sampler) is None:  # the dataset has forked
        return
    looks, took_ns = sampler.end(), time.perf_counter_ns() - _thread.began_ns
    if is_often_blocked is not None:
        sampler.is_often_blocked = is_often_blocked
    if (batch := _thread.usual.kind_of(took_ns)) != "usual":
        count(f"{batch}_batches", 1)
        count(f"{batch}_ns", took_ns)
    if sampler.only_core and batch != "first":  # a worker's first batch may not be timed
        count(observation("pinned", *sampler.only_core), 1)
        sampler.only_core = None
    for places, transform, state, ns, picture in looks:
        count(_stack_key(places, transform, state, batch), ns)
        if picture:  # rounded, so that a dataset gives few sizes
            count(observation("decoding", *(round(side / 200) * 200 for side in picture)), ns)
    if looks:
        _thread.looks += len(looks)
        count(_LOOKS if sampler.is_fair else _UNFAIR_LOOKS, len(looks))


def set_paused(is_paused: bool) -> bool:
    """Pause or resume the sampling of this thread. Return whether it was paused."""
    if (sampler := _thread.sampler) is None:
        return False
    was_paused, sampler.is_paused = sampler.is_paused, is_paused
    return was_paused


@lru_cache(maxsize=1024)
def _stack_key(places: Any, transform: str | None, state: str, batch: str) -> str:
    # The sampling thread may have seen the signal handler at work.
    places = tuple(itertools.takewhile(lambda p: p[0].co_filename != _TIMER_FILE, places))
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
    global _thread
    if _thread.sampler:
        _thread.sampler.leave_to_parent()
    _thread = _Thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
