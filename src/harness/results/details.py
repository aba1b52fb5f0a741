"""The `details` of a result: what only some tasks, loaders or workloads have to say.

Every field of `Details` is optional, and reads as None when nothing set it. A field that was never
set is left out of the JSON, while one that was set to None is written as null.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer
from pydantic_core import PydanticSerializationUnexpectedValue

Number = int | float  # a plain `float` would write a stored 1 back as 1.0
Pair = tuple[Number | None, Number | None]  # a figure before and after; null where it is not known
Switch = bool | int  # DataLoader takes any true or false value, and we record the user's

# The kinds of finding that `unchecked` lists if a loader's workers can't be seen.
WORKER_KINDS = ("idle_workers", "same_random_across_workers", "memory_growth")


class _Section(BaseModel):
    """A part of the details that writes only the keys that were set, unknown ones included."""

    model_config = ConfigDict(extra="allow", validate_assignment=True)

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        if not isinstance(self, _Section):  # pydantic 2.7 tries each member of a union this way
            raise PydanticSerializationUnexpectedValue("not a section")
        unset = type(self).model_fields.keys() - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in unset}


class SweepJob(_Section):
    """The place of a run in a `--multirun` sweep."""

    name: str  # the last two parts of the sweep's folder
    label: str  # the overrides that set this job apart from the others
    job_key: str | None = None  # equal for two jobs with the same settings, in any release
    former_defaults: dict[str, Any] = {}  # of the release that began it, which `resume=true` keeps
    # The rest is set only if the job took its repeats in turns with the others.
    most_repeats: int | None = None  # that it could be given
    looks: int = Field(default=1, ge=1)  # interim comparisons, which widen the intervals
    unfinished: bool = False  # the sweep was interrupted, and `resume=true` goes on with this job


class SourceRows(_Section):
    """The rows that one source of a mix was asked for, and those that arrived."""

    asked: int
    delivered: int


class CacheDetails(_Section):
    """The state of the page cache during the trials."""

    mode: str  # "cold" or "warm"
    resident_share: Number | None  # of the data, before a trial; null if it can't be measured
    verified: bool  # false if that share is unknown, or a network file system has a cache too


class LayoutDetails(_Section):
    """How the videos or images were stored: `data.layout`."""

    name: str
    bytes: int
    source_bytes: int
    build_s: Number  # that one node took to make the copy, whichever run it was made in
    psnr_db: Number | None  # against the source's frames at the stored size; null if lossless
    folder: str | None = None  # of the copy
    whole_bytes: int | None = None  # under `data.limit`: projected to all the data
    whole_build_s: Number | None = None


class Diagnosis(_Section):
    """The evidence for `Details.bottleneck`, and what to do about it."""

    evidence: str
    advice: str
    more_workers: bool | None = None  # whether the advice is to raise the number of workers
    stage_ms: dict[str, Number]  # for one sample; empty if the loader's workers can't be seen
    workers_busy: Number | None  # the share of their time; null if there are none to see
    cores_used: Number
    cores_per_gpu: Number | None  # that it would take to keep up with the training step


class Straggler(_Section):
    """The rank that waited longest for its data, and so kept the others waiting."""

    rank: int
    host: str
    wait_share: Number  # of the timed window
    others_wait_share: Number  # the mean over the other ranks


class BaselineVerdict(_Section):
    """How this run's rate compares with that of a stored result."""

    path: str
    samples_per_s: Number  # the baseline's
    ratio: Number  # this run's rate over the baseline's
    ratio_low: Number | None = None  # its 95% interval; null if both had one repeat
    ratio_high: Number | None = None
    verdict: str | None = None  # "slower", "faster", "same" or "undecided"
    slower: bool  # by more than noise and the tolerance allow, which fails the run


class TimeChange(_Section):
    """One line or transform in two watched runs. A run that does not list it has nulls."""

    names: tuple[str | None, str | None]  # of a line, as in "data.py:31"
    ms: Pair  # for one sample
    is_clear: bool = False  # too great for the noise of sampling
    function: str | None = None  # these two are of a line
    code: str | None = None


class FindingChange(_Section):
    """What became of a finding between two watched runs."""

    kind: str
    # "new", "stays" or "gone". If the run without it could not have shown it, a new one is only
    # "found", and one that went is "unchecked".
    state: str
    number: int  # in the findings of the later run, or of the earlier if only that has it
    loader: int | None  # null for the main one
    why: str | None  # that run could not have shown it


