"""Every use of a private part of accelerate or `datasets`."""

import sys
from collections.abc import Iterator
from typing import Any


def forget_accelerates_ranks() -> None:
    """Make the next Accelerator ask for its rank afresh.

    accelerate keeps the answer for the life of the process, but an audit opens the loader again
    as the only rank of a job.
    """
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def stream_shuffles(stream: Any) -> bool:
    return any("Shuffled" in type(step).__name__ for step in _steps_of(stream))


def stream_is_batched(stream: Any) -> bool:
    """Say whether `IterableDataset.batch` is among the steps of a stream."""
    for step in _steps_of(stream):
        function: Any = getattr(step, "function", None)
        function = getattr(function, "func", function)  # inside a `partial`
        is_librarys = getattr(function, "__module__", "").startswith("datasets.")
        if is_librarys and function.__name__.lstrip("_").startswith("batch"):
            return True
    return False


def _steps_of(stream: Any) -> Iterator[Any]:
    """Yield the steps of a stream, the last one first. Any other object has none."""
    step = getattr(stream, "_ex_iterable", None)
    while step is not None:
        yield step
        step = getattr(step, "ex_iterable", None)
