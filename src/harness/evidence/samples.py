"""What a task saw of a loader's samples, and what it could not see.

Bench, audit and watch each fill in the part of `SampleEvidence` that they observed.
verdicts/judge.py draws all conclusions from it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.adapters.base import LoaderTraits
from harness.adapters.reports import WrongSamples
from harness.evidence.epoch_log import Column, EpochLog, Epochs, all_whole
from harness.evidence.splits import SplitPair
from harness.loading.plan import Ids

# The ways in which a loader is resumed, in the order that they are tried, and how messages say it.
RESUME_SCENARIOS = {
    "mid_epoch": "in mid-epoch",
    "boundary": "between epochs",
    "last_batch": "after an epoch's last batch",
    "twice": "twice running",
    "new_process": "in a new process",
}
RESIZED_SCENARIO = {"resized": "on another world size and batch size"}  # only the built-in loader
LEAST_RESTARTS = 10  # fewer are only looks at the data


class Restarts(NamedTuple):
    """How a loop made a new iterator of its loader for step after step."""

    total: int
    same: int  # of them began with the same samples as the iterator before
    changed: int  # began with others; for the rest, that is not known
    indices: Sequence[int] = ()  # the first few of the last one


class RankDataset(NamedTuple):
    """What one rank knows of the map-style dataset that it reads."""

    size: int | None
    indices: Ids | None = None  # those that its sampler draws from, if not all
    is_subset: bool = False  # it is a torch Subset
    # The content hashes of a few samples, by index, which every rank read under the same seeds.
    seeded_hashes: Mapping[int, int] = {}


class SingleRankPass(NamedTuple):
    """The same loader, opened as the only rank of a job.

    The *reference pass* is an epoch of it with at most one worker. Nothing is split there, so
    nothing can be lost or repeated by splitting.
    """

    traits: LoaderTraits | None = None
    reference: EpochLog | None = None
    obstacle: str | None = None  # a sentence on why the loader could not be run that way


class SkippedCheck(NamedTuple):
    """A check that a task would have made, but could not."""

    name: str  # as `details.unchecked` lists it
    why: str  # a sentence for the user
    is_needed: bool = False  # the audit can't pass without it, as when the user asked for it


class Resumed(NamedTuple):
    """What a new loader delivered after it had loaded a checkpoint."""

    keys: Column  # of the rest of the checkpoint's epoch
    ended: bool  # that epoch ran to its end
    next_first_keys: Ids | None  # of the epoch after it, if it ended
    seconds: float  # from loading the state to the first batch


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
                "random in a way that a seed does not fix, have no entry for each sample, or are "
                "objects whose content can't be seen."
            )
        return None


@dataclass(frozen=True)
class SampleEvidence:
    """What was seen of one loader's samples on all ranks. Only logs and traits are required."""

    epochs: Epochs  # one or two, each with a log for every rank that was seen
    traits: LoaderTraits  # as one rank sees them
    is_complete: bool = True  # false if more time would have shown more

    is_training: bool = True  # an evaluation may keep its order, and read everything on every rank
    is_watched: bool = False  # a script's own loop ran the loader, so no option of ours affects it
    saw_all_ranks: bool = True  # of those that read
    world_size: int | None = None  # if some ranks may have no log
    skipped_checks: Sequence[SkippedCheck] = ()
    name: str = "the loader"  # as another loader's findings call it
    training: "SampleEvidence | None" = None  # of the loader that this one is the validation for
    splits: Sequence[SplitPair] = ()  # in each pair, this loader is one of the two

    # These show what an epoch should hold.
    due: int | None = None  # samples, if the settings call for fewer than the data has
    datasets: Sequence[RankDataset] = ()  # by rank
    single_rank: SingleRankPass = field(default_factory=SingleRankPass)

    plan: "SampleEvidence | None" = None  # the same epochs, as the built-in sampler plans them
    restarts: Restarts | None = None
    swaps: Swaps = field(default_factory=Swaps)
    wrong_samples: WrongSamples | None = None
    resumes: Sequence[ResumeOutcome] = ()
    misread: Sequence[str] = ()  # where built-in samples differ from the same ones read alone
    backends: BackendDifferences | None = None
    other_loader: LoaderDifferences | None = None

    @property
    def logs(self) -> Sequence[EpochLog]:
        """Every rank's log of the first epoch."""
        return self.epochs[0]

    @property
    def saw_whole_epoch(self) -> bool:
        """Whether every sample of the first epoch is in the logs."""
        return self.saw_all_ranks and all_whole(self.logs)
