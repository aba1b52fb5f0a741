"""Background threads that end before Python does, and a safe look at another thread's stack.

Python ends a daemon thread that is still running at exit when it next asks for the GIL. If the
thread is inside torch or DALI then, even just to free a tensor, the whole process aborts.
"""

import atexit
import gc
import sys
import threading
import time
from collections.abc import Callable
from itertools import chain, compress, starmap
from types import FrameType
from typing import Any

_EXIT_WAIT_S = 10  # a thread that is stuck, as on a dead disk, must not keep the process alive


class StoppableThread(threading.Thread):
    """A daemon thread that is stopped at exit. Its `work` must return once `stopping` is set."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        super().__init__(target=work, name=name, daemon=True)
        self.stopping = threading.Event()

    def start(self) -> None:
        # The newest handler runs first, and so before those that take workers and pipelines away.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        super().start()


def frame_of(thread: int | None) -> FrameType | None:
    """Return the frame that a thread is in, or None if it has ended.

    Before Python 3.11.9, a garbage collection inside `sys._current_frames` can deadlock the
    process. So the collector is off meanwhile. One native call runs these lazy iterators, so that
    no other thread can find it off, or set it in between.
    """
    if sys.version_info >= (3, 11, 9):
        return sys._current_frames().get(thread or 0)
    results: list[Any] = []
    calls = [starmap(call, [()]) for call in (gc.isenabled, gc.disable, sys._current_frames)]
    results.extend(chain(*calls, starmap(gc.enable, compress([()], results))))
    frames: dict[int, FrameType] = results.pop(2)
    try:
        return frames.get(thread or 0)
    finally:
        frames.clear()  # it holds this very frame, and so would keep all the others alive


def _stop_all() -> None:
    threads = [each for each in threading.enumerate() if isinstance(each, StoppableThread)]
    for thread in threads:
        thread.stopping.set()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threads:
        if thread is not threading.current_thread():  # as it is in a worker that it forked
            thread.join(deadline - time.monotonic())
