"""Background threads that end before Python does.

Python ends a daemon thread that is still running at exit when it next asks for the GIL. If the
thread is inside torch or DALI then, even just to free a tensor, the whole process aborts.
"""

import atexit
import threading
import time
from collections.abc import Callable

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


def _stop_all() -> None:
    threads = [each for each in threading.enumerate() if isinstance(each, StoppableThread)]
    for thread in threads:
        thread.stopping.set()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threads:
        if thread is not threading.current_thread():  # as it is in a worker that it forked
            thread.join(deadline - time.monotonic())
