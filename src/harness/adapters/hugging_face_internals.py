"""Every use of a private part of accelerate or `datasets`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np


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


class TableBlock(NamedTuple):
    """Consecutive rows of a table, and where they are stored."""

    path: str | None  # of the Arrow file
    buffers: list[Any]  # arrays of bytes, if the rows are in memory. A slice keeps them whole.
    first: int  # the row of the file or the buffers at which the block begins
    rows: int


def is_table_dataset(dataset: Any) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and type(dataset) is module.Dataset


def table_rows(dataset: Any) -> Callable[[], Any] | None:
    """Return a function for the table's row at each index, if `select` or `shuffle` set them."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy


def table_blocks(dataset: Any, most: int) -> list[TableBlock]:
    """Return the blocks of a dataset's table, or none if they are too many or can't be placed."""
    blocks = []
    for table, *_ in getattr(dataset.data, "blocks", [[dataset.data]]):
        if path := getattr(table, "path", None):
            if any(name == "filter" for name, _, _ in table.replays):
                return []
            first = sum(arguments[0] for name, arguments, _ in table.replays if name == "slice")
            blocks.append(TableBlock(path, [], first, len(table)))
            continue
        for batch in table._batches[: most + 1]:
            buffers = [each for column in batch.columns for each in column.buffers() if each]
            arrays = [np.frombuffer(each, np.uint8) for each in buffers]
            blocks.append(TableBlock(None, arrays, batch.column(0).offset, len(batch)))
    return blocks if len(blocks) <= most else []
