"""The contents of result.json, the only link between measuring a run and showing or judging it."""

import json
import traceback
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from harness.results.details import Details, WatchedLoader
from harness.storage.atomic import replacing
from harness.storage.outputs import require_replaceable
from harness.system.errors import EXIT_FAILED, EXIT_INTERRUPTED, HarnessError
from harness.system.notes import Notes

SCHEMA = 1
RESULT_FILE = "result.json"


class _Model(BaseModel):
    # Later releases may add keys without a new schema, so unknown ones are kept.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, populate_by_name=True)


class Interval(_Model):
    """A mean and its 95% interval. One repeat has no interval."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None


class Metrics(_Model):
    """The headline figures of a run, over all its repeats. One that does not apply is null."""

    samples_per_s: Interval = Field(default_factory=Interval)  # all ranks, padding excluded
    init_s: float | None = None  # opening the loader and starting its workers
    first_batch_s: float | None = None  # from asking for the first batch to having it
    epoch_s: float | None = None  # null unless whole epochs were timed
    wait_p50_ms: float | None = None  # the time that the consumer waits for a batch
    wait_p99_ms: float | None = None
    cpu_ms_per_sample: float | None = None  # user and system time of ranks and workers
    peak_pss_mb: float | None = None  # of ranks and workers, shared memory included
    peak_gpu_mb: float | None = None
    utilization: float | None = None  # the step's time alone over total time; null without a step
    idle_share: float | None = None  # 1 − mean cost / mean of each step's greatest, over ranks
    tokens_per_s: float | None = None  # padding excluded
    padding_share: float | None = None  # of the positions in sequences of unequal length
    mb_per_s: float | None = None  # of images' files, or of what was fetched from a server
    requests_per_sample: float | None = None  # this and the next two need the built-in S3 client
    retries: int | None = None  # in all the timed windows
    fetched_over_used: float | None = None  # bytes
    characters_per_s: float | None = None  # counting only those that are targets
    label_0_share: float | None = None  # of samples, those that say "input ends"


Verdict = Literal["pass", "fail", "partial", "unchecked"]

# Each kind of finding, with what its check looks at, as a summary says it.
FINDING_KINDS = {
    "missing": "lost samples",
    "duplicated": "repeated samples",
    "uneven_steps": "the ranks' numbers of steps",
    "off_plan": "the sampler's plan",
    "resume_mismatch": "resuming",
    "backend_mismatch": "the other backend",
    "samples_differ": "the other loader",
    "same_order_every_epoch": "a second epoch's order",
    "poor_shuffle": "the quality of the shuffle",
    "same_random_across_workers": "the workers' random numbers",
    "idle_workers": "idle workers",
    "memory_growth": "the workers' memory",
    "split_overlap": "overlap with validation",
    "random_validation": "randomness in validation",
    "not_finite": "NaN and infinity",
    "value_range": "the range of values",
    "bad_labels": "labels",
    "wasted_padding": "padding",
    "wrong_sample": "that each index gives its own sample",
    "stale_epoch": "that workers see a new epoch",
    "replayed_batches": "replayed batches",
}


class Finding(_Model):
    """One fault that an audit found."""

    kind: str
    message: str  # complete in itself; the fields below repeat its parts for programs
    severity: Literal["failure", "warning"] = "failure"
    count: int | None = None
    examples: list[str] = []
    ranks: list[int] = []
    workers: list[int] = []
    fix: str | None = None
    accepted: bool = False  # `audit.accept` names its kind, so it fails nothing


class Audit(_Model):
    """The verdict on what a loader delivered. Counts are of samples, in the first epoch."""

    verdict: Verdict = "unchecked"
    verdict_without_findings: Verdict = Field(default="unchecked", exclude=True, repr=False)
    expected: int | None = None
    delivered: int | None = None
    missing: int | None = None
    duplicated: int | None = None
    padded: int | None = None
    skipped: int | None = None
    findings: list[Finding] = []
    not_checked: list[str] = []  # the kinds of finding that could not have shown


class RankFigures(_Model):
    """The figures of one rank in one trial. Counts and durations are of the timed window."""

    rank: int
    host: str
    device: str
    cores: int
    init_s: float
    first_batch_s: float
    samples: int
    seconds: float
    wait_s: float  # waiting for its batches
    step_s: float  # in the training step
    meet_s: float  # waiting for other ranks
    cpu_s: float  # CPU time, without that of the training step
    step_slowdown: float | None = None  # the step's time here, over that with the loader stopped
    lost_cpu_s: float | None = None  # waiting for cores that other programs had
    work_ms: float | None = None  # of its workers, for each sample that they read
    blocked_ms: float | None = None  # the part of that in which they waited, as for storage
    peak_pss_mb: float | None = None
    peak_gpu_mb: float | None = None
    # Its sampled stacks and the like, for `evidence.profile`. They are not stored.
    observed: dict[str, int] = Field(default={}, exclude=True, repr=False)


class RankWaits(_Model):
    """The share of each slice of a timeline in which a rank waited for data.

    In a large job, one row stands for several ranks, and holds their greatest share.
    """

    first_rank: int
    last_rank: int
    shares: list[float]


class Timeline(_Model):
    """The timed window in slices: when each ends, its rate, and the slowest rank's mean wait."""

    seconds: list[float] = []
    samples_per_s: list[float] = []
    wait_ms: list[float] = []
    rank_waits: list[RankWaits] = []  # empty for one rank