class Changes(_Section):
    """How a watched run differs from an earlier one, in its main loader and in its findings."""

    samples_per_s: Pair
    wait_share: Pair
    step_ms: Pair
    ratio: Number | None  # the later rate over the earlier; null if a run has none
    ratio_low: Number | None  # its likely range; null if a run was too short
    ratio_high: Number | None
    verdict: str  # "slower", "faster" or "undecided"
    loader_ratio: Number | None  # the part of the ratio that waiting explains, if that is known
    lines: list[TimeChange]  # the greatest change first; empty if a run has no lines
    transforms: list[TimeChange]
    findings: list[FindingChange]
    cautions: list[str]  # what else differs between the runs
    report: str | None = None  # the path of the page


class ProfiledFunction(_Section):
    """One function in the profile of the workers."""

    function: str  # its name, file and line
    share: Number  # of the sampled time


class LineTime(_Section):
    """One line of the loader's code, with the time in the libraries that it called."""

    file: str
    line: int
    ms: Number  # for one sample
    function: str
    code: str | None = None  # the line's text, if its file could be read


class TransformTime(_Section):
    """One transform, or one of the rows "read", "decode", "collate" and "garbage collection"."""

    name: str
    ms: Number  # for one sample
    size_in: str | None = None  # of a typical sample, as in "4000×3000" or "float32[3, 224, 224]"
    size_out: str | None = None


class CallTime(_Section):
    """One call in the loader's call tree, which lists each call before those that it makes."""

    depth: int = Field(ge=0)
    function: str
    file: str
    line: int | None  # null in a library, where the lines of a function count together
    ms: Number  # for one sample, with the calls that it makes


class Cause(_Section):
    """One reason why the loop waits for its loader, with the cure."""

    cause: str  # its kind, such as "large_images"
    message: str  # the evidence in numbers, the place, the change to make, and what it should gain
    gain: Number | None  # the expected speed-up of the whole loop; null if that is not known
    is_upper_bound: bool = False  # the gain is that of the named work going away altogether
    cure: str  # the part of the message that says what to change
    place: str | None = None  # as in "data.py:31"
    code: str | None = None  # to paste


class BatchField(_Section):
    """One field of a loader's batches. Its figures are null if it holds no numbers on the CPU."""

    name: str  # as `data.id_key` spells it; "*" stands for the position in a list of samples
    shape: list[int | None]  # null for an axis whose length varies
    dtype: str
    samples: int  # in the batches that were inspected
    min: Number | None = None  # these three are of the finite values that were read
    max: Number | None = None
    mean: Number | None = None
    not_finite_share: Number | None = None
    labels: dict[str, int] | None = None  # the counts of the commonest, if it holds classes


class SlowSample(_Section):
    """A sample that took long to read."""

    index: int
    ms: Number  # the longest that it took
    rank: int


class Stall(_Section):
    """A stretch of a watched job in which waiting for one loader at least halved its rate."""

    at_s: Number  # since the job began
    time: str  # the same moment, in UTC
    seconds: Number
    lost_s: Number  # to waiting, beyond the usual
    rank: int  # that lost most
    ranks: int  # that stalled


class WatchedLoader(_Section):
    """One DataLoader of a watched job, on all its ranks. Its very first step is not timed."""

    number: int  # unique in the command; in its first job, also the number for `data.pick`
    job: int = 0  # counts the command's jobs and their restarts, in the order of their starts
    restarts: int = 0  # by torchrun, before this attempt
    dataset: str  # the name of its class
    place: str  # the file and line at which the script first iterated it
    is_evaluation: bool  # gradients were off then
    was_passed_over: bool = False  # `data.rebuild` was set, and changed another loader or none
    ranks: int
    batches: int  # on one rank
    epochs: int
    workers: int | None
    seconds: Number  # in its loop, without warm-up, long steps and other loaders' epochs
    samples_per_s: Number | None  # null if it gave too few batches
    counted_by: str | None
    wait_share: Number | None  # of those seconds, that a perfect loader would save
    not_known: str | None = None  # why that is null
    shares_loop_with: list[int] = []  # the loaders whose waits are in that share too
    own_wait_share: Number | None = None  # its own part of it, if there are such loaders
    host_wait_share: Number | None = None  # spent inside `next()`, on the rank where that is most
    step_ms: Number | None = None  # the training step on one batch
    warmup_s: Number = 0  # the first step, and what the next few took beyond a usual one
    long_steps: int = 0  # such as those with a checkpoint
    long_steps_s: Number = 0  # that they took beyond a usual one
    after_s: Number = 0  # that the job ran on after its last step, with no loader in use
    stalls: list[Stall] = []
    bottleneck: str | None
    diagnosis: Diagnosis | None
    profile: list[ProfiledFunction]
    lines: list[LineTime] = []
    transforms: list[TransformTime] = []
    causes: list[Cause] = []
    fields: list[BatchField] = []
    slow_samples: list[SlowSample]
    straggler: Straggler | None
    verdict: str  # of its audit


