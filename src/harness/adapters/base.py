"""The interface through which tasks measure and audit any loader."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from harness.loading.batchers.base import EpochCounts
from harness.loading.plan import Ids, Integers
from harness.loading.record import BatchRecord
from harness.loading.state import Position
from harness.system.notes import Notes


@dataclass
class LoaderTraits:
    """What is known of a loader from its settings and parts."""

    size: int | None = None  # samples in the data
    indices: Ids | None = None  # those that its sampler draws from, if not all
    is_builtin: bool = False  # the built-in loader runs it, on any workload or a user's dataset
    has_plan: bool = False  # `LoaderAdapter.plan_of` gives the order of every rank
    is_stream: bool = False  # its workers decide what to read
    is_endless: bool = False  # it is known to have no end, and so no epochs
    is_opaque: bool = False  # we can't see how it chooses and batches its samples
    shows_workers: bool = False  # probes watch its workers, even if it is opaque
    is_sharded: bool = False  # its sampler shares one dataset among the ranks
    workers: int = 0
    shuffles: bool | None = None
    has_set_epoch: bool = False  # some part of it takes the epoch, and so likely shuffles
    droppable: int = 0  # samples that drop_last may cost each rank
    pads_last_batch: bool = False  # with earlier samples, so that all ranks have a full one
    parts: tuple[str, ...] = ()  # if it joins several loaders: the `data.pick` of each
    # Why it may repeat or omit samples by design: it draws with replacement, or DALI fills a batch.
    inexact_by: Literal["", "replacement", "dali"] = ""

    # Only of the built-in loader.
    batch_size: int | None = None
    drop_last: bool = False
    packs: bool = False  # a slot of a batch holds several samples
    pieces: int | None = None  # of a stream, whose plan lists pieces in place of samples


class RankPlan(NamedTuple):
    """One rank's order in one epoch, worked out without reading anything."""

    steps: Iterable[Ids]  # a stream's pieces count as one step
    costs: Integers | None = None  # by id; None if all samples cost the same


class LoaderAdapter(ABC):
    """One loader on one rank.

    An adapter must give `epoch` and `close`. Each other method is something that only some
    loaders can do, and its default says that this one can't.
    """

    notes: Notes
    traits: LoaderTraits
    queue_depth: int  # batches that it may read ahead
    steps: int | None = None  # in an epoch, if that is certain
    stateful: Any = None  # the object that has its state_dict and load_state_dict

    @abstractmethod
    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        """Yield the batches of an epoch, each once it is complete on its device."""

    @abstractmethod
    def close(self) -> None:
        """Stop the loader's workers."""

    @property
    def sets_epoch(self) -> bool:
        """Whether `epoch` calls a `set_epoch` of the user's."""
        return False

    def complete_traits(self) -> LoaderTraits:
        """Return the traits, after reading a batch if the loader shows them only by running."""
        return self.traits

    def start_at(self, epoch: int, fraction: float) -> Position:
        """Jump to this fraction of the way through an epoch, and return where it now stands."""
        return Position()

    def planned_ids(self, epoch: int, start: int) -> Iterator[Ids] | None:
        """Return the ids that this rank's batches must hold, from step `start` on."""
        return None

    def plan_of(self, rank: int, world_size: int, epoch: int) -> RankPlan | None:
        """Return the order of any rank in a job of any size. This works after `close` too."""
        return None

    def sampler_indices(self, epoch: int) -> Iterator[Ids] | None:
        """Return each step's indices by drawing from the sampler, so don't also run the epoch."""
        return None

    def read_sample(self, index: int) -> Any:
        """Read one sample of a user's map-style dataset again, in this process."""
        raise LookupError("This loader has no dataset that can be read by index.")

    def resized_ids(self, epoch: int, step: int, world_size: int, batch_size: int) -> Ids | None:
        """Return the ids that a job of this other shape would deliver, resumed at this step."""
        return None

    def read_alone(self, record: BatchRecord, epoch: int, step: int) -> BatchRecord | None:
        """Make a built-in workload's batch again, reading each sample alone and with no backend."""
        return None

    def read_everything_in_one_worker(self) -> None:
        """Use at most one worker and keep the last batch, to show what the whole data holds."""
        return

    def skipped(self) -> dict[str, str]:
        """Return the files and rows that were left out so far, and why."""
        return {}

    def reading_warnings(self) -> dict[str, str]:
        """Return the warnings that reading has given so far, with the first file for each."""
        return {}

    def failed_ids(self) -> set[int]:
        """Return the planned ids that could not be read, and so became padding."""
        return set()

    def epoch_counts(self, epoch: int) -> EpochCounts:
        return EpochCounts()

    def summarise(self, delivered: Ids) -> Notes:
        """Return what to report, given the ids that all ranks delivered in the first epoch."""
        return Notes()

    def untimed_stage_ms(self) -> dict[str, float]:
        """Measure a sample's time in the stages that no timer reaches. This ends the epoch."""
        return {}