class Trial(_Model):
    """The figures of one repeat, which ran in fresh processes."""

    repeat: int
    round: int | None = None  # if it took turns with other settings, whose trials have it too
    samples: int
    seconds: float
    samples_per_s: float
    steps: int
    warmup_steps: int
    queue_depth: int  # batches that the loader may read ahead
    epochs: int  # whole epochs' worth of steps in the window; 0 if it is part of one
    turnover_s: float | None  # the mean wait for a later epoch's first batch
    starting_s: float = 0  # of the window, spent waiting for the first batches of epochs
    wait_p50_ms: float
    wait_p99_ms: float
    utilization: float | None
    resident_share: float | None = None  # of the data in the page cache, before the trial
    idle_share: float | None = None
    amounts: dict[str, int] = {}  # totals of what the workload counts, such as `tokens`
    dali_stage_ms: dict[str, float] = {}  # for a sample, from shortened pipelines
    audit: Audit
    timeline: Timeline
    ranks: list[RankFigures]


class Result(_Model):
    """Everything that one run measured, or why it failed."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    # "running" is a watched job's until it ends, and stays if the harness is killed with it.
    status: Literal["ok", "running", "failed", "timeout", "unsupported"] = "ok"
    error: str | None = None
    exit_code: int = 0
    started: str = Field(
        default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds")
    )
    overrides: list[str] = []  # the command's arguments
    cwd: str | None = None  # the folder that it was typed in, where relative paths start
    config: dict[str, Any] = {}
    env: dict[str, Any] = {}
    metrics: Metrics = Field(default_factory=Metrics)
    trials: list[Trial] = []
    audit: Audit = Field(default_factory=Audit)
    warnings: list[str] = []
    details: Details = Field(default_factory=Details)

    @property
    def world_size(self) -> int:
        """The number of ranks. A run that failed before it knew counts as one."""
        size = self.env.get("world_size")
        return size if isinstance(size, int) else 1

    @property
    def main_loader(self) -> WatchedLoader | None:
        """The loader whose figures a watched run reports, or None for any other run."""
        watch = self.details.watch
        return next(each for each in watch.loaders if each.number == watch.main) if watch else None

    def add(self, notes: Notes) -> None:
        """Validate the notes' details and merge them in, with any warnings that are new."""
        self.details = self.details.merged(notes.details)
        self.warnings = list(dict.fromkeys(self.warnings + notes.warnings))

    def fail(self, error: BaseException) -> None:
        """Set the status, exit code and message that this error stands for."""
        if isinstance(error, HarnessError):
            self.status, self.exit_code, self.error = error.status, error.exit_code, str(error)
            self.details = self.details.merged(error.details)
        elif isinstance(error, KeyboardInterrupt):
            self.status, self.exit_code = "failed", EXIT_INTERRUPTED
            self.error = str(error) or "Interrupted by Ctrl-C."
        else:
            self.status, self.exit_code = "failed", EXIT_FAILED
            self.error = f"{type(error).__name__}: {error}"
            self.details.traceback = "".join(traceback.format_exception(error))

    def write(self, folder: Path) -> None:
        """Write result.json into the folder, so that a reader never sees half of it."""
        text = json.dumps(self.model_dump(by_alias=True), indent=1, ensure_ascii=False)
        require_replaceable(folder / RESULT_FILE, "Move it, or choose another output folder.")
        with replacing(folder / RESULT_FILE) as draft:
            # A file name that is not UTF-8 holds surrogates, which this turns into JSON escapes.
            draft.write_text(text + "\n", "utf-8", errors="backslashreplace")