class WatchDetails(_Section):
    """What `task=watch` saw. The result's other figures are those of loader number `main`."""

    main: int
    loaders: list[WatchedLoader]
    was_stopped: bool = False  # by `watch.steps` or `watch.seconds`
    trace: str | None = None  # the paths of trace.json and of the page
    report: str | None = None


class Simulation(_Section):
    """What `audit.simulate_ranks` saw."""

    ranks: int
    steps: list[int] | None  # the fewest and the most that a rank takes; null for a stream
    idle_share: Number | None  # as in `Metrics`


class BackendComparison(_Section):
    """How the batches compare with those of the backend that `audit.against` names."""

    backend: str
    steps: int  # that were compared
    greatest_pixel_gap: Number | None  # as a share of the range; null without pictures
    contact_sheet: str | None = None  # the path of an image of the pairs that differ most


class LoaderComparison(_Section):
    """How the samples compare with those of the user's loader that `audit.against` names."""

    target: str
    samples: int  # pairs that were compared
    matched_by: str  # "id", "index" or "content"
    fields: list[str]  # that differ


class ScanRemark(_Section):
    """One kind of oddity in data that can still be loaded."""

    what: str  # completes a sentence that starts with the count
    count: int
    examples: list[str]


class ScanDetails(_Section):
    """What `task=scan` found. The bad files themselves are in `Details.bad_files`."""

    decoded: bool  # whether files were read whole, or only their headers
    bad: int  # files or rows
    exclude: str  # the path of the list that was written for `data.exclude`
    remarks: dict[str, ScanRemark]  # by kind


class TrainedTokens(_Section):
    """How much of a file of conversations has labels. `data.limit` leaves the counts out."""

    tokens: int | None = None
    trained: int | None = None
    example: str  # its first row, with the trained text in brackets


class TuneTrial(_Section):
    """One setting that the tuner ran."""

    role: str  # as in `Details.tune_trial`
    setting: str  # as overrides, or "as given"
    samples_per_s: Number | None
    utilization: Number | None
    peak_pss_mb: Number | None
    outcome: str  # "ok", or why it failed or was rejected


class TuneDetails(_Section):
    """What came of `task=tune`. The chosen setting is in `Details.best`."""

    gain: bool  # whether fresh runs confirmed that the chosen setting beats the start
    finished: bool  # false if the budget ran out first
    speedup: Number | None  # the best rival's rate over the start's, in those fresh runs
    speedup_low: Number | None = None  # its 95% interval; null with fewer than two rounds
    speedup_high: Number | None = None
    verdict: str | None = None  # on that rival: "slower", "faster", "same" or "undecided"
    # Why the rival was chosen: it is "faster", is "cheaper", or "feeds" the step where the start
    # does not. Null if the start was kept. Without `gain`, the reason is likely but unconfirmed.
    reason: str | None = None
    rounds: int  # pairs of fresh runs
    start: dict[str, Any]  # the setting that the search began with, by config key
    target: Number | None  # the utilization to reach, if there is a training step
    overrides: str  # the chosen setting, to paste into a command
    dataloader: dict[str, Any] | None  # the same, as arguments of torch's DataLoader
    trials: list[TuneTrial]
    report: str  # the path of the page that compares the trials


class WandbRun(_Section):
    """Where the result was logged to Weights & Biases."""

    mode: str  # "online", "offline", "disabled" or "failed"
    id: str | None = None
    folder: str | None = None  # what `wandb sync` takes
    url: str | None = None  # only when online


