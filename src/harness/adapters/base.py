"""What the meter and the audit need of a loader."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from harness.adapters.probe import Marks
from harness.loading.plan import Ids
from harness.loading.workload import Counters
from harness.system.notes import Notes


class BatchRecord(NamedTuple):
    batch: Any
    samples: int  # padding excluded
    counters: Counters
    slots: Ids | None = None  # the catalog's ids, with padding
    names: Any = None  # what the batch holds at `data.id_key`
    marks: Marks | None = None


@dataclass
class LoaderTraits:
    """What is known of a loader without running it."""

    size: int | None = None  # samples in the data
    members: Ids | None = None  # the indices that its sampler draws on, if not all
    ours: bool = False  # it is built in, or follows one of our plans
    is_stream: bool = False  # its workers decide what to read
    opaque: bool = False  # we can't look inside it
    workers: int = 0
    shuffles: bool | None = None
    takes_epoch: bool = False  # some part of it has a set_epoch, and so likely shuffles
    splits: bool = False  # a DistributedSampler shares one dataset among the ranks
    droppable: int = 0  # samples that drop_last may cost each rank
    leeway: Literal["", "replacement", "dali"] = ""  # a design that repeats or omits samples


class LoaderAdapter(Protocol):
    notes: Notes
    traits: LoaderTraits
    queue_depth: int  # batches that it may read ahead
    steps: int | None  # in an epoch, if that is certain
    stateful: Any  # what has its state_dict and load_state_dict, or None
    dataset: Any  # the user's, if an index can be looked up in it

    def epoch(self, number: int) -> Generator[BatchRecord, None, None]: ...

    def planned(self, epoch: int, start: int = 0) -> Iterator[Ids] | None:
        """Each step's ids or indices, if they can be told without reading anything."""

    def hidden_stage_ms(self) -> dict[str, float]:
        return {}

    def sample(self, key: int) -> Any:
        """From `dataset`."""
        return self.dataset[key]

    def close(self) -> None: ...
