"""A parallel map over files, in threads or forked processes, which names a file that stalls."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from multiprocessing.pool import Pool, ThreadPool
from typing import Any, TypeVar

from harness.storage.s3_path import S3Path
from harness.system.errors import InputError
from harness.system.resources import SINGLE_THREADED, limit_threads, usable_cores

T = TypeVar("T")
R = TypeVar("R")

STALL_S = 600
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_work: Any = None  # set in each forked worker


def in_parallel(
    work: Callable[[T], R],
    items: Sequence[T],
    name: Callable[[T], str],
    holds_gil: bool = False,
    near: object = None,
    stall_s: float | None = None,
) -> Generator[R, None, None]:
    """Yield `work(item)` for each item, in order. If one stalls, raise an error with its `name`.

    Threads outnumber the cores in order to hide latency. If `near`, a location among the items, is
    in S3, there are `data.concurrency` of them.

    Work that `holds_gil` runs in forked processes where forking is safe. Spawning is no option,
    because a library can't spawn from a script that has no main guard.
    """
    stall_s = stall_s or STALL_S
    near = getattr(near, "base", near)  # the real folder of a ContainerPath
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    forking = holds_gil and may_fork and len(items) > 1
    if forking:
        pool = _forked_pool(work, min(len(items), usable_cores()))
    elif isinstance(near, S3Path):
        pool = ThreadPool(near.access.concurrency)
    else:
        pool = ThreadPool(min(32, 2 * usable_cores()))
    with pool:
        results = pool.imap(_call_work if forking else work, items)
        for item in items:
            try:
                yield results.next(stall_s)
            except multiprocessing.TimeoutError:
                raise InputError(
                    f"{name(item)}: no answer in {stall_s:.0f} s. "
                    "Check that its storage responds, or remove it."
                ) from None


def _forked_pool(work: Any, workers: int) -> Pool:
    # The pool may be ended while a worker still starts, and so still has our signal handlers.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        return multiprocessing.get_context("fork").Pool(workers, _start_worker, (work,))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_worker(work: Any) -> None:
    """Set up a forked worker. It inherits `work`, which therefore need not be picklable."""
    global _work
    _work = work
    # The workers fill the cores, and a thread pool that was used before a fork may hang after it.
    os.environ.update(SINGLE_THREADED)
    limit_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call_work(item: Any) -> Any:
    return _work(item)
