"""Times the training step with the loader stopped, to see how much the loader slows it.

A loader can hold a step up without ever making it wait for a batch: its threads take the GIL, its
workers take the cores, and a collective in the step waits for another rank's data. The step's
time in the window includes all that, so a step that is held up would look well fed.
"""

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from harness.system.errors import HarnessError

_LEAST_CALLS, _LEAST_S = 8, 0.5
_MOST_CALLS, _MOST_S = 1000, 5
_BRIEF_SLEEP_S = 0.001


def copy_of(batch: Any) -> Any:
    """Return a copy that outlives the loader and that a step may change, or None if it has none."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # a user's batch may hold anything
        return None


def time_step_alone(
    step: Callable[[Any], None], batch: Any, meet: Callable[[bool], bool]
) -> list[float]:
    """Return the seconds of several calls of the step, or nothing if it can't be called again.

    `meet` is the meter's. Through it all ranks make the same number of calls, since the step may
    use collectives.
    """
    if meet(batch is None):
        return []
    seconds: list[float] = []
    began = time.perf_counter()
    while True:
        fresh_batch = copy_of(batch)
        elapsed = time.perf_counter() - began
        has_enough = len(seconds) >= _LEAST_CALLS and elapsed >= _LEAST_S
        if meet(has_enough or len(seconds) >= _MOST_CALLS or elapsed >= _MOST_S):
            return seconds
        called, has_failed = time.perf_counter(), False
        try:
            step(fresh_batch)
        except HarnessError:  # such as a learning-rate schedule that ends with the epoch
            has_failed = True
        seconds.append(time.perf_counter() - called)
        if meet(has_failed):
            return []


def time_sleep_alone(step_s: float) -> list[float]:
    """Return how long the sleep of `measure.step_ms` takes. A brief one ends just as late."""
    seconds = []
    for _ in range(2 * _LEAST_CALLS):
        began = time.perf_counter()
        time.sleep(_BRIEF_SLEEP_S)
        seconds.append(step_s + time.perf_counter() - began - _BRIEF_SLEEP_S)
    return seconds


def step_slowdown(in_window_s: Sequence[float], alone_s: Sequence[float]) -> float | None:
    """Return the step's mean time in the window over that alone, or None if either is unknown.

    It is 1 unless the gap exceeds two standard errors, so that noise is not blamed on the loader.
    """
    if not in_window_s or not alone_s:
        return None
    in_window, alone = statistics.fmean(in_window_s), statistics.fmean(alone_s)
    error = statistics.stdev(alone_s) / math.sqrt(len(alone_s)) if len(alone_s) > 1 else 0
    return in_window / alone if in_window > alone + 2 * error else 1
