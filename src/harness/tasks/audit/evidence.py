"""All that an audit has observed of a loader. gather/ produces it, and checks/ reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from harness.adapters.base import LoaderTraits
from harness.tasks.audit.coverage import Coverage, count_coverage
from harness.tasks.audit.epoch_log import EpochLog, Epochs
from harness.tasks.audit.expected import ExpectedSamples

# The ways in which a loader is resumed, in the order that they are tried, and how messages say it.
RESUME_SCENARIOS = {
    "mid_epoch": "in mid-epoch",
    "boundary": "between epochs",
    "last_batch": "after an epoch's last batch",
    "twice": "twice running",
    "new_process": "in a new process",
}


class Divergence(NamedTuple):
    """How a resumed loader departed from the one that was never interrupted."""

    what: str  # completes "Resumed in mid-epoch, it ..."
    samples: int = 0  # that were lost or repeated
    examples: Sequence[str] = ()
    fails: bool = True
    needs_stable_keys: bool = True  # false if the number of samples alone shows it


class ResumeOutcome(NamedTuple):
    """What came of resuming one rank's loader in one of the `RESUME_SCENARIOS`."""

    scenario: str
    rank: int
    seconds: float  # from loading the state to the first batch
    divergence: Divergence | None = None


class Swaps(NamedTuple):
    """The indices that a dataset answered with another index's sample."""

    indices: Sequence[int] = ()
    may_be_more: bool = False  # not every suspect was examined
    doubt: str | None = None  # why an audit without findings is not yet a pass
    warning: str | None = None  # why swaps could not be looked for


class BackendDifferences(NamedTuple):
    """Where the batches of two backends differed during one epoch."""

    names: tuple[str, str]
    places: Sequence[str]  # one phrase for each difference
    steps: int  # that were compared
    ended: bool = True
    greatest_pixel_gap: float | None = None  # as a share of the range; None without pictures
    contact_sheet: bytes | None = None  # a PNG of the pictures that differ most


@dataclass(frozen=True)
class Evidence:
    """What the checks judge. Only the logs, the traits and the expected samples are required."""

    epochs: Epochs  # one or two, each with a log for every rank
    traits: LoaderTraits
    expected: ExpectedSamples
    is_complete: bool = True  # false if time ran out before all of it was gathered

    plan: "Evidence | None" = None  # the same epochs, as the built-in loader's sampler plans them
    swaps: Swaps = field(default_factory=Swaps)
    resumes: Sequence[ResumeOutcome] = ()
    backends: BackendDifferences | None = None

    @property
    def logs(self) -> Sequence[EpochLog]:
        """Every rank's log of the first epoch."""
        return self.epochs[0]

    @cached_property
    def coverage(self) -> Coverage:
        """The first epoch's counts. They take a sort of all keys, so the checks share them."""
        return count_coverage(self.logs, self.traits, self.expected)

    @property
    def doubts(self) -> list[str]:
        """The reasons why a fault could have gone unseen."""
        return [doubt for doubt in (self.expected.doubt, self.swaps.doubt) if doubt]
