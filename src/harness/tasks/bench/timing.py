"""Timed trials on prepared data, and the result that they add up to."""

from dataclasses import dataclass

from harness.config.settings import MeasureConfig
from harness.loading.config import LoaderConfig
from harness.results.record import Result, Trial
from harness.results.statistics import summarise
from harness.system.errors import EXIT_AUDIT_FAILED, UnsupportedError
from harness.system.notes import Notes
from harness.tasks.bench.cache_state import CacheState
from harness.tasks.bench.caveats import caveats
from harness.tasks.bench.diagnosis import diagnose
from harness.tasks.job import Job, prepare


@dataclass(frozen=True)
class TimedTrial:
    """What one timed trial measures."""

    loader: LoaderConfig
    measure: MeasureConfig
    repeat: int = 0
    start_share: float = 0  # of the way through the epoch
    times_stages: bool = False  # those of DALI, after the window
    profile: bool = False
    memory_mb: float | None = None  # the trial is ended if its processes on one node hold more


class Timing:
    def __init__(self, job: Job) -> None:
        self._job, mode = job, job.config.measure.cache
        self._is_users = job.config.runs_user_code
        if self._is_users and mode == "cold":
            raise UnsupportedError("measure.cache=cold can't tell which files your code reads.")
        workload = prepare(job)
        self._cache = cache = job.supervisors.run_together(
            lambda: CacheState(mode, workload) if workload else None
        )
        self._fits_in_memory = job.supervisors.all_gather(cache and cache.fits_in_memory)[0]

    def start_share(self, share: float) -> float:
        """Where in the epoch a trial starts, so that it reads what no earlier one left cached."""
        from_start = self._fits_in_memory or self._is_users or self._job.config.measure.epochs
        return 0 if from_start else share / 2

    def run(self, spec: TimedTrial, title: str) -> tuple[Trial, Notes]:
        job, cache = self._job, self._cache
        resident = job.supervisors.run_together(
            lambda: cache.establish(job.progress) if cache else None
        )
        ranks = job.run_trial(
            "harness.tasks.bench.rank:bench_rank",
            spec,
            title=title,
            number=spec.repeat,
            timeout_s=spec.measure.timeout_s,
            memory_mb=spec.memory_mb,
        )
        trial, notes = ranks[0].value
        for figures, rank in zip(trial.ranks, ranks, strict=True):
            figures.peak_pss_mb = rank.memory_bytes / 1e6 or None
            figures.peak_gpu_mb = rank.gpu_bytes / 1e6 or None
        trial.resident_share = resident
        return trial, notes

    def add_trial(self, result: Result, spec: TimedTrial, title: str) -> None:
        trial, notes = self.run(spec, title)
        result.trials.append(trial)
        skipped = result.details.get("skipped_files", {}) | notes.details["skipped_files"]
        result.add(notes | Notes({"skipped_files": skipped}))

    def conclude(self, result: Result) -> None:
        result.metrics = summarise(result.trials)
        audits = [trial.audit for trial in result.trials]
        result.audit = next((audit for audit in audits if audit.verdict == "fail"), audits[0])
        if result.audit.verdict == "fail":
            result.exit_code = EXIT_AUDIT_FAILED
        if skipped := result.details["skipped_files"]:
            result.warnings.append(
                f"Bad files or rows skipped, whole or in part: {len(skipped):,}."
            )
        if (parallel := self._job.config.parallel) > 1:
            result.warnings.append(
                f"Under parallel={parallel}, other jobs may have competed for cores and storage."
            )
        result.add(caveats(result.trials))
        result.add(diagnose(result))
        if self._cache:
            result.add(self._cache.notes(result.trials, result.details["epoch_steps"]))
        else:
            result.warnings.append("Your files may have come from the page cache.")
