"""Letting the exceptions of a script's signal handlers through our own `except` clauses.

Python runs a handler between any two instructions of the main thread. So its exception, such as a
time-out or a notice of preemption, can surface in our hooks, where it looks like a fault of ours.
"""

import inspect
import signal
import traceback
from contextlib import suppress
from itertools import pairwise
from types import FrameType, TracebackType
from typing import Any


def is_from_signal_handler(error: BaseException) -> bool:
    """Say whether a signal handler raised this exception."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Each test alone would miss a handler: one may uninstall itself, another delete its arguments.
    installed = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
    return any(
        frame.f_code in installed or _was_given(frame, caller) for caller, frame in pairwise(frames)
    )


def _code_of(handler: Any) -> Any:
    function = getattr(handler, "func", handler)  # inside a `partial`
    if callable(function) and not inspect.isroutine(function):
        function = type(function).__call__
    return getattr(function, "__code__", None)


def _was_given(frame: FrameType, caller: FrameType) -> bool:
    """Say whether a call has its caller's frame for an argument, as a signal handler does."""
    names, starred, _, values = inspect.getargvalues(frame)
    rest = values.get(starred or "")
    arguments = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
    return any(argument is caller for argument in arguments)


class suppress_ours(suppress):
    """Like `contextlib.suppress`, except that a signal handler's exception passes."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if error is None or is_from_signal_handler(error):
            return False
        return super().__exit__(kind, error, trace)