class Details(_Section):
    """The facts about a run that are neither its metrics nor its audit."""

    # The job
    sweep: SweepJob | None = None
    wandb: WandbRun | None = None
    page: str | None = None  # the path of its page

    # The data
    index_s: Number | None = None  # the time that it took to build or open the index
    samples: int | None = None  # in an epoch; null for a stream
    sample_unit: str | None = None  # what a sample is, in the plural: "clips", "rows"
    data_fingerprint: str | None = None  # equal for two copies of the same data
    content_fingerprint: str | None = None  # also equal if its files are renamed or packed
    sample_data: bool | None = None  # whether the data was generated, for want of `data.path`
    limit: int | None = None  # `data.limit`
    available: str | None = None  # what there is without that limit, as in "19 images"
    available_count: int | None = None  # the same as a number
    files: int | None = None  # that are usable
    data_bytes: Number | None = None  # of those files
    skipped_files: dict[str, str] | None = None  # the reason, by file or row
    bad_files: dict[str, str] | None = None  # likewise, for those that fail a run or a scan

    # The data of one workload
    layout: LayoutDetails | None = None
    files_too_short: int | None = None  # videos with too few frames for a clip
    sample_shape: list[int] | None = None  # of a clip; null if buckets set the shapes
    dtype: str | None = None  # of a clip
    classes: int | None = None  # of an image folder
    records_out_of_range: int | None = None  # motions that were left out for their length
    pieces: int | None = None  # that a text stream is cut into
    vocabulary_size: int | None = None  # of a text stream
    # Of a mix, by name. Under a name such as "secrets", redaction leaves only its marker.
    sources: dict[str, SourceRows | Literal["<redacted>"]] | None = None

    # The loader
    device: str | None = None  # that batches are delivered to: "cpu" or "cuda"
    workers: int | None = None  # of each rank; unset if the loader doesn't show them
    prefetch: int | None = None  # for each worker, after any lowering to fit memory
    decoder: str | None = None
    decoder_reason: str | None = None  # why DALI does not decode
    dali_stages: str | None = None  # what DALI does, as in "read, decode, resize"
    dali_reader: str | None = None  # the DALI operator that reads the files
    dali_pipelines: int | None = None  # that run side by side

    # A user's loader
    loader: str | None = None  # the name of its class
    as_is: bool | None = None  # true if it ran as given, with no sampler or backend of the harness
    batch_size: Any = None  # usually an int, but a user's batch sampler may keep anything there
    persistent: Switch | None = None  # DataLoader's `persistent_workers`
    pin_memory: Switch | None = None
    in_order: Switch | None = None  # null if its torch is older than 2.6
    picked: str | None = None  # which of a script's loaders it is
    is_stream: bool | None = None  # whether its dataset is iterable-style
    is_endless: bool | None = None  # it is known to have no end, as a batch function has none
    data_loaders: int | None = None  # that run inside it, if several; `workers` is their total
    counted_by: str | None = None  # how samples were counted, where that was a guess

    # task=bench
    epoch_steps: int | None = None  # null if the length of an epoch is unknown
    batch_bytes: Number | None = None
    batch_shapes: dict[str, str] | None = None  # of the first batch, as in "float32[32, 3]"
    collectives: str | None = None  # what the ranks meet over; null for one rank
    cache: CacheDetails | None = None
    bottleneck: str | None = None  # the stage or cause that limits the rate
    diagnosis: Diagnosis | None = None
    straggler: Straggler | None = None
    baseline: BaselineVerdict | None = None
    profile: list[ProfiledFunction] | None = None  # the hottest first
    lines: list[LineTime] | None = None  # the slowest first
    transforms: list[TransformTime] | None = None  # likewise
    call_tree: list[CallTime] | None = None  # what the page draws as a flame graph
    causes: list[Cause] | None = None  # the best first; empty if the step is well fed
    speedscope: str | None = None  # the path of the workers' sampled stacks

    # task=audit and task=watch
    fields: list[BatchField] | None = None
    sample_sheet: str | None = None  # the path of samples.png

    # task=audit
    may_be_more_swaps: bool | None = None  # so the audit's counts are lower bounds
    told_apart_by: str | None = None  # what identifies a sample, as in "their ids"
    steps: list[int] | None = None  # of each rank, in the first epoch
    epochs_seen: int | None = None  # that every rank finished
    unchecked: list[str] | None = None  # the checks that were not made
    plan_checked: bool | None = None  # whether the sampler's whole plan was checked too
    has_state: bool | None = None  # whether the loader can save its position
    resume_s: dict[str, Number] | None = None  # the wait for the first batch, by way of resuming
    simulation: Simulation | None = None
    against: BackendComparison | None = None
    against_loader: LoaderComparison | None = None

    # task=watch
    watch: WatchDetails | None = None
    changes: Changes | None = None  # since the baseline
    slow_samples: list[SlowSample] | None = None  # the slowest first

    # task=scan
    scan: ScanDetails | None = None
    trained_tokens: dict[str, TrainedTokens | Literal["<redacted>"]] | None = None  # by file

    # task=tune
    best: dict[str, Any] | None = None  # the chosen setting, by config key
    tune: TuneDetails | None = None
    tune_trial: str | None = None  # in a trial's result: "start", "search" or "confirmation"

    # A failed run
    failed_rank: int | None = None
    traceback: str | None = None
    stacks: str | None = None  # of the processes of a rank that hung

    @property
    def is_subset(self) -> bool:
        """Whether `data.limit` left some of the data out, or may have."""
        count = self.available_count
        return self.limit is not None and (count is None or count > self.limit)

    def merged(self, changes: Mapping[str, Any]) -> "Details":
        """Return a validated copy with these keys replaced. A section may be given as a dict."""
        return Details.model_validate({**self.model_dump(), **changes})
