"""The supervisor's side of a benchmark: prepare the data, run timed trials, and sum them up."""

from dataclasses import dataclass

from harness.config.settings import MeasureConfig
from harness.loading.config import LoaderConfig
from harness.results.result import Result, Trial
from harness.results.statistics import summarise
from harness.system.errors import EXIT_AUDIT_FAILED, UnsupportedError
from harness.system.notes import Notes
from harness.tasks.bench.cache_state import CacheState
from harness.tasks.bench.caveats import caveats
from harness.tasks.bench.diagnosis import diagnose
from harness.tasks.job import Job, prepare


@dataclass(frozen=True)
class TimedTrial:
    """The instructions that every rank gets for one timed trial."""

    loader: LoaderConfig
    measure: MeasureConfig
    repeat: int = 0  # numbers the trial, and the epoch that it starts in
    start_share: float = 0  # of the way through that epoch
    times_stages: bool = False  # time DALI's stages too, after the window
    profile: bool = False  # sample which functions the workers are in
    memory_mb: float | None = None  # the trial is ended if its processes on one node hold more


class Benchmark:
    """Runs timed trials on a job's data.

    Creating it prepares the data. Then call `add_trial` for each repeat, and `conclude` once.
    Both take the result to fill in, since the tuner keeps one for each setting.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        cache_mode = job.config.measure.cache
        if job.config.runs_user_code and cache_mode == "cold":
            raise UnsupportedError("measure.cache=cold can't tell which files your code reads.")
        workload = self._workload = prepare(job)
        # One supervisor on each node has the workload, and looks after that node's page cache.
        self._cache = job.supervisors.run_together(
            lambda: CacheState(cache_mode, workload) if workload else None
        )
        # The nodes' free memory may differ, but they must all warm the data or all leave it.
        fits_here = self._cache is not None and self._cache.fits_in_memory
        fits_by_node = job.supervisors.all_gather(fits_here if self._cache else None)
        self._fits_in_memory = True in fits_by_node and False not in fits_by_node
        if self._cache:
            self._cache.fits_in_memory = self._fits_in_memory

    def migrate_fingerprint(self, earlier: Result) -> None:
        """Give a stored result today's fingerprint, if it holds an older one of the same data."""
        stored, today = earlier.details.data_fingerprint, self._job.result.details.data_fingerprint
        if self._workload and stored != today and stored in self._workload.v1_fingerprints():
            earlier.details.data_fingerprint = today

    def start_share(self, offset: float) -> float:
        """Return how far into the epoch a trial starts, given its own offset from 0 to 1.

        On data too large to warm, trials start at different places in the epoch's first half, so
        that none reads what an earlier one left in the page cache.
        """
        config = self._job.config
        if self._fits_in_memory or config.runs_user_code or config.measure.epochs:
            return 0
        return offset / 2

    def run_trial(self, spec: TimedTrial, title: str) -> tuple[Trial, Notes]:
        """Set the page cache's state, and time the loader once, in fresh processes."""
        job, cache = self._job, self._cache
        resident_share = job.supervisors.run_together(
            lambda: cache.establish(job.progress) if cache else None
        )
        rank_results = job.run_trial(
            "harness.tasks.bench.rank:bench_rank",
            spec,
            title=title,
            number=spec.repeat,
            timeout_s=spec.measure.timeout_s,
            memory_mb=spec.memory_mb,
        )
        trial, notes = rank_results[0].value
        for figures, rank_result in zip(trial.ranks, rank_results, strict=True):
            figures.peak_pss_mb = rank_result.memory_bytes / 1e6 or None
            figures.peak_gpu_mb = rank_result.gpu_bytes / 1e6 or None
        trial.resident_share = resident_share
        return trial, notes

    def add_trial(self, result: Result, spec: TimedTrial, title: str) -> None:
        """Run a trial and add it to the result."""
        trial, notes = self.run_trial(spec, title)
        result.trials.append(trial)
        skipped = (result.details.skipped_files or {}) | notes.details["skipped_files"]
        result.add(notes | Notes({"skipped_files": skipped}))

    def conclude(self, result: Result) -> None:
        """Work out the result's metrics, audit, warnings and diagnosis from its trials."""
        config = self._job.config
        result.metrics = summarise(result.trials)
        audits = [trial.audit for trial in result.trials]
        result.audit = next((audit for audit in audits if audit.verdict == "fail"), audits[0])
        if result.audit.verdict == "fail":
            result.exit_code = EXIT_AUDIT_FAILED
        if skipped := result.details.skipped_files:
            result.warnings.append(
                f"Bad files or rows skipped, whole or in part: {len(skipped):,}."
            )
        if config.parallel > 1:
            result.warnings.append(
                f"Under parallel={config.parallel}, other jobs may have competed for cores and "
                "storage."
            )
        result.add(caveats(result.trials))
        result.add(diagnose(result, config.runs_user_code))
        if self._cache:
            result.add(self._cache.notes(result.trials, result.details.epoch_steps))
        else:
            result.warnings.append("Your files may have come from the page cache.")
