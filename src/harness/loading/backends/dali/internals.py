"""The backends' uses of DALI's private attributes, which any release of DALI may change."""

import ctypes
import weakref
from typing import Any


def stop_pipeline(pipeline: Any) -> None:
    """Stop a pipeline that has a parallel `external_source`, and its worker processes.

    DALI has no public way to do so, short of garbage collection.
    """
    pipeline._py_pool.close()
    pipeline._shutdown()


def abandon_pipeline(pipeline: Any) -> None:
    """Keep a pipeline that can't be stopped from being shut down, now or when Python exits."""
    pipeline._shutdown = lambda: None
    type(pipeline)._pipes.discard(weakref.ref(pipeline))  # DALI's exit handler wants none left
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))  # so that it is never destroyed


def worker_pids(pipeline: Any) -> list[int]:
    """Return the processes that run a pipeline's parallel `external_source`."""
    return list(pipeline._py_pool.pids())


def pipeline_and_reader(iterator: Any) -> tuple[Any, str | None]:
    """Return the first pipeline of one of DALI's iterators, and the name of its reader."""
    return iterator._pipes[0], iterator._reader_name


def needs_reset(iterator: Any) -> bool:
    """Say whether one of DALI's iterators must be reset by hand between epochs."""
    return bool(iterator._auto_reset == "no")
