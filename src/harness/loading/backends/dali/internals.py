"""The backends' uses of DALI's private attributes, which any release of DALI may change."""

from typing import Any


def stop_pipeline(pipeline: Any) -> None:
    """Stop a pipeline that has a parallel `external_source`, and its worker processes.

    DALI has no public way to do so, short of garbage collection.
    """
    pipeline._py_pool.close()
    pipeline._shutdown()
