"""The inspectors that each probe runs."""

from harness.adapters.field_inspectors import value_inspectors
from harness.adapters.inspection import Inspector
from harness.adapters.random_transforms import RepeatInspector
from harness.adapters.state_inspectors import (
    MemoryInspector,
    SharedFileInspector,
    StoredDataInspector,
)


def new_inspectors(is_quick: bool) -> list[Inspector]:
    """Return a fresh set. `is_quick` is for a watched job, in which they share a small budget."""
    return [
        *value_inspectors(is_quick),
        StoredDataInspector(),
        MemoryInspector(),
        RepeatInspector(),
        SharedFileInspector(),  # last, so that it does not trace the others
    ]
