"""The backends' uses of DALI's private attributes, which any release of DALI may change."""

from typing import Any


def stop_pipeline(pipeline: Any) -> None:
    """Stop a pipeline that has a parallel `external_source`, and its worker processes.

    DALI has no public way to do so, short of garbage collection.
    """
    pipeline._py_pool.close()
    pipeline._shutdown()


def pipeline_and_reader(iterator: Any) -> tuple[Any, str | None]:
    """Return the first pipeline of one of DALI's iterators, and the name of its reader."""
    return iterator._pipes[0], iterator._reader_name


def needs_reset(iterator: Any) -> bool:
    """Say whether one of DALI's iterators must be reset by hand between epochs."""
    return bool(iterator._auto_reset == "no")
