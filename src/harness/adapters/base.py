"""The interface through which tasks measure and audit any loader. It does not import torch.

Every adapter runs epochs and has traits. It may also have two optional parts: a `plan` if the
built-in loader runs it, and a `dataset` if the samples come from a user's code.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from harness.loading.plan import Ids, Integers
from harness.loading.record import BatchRecord, EpochCounts
from harness.loading.state import Position
from harness.system.notes import Notes


@dataclass
class LoaderTraits:
    """What is known of a loader from its settings and parts."""

    size: int | None = None  # samples in the data
    indices: Ids | None = None  # those that its sampler draws from, if not all
    is_builtin: bool = False  # the built-in loader runs it, on any workload or a user's dataset
    knows_order: bool = False  # its plan lists every rank's ids; sampler=native leaves that to DALI
    is_stream: bool = False  # its workers decide what to read
    is_endless: bool = False  # it is known to have no end, and so no epochs
    is_opaque: bool = False  # we can't see how it chooses and batches its samples
    shows_workers: bool = False  # probes watch its workers, even if it is opaque
    is_sharded: bool = False  # its sampler shares one dataset among the ranks
    # The model replica that this rank reads for, and the number of replicas if that is known.
    replica: tuple[int, int | None] | None = None
    has_start_offset: bool = False  # its sampler holds a position to resume from
    workers: int = 0
    shuffles: bool | None = None
    has_set_epoch: bool = False  # some part of it takes the epoch, and so likely shuffles
    sets_epoch: bool = False  # `epoch`, or a watched script, has called a `set_epoch` of the user's
    is_cycled: bool = False  # itertools.cycle replays its first epoch
    droppable: int = 0  # samples that drop_last may cost each rank
    pads_last_batch: bool = False  # with earlier samples, so that all ranks have a full one
    parts: tuple[str, ...] = ()  # if it joins several loaders: the `data.pick` of each
    # Why it may repeat or omit samples by design: it draws with replacement, gives each sample
    # several times for repeated augmentation, or fills the last batch of each group or of DALI.
    inexact_by: Literal["", "replacement", "repeats", "groups", "dali"] = ""

    # Only of the built-in loader.
    batch_size: int | None = None
    drop_last: bool = False
    packs: bool = False  # a slot of a batch holds several samples
    pieces: int | None = None  # of a stream, whose plan lists pieces in place of samples
    reads_with_dali: bool = False  # DALI's operators read or decode, and do not just carry arrays
    uses_nvdec: bool = False  # the GPU's video decoder


class RankPlan(NamedTuple):
    """One rank's order in one epoch, worked out without reading anything."""

    steps: Iterable[Ids]  # a stream's pieces count as one step
    costs: Integers | None = None  # by id; None if all samples cost the same


class LoaderPlan(Protocol):
    """What the built-in loader is to deliver, and its own account of how reading went."""

    def start_at(self, epoch: int, fraction: float) -> Position:
        """Jump to this fraction of an epoch if the order is known, and return the new position."""

    def ids(self, epoch: int, start: int) -> Iterator[Ids] | None:
        """Return the ids that this rank's batches must hold from step `start` on, if known."""

    def of_rank(self, rank: int, world_size: int, epoch: int) -> RankPlan:
        """Return the order of any rank of any job. It needs `knows_order`, but no open loader."""

    def resized_ids(self, epoch: int, step: int, world_size: int, batch_size: int) -> Ids | None:
        """Return the ids that a job of this other shape would deliver, resumed at this step."""

    def read_alone(self, record: BatchRecord, epoch: int, step: int) -> BatchRecord | None:
        """Make a built-in workload's batch again, reading each sample alone and with no backend."""

    def skipped(self) -> dict[str, str]:
        """Return the files and rows that were left out so far, and why."""

    def reading_warnings(self) -> dict[str, str]:
        """Return the warnings that reading has given so far, with the first file for each."""

    def failed_ids(self) -> set[int]:
        """Return the planned ids that could not be read, and so became padding."""

    def epoch_counts(self, epoch: int) -> EpochCounts:
        """Return how many samples an epoch owed and skipped, where the ids do not show it."""

    def summarise(self, delivered: Ids) -> Notes:
        """Return what to report, given the ids that all ranks delivered in the first epoch."""

    def untimed_stage_ms(self) -> dict[str, float]:
        """Measure a sample's time in the stages that no timer reaches. This ends the epoch."""


class WorkerSetup(NamedTuple):
    """What it takes to start other workers like a loader's own."""

    dataset: Any
    context: Any  # of multiprocessing, or None for the default
    worker_init_fn: Callable[[int], None] | None = None
    index_of: Callable[[int], int] = int  # gives the dataset's index for one in the logs


class UserDataset(Protocol):
    """Access to the dataset and sampler behind a user's loader."""

    def read_sample(self, index: int) -> Any:
        """Read one sample again, in this process. Only a map-style dataset can."""

    def worker_setup(self) -> WorkerSetup | None:
        """Return the dataset with its workers' settings, once the loader has run."""
        return None

    def sampler_indices(self, epoch: int) -> Iterator[Ids] | None:
        """Return each step's indices by drawing from the sampler, so don't also run the epoch."""
        return None

    def read_everything_in_one_worker(self) -> None:
        """Use at most one worker and keep the last batch, to show what the whole data holds."""
        return


class LoaderAdapter(ABC):
    """One loader on one rank.

    A wrapper shows its DataLoaders only by running, so `traits`, `notes` and `queue_depth` may
    change with the first batch.
    """

    traits: LoaderTraits
    notes: Notes  # only for display: logic reads the traits
    queue_depth: int  # batches that it may read ahead
    steps: int | None = None  # in an epoch, if that is certain
    stateful: Any = None  # the object that has its state_dict and load_state_dict
    plan: LoaderPlan | None = None
    dataset: UserDataset | None = None

    @abstractmethod
    def epoch(self, number: int) -> Generator[BatchRecord, None, None]:
        """Yield the batches of an epoch, each once it is complete on its device."""

    @abstractmethod
    def close(self) -> None:
        """Stop the loader's workers."""
