"""How a check looks at batches where they are made, and sends what it saw to the judge.

Each probe has its own inspectors, in the process that makes the batches. They run during an audit,
and in a watched job's first epochs. An inspector must never change a sample, draw from the job's
random generators, or read a tensor that is on a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

# The kinds of report on what batches hold, and a value that their readers must know.
FIELDS, LABELS, NOT_FINITE, PICTURES = "fields", "labels", "not_finite", "pictures"
NOT_FINITE_LEVEL = 255  # in a thumbnail


class MadeBatch(NamedTuple):
    """A batch that has just been made, with what went into it."""

    batch: Any
    samples: list[Any] | None  # as the collate function got them, if it got a list
    indices: list[int] | None  # from the sampler
    dataset: Any  # this process's own copy
    number: int  # of the batches that this probe has seen, from 1
    # Gives the CPU time that all inspectors may still take. It is infinite in an audit.
    spare_ns: Callable[[], float]


class Inspector(ABC):
    kind: ClassVar[str]  # its reports are filed under this, in `EpochLog.reports`
    looks_before: ClassVar[bool] = False  # it also needs `before_batch`

    @abstractmethod
    def is_due(self, number: int) -> bool:
        """Say whether to inspect the batch of this number. It is asked for every batch."""

    def before_batch(
        self, dataset: Any, indices: list[int] | None, spare_ns: Callable[[], float]
    ) -> None:
        """Look at the dataset before it makes a batch that is due."""
        return

    @abstractmethod
    def inspect(self, made: MadeBatch) -> Any:
        """Return a small report that JSON can hold, or None. Only an epoch's first are kept."""
