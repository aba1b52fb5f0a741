"""All that an audit has observed of a loader. gather/ produces it, and checks/ reads it."""

from collections.abc import Mapping, Sequence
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
RESIZED_SCENARIO = {"resized": "on another world size and batch size"}  # only the built-in loader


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
    caught: str | None = None  # an exception that the dataset caught for one of them, and where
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


class FieldDifference(NamedTuple):
    """How one field differs between the samples of two loaders."""

    samples: int  # in which it differs
    example: str  # such as "at index 7, it is 3 against 4"
    greatest_gap: float | None  # between two of its numbers


class LoaderDifferences(NamedTuple):
    """How the samples of two versions of a user's loader differed during one epoch."""

    names: tuple[str, str]
    steps: int  # of the first loader
    compared: int  # pairs of samples
    matched_by: str  # "id", "index" or "content"
    fields: Mapping[str, FieldDifference]
    unmatched: tuple[int, int]  # samples that only the first delivered, and only the second
    examples: Sequence[str]  # of those
    uncompared: Sequence[str]  # fields that are random, or that can't be split into samples
    ended: bool

    def without_random(self, control: "LoaderDifferences") -> "LoaderDifferences":
        """Set aside what also differs in a `control`, which compares the first with itself."""
        if not control.compared and self.matched_by == "content":
            return self._replace(compared=0, fields={}, unmatched=(0, 0))
        random = self.fields.keys() & control.fields.keys()
        fields = {name: field for name, field in self.fields.items() if name not in random}
        return self._replace(fields=fields, uncompared=sorted({*self.uncompared, *random}))

    @property
    def doubt(self) -> str | None:
        if not self.compared and not any(self.unmatched):
            return (
                "No sample of one loader could be matched with one of the other. Set data.id_key "
                "to where a batch holds its ids."
            )
        if self.uncompared:
            return (
                f"These fields were not compared: {', '.join(self.uncompared)[:200]}. They are "
                "random in a way that a seed does not fix, or have no entry for each sample."
            )
        return None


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
    misread: Sequence[str] = ()  # where built-in samples differ from the same ones read alone
    backends: BackendDifferences | None = None
    other_loader: LoaderDifferences | None = None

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
        parts = self.expected, self.swaps, self.other_loader
        return [part.doubt for part in parts if part and part.doubt]
