"""`task=bench`: time the loader, count what it delivers, and say why it is no faster."""

from dataclasses import replace

from harness.evidence.profile import read_profile
from harness.evidence.timing import LoaderSettings
from harness.loading.component import ComponentConfig
from harness.results.baseline import Baseline, load_baseline
from harness.results.details import Details
from harness.results.result import Result, Trial
from harness.system.errors import EXIT_AUDIT_FAILED, EXIT_SLOWER, UnsupportedError
from harness.system.notes import Notes
from harness.tasks.bench.cache_state import CacheState
from harness.tasks.bench.meter import TimedTrial
from harness.tasks.job import Job, prepare
from harness.tasks.speedscope import write_speedscope
from harness.verdicts.gate import apply_gate
from harness.verdicts.speed import conclude


def bench(task: ComponentConfig, job: Job) -> None:
    """Prepare the data, run one trial for each repeat, and fill in the job's result."""
    run, repeats = BenchRun(job), job.config.measure.repeats
    for _ in range(repeats):
        run.add_repeat(repeats)
    run.finish()


class BenchRun:
    """The steps of the task, which a sweep calls one at a time so that its jobs can take turns."""

    def __init__(self, job: Job) -> None:
        self.job = job
        job.supervisors.run_together(job.config.check)
        self._baseline = _load_baseline(job)  # before indexing, which may take long
        self._benchmark = Benchmark(job)
        if self._baseline:
            self._benchmark.migrate_fingerprint(self._baseline.result)
            self._baseline.require_same_work(job.result)

    def continue_from(self, earlier: Result) -> bool:
        """Adopt an earlier result's repeats, unless the data has changed. Say whether it did."""
        result = self.job.result
        self._benchmark.migrate_fingerprint(earlier)
        if earlier.details.data_fingerprint != result.details.data_fingerprint:
            return False
        result.trials, result.started = list(earlier.trials), earlier.started
        kept = earlier.details.model_dump(exclude={"wandb", "baseline", "speedscope"})
        result.details = Details(**kept | result.details.model_dump(exclude={"skipped_files"}))
        return True

    def add_repeat(self, most: int, round_number: int | None = None) -> None:
        """Run the next of at most so many repeats, in this round of a sweep."""
        config, result = self.job.config, self.job.result
        repeat = len(result.trials)
        start_share = self._benchmark.start_share(repeat / most)
        spec = TimedTrial(config, config.measure, repeat, start_share, times_stages=repeat == 0)
        total = max(config.measure.repeats, repeat + 1)
        self._benchmark.add_trial(result, spec, f"Trial {repeat + 1} of {total}")
        result.trials[-1].round = round_number

    def result_so_far(self) -> Result:
        """Return a copy of the result with the figures of the repeats so far."""
        result = self.job.result.model_copy(deep=True)
        self._benchmark.conclude(result)
        return result

    def finish(self) -> None:
        self._benchmark.conclude(self.job.result)
        if self._baseline:
            _compare_with_baseline(self.job, self._baseline)
        trials = self.job.result.trials
        if self.job.config.profile:
            trials = [_add_profile(self.job, self._benchmark)]
        profile = read_profile(rank for trial in trials for rank in trial.ranks)
        if self.job.supervisors.is_leader and (
            path := write_speedscope({"loader": profile}, self.job.folder)
        ):
            self.job.result.details.speedscope = path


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

    def settings_of(self, result: Result) -> LoaderSettings:
        """Return the loader's settings as a result stores them, which a resumed sweep goes by."""
        details = result.details
        return LoaderSettings(
            workers=details.workers,
            persistent=None if details.persistent is None else bool(details.persistent),
            pin_memory=bool(details.pin_memory),
            in_order=None if details.in_order is None else bool(details.in_order),
            is_stream=bool(details.is_stream),
            is_video=details.sample_unit == "clips",
            device=details.device,
            runs_user_code=self._job.config.runs_user_code,
            as_is=bool(details.as_is),
            backend=result.config.get("backend", {}).get("name"),
            layout=details.layout.name if details.layout else None,
            dali_reads=details.dali_reader is not None,
            dali_works=details.dali_stages not in (None, "transport only"),
            dali_pipelines=details.dali_pipelines,
            uses_nvdec=details.decoder == "nvdec",
        )

    def conclude(self, result: Result) -> None:
        """Work out the result's metrics, audit, warnings and diagnosis from its trials."""
        config = self._job.config
        audits = [trial.audit for trial in result.trials]
        result.audit = next((audit for audit in audits if audit.verdict == "fail"), audits[0])
        apply_gate(result.audit, replace(config.audit, strict=False))  # a window checks little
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
        conclude(result.trials, self.settings_of(result), read_profile).add_to(result)
        if self._cache:
            result.add(self._cache.notes(result.trials, result.details.epoch_steps))
        else:
            result.warnings.append("Your files may have come from the page cache.")


def _load_baseline(job: Job) -> Baseline | None:
    """Return the result that `baseline` names. Only the leader reads it."""
    location = job.config.baseline if job.supervisors.is_leader else None
    return job.supervisors.run_together(lambda: load_baseline(location) if location else None)


def _compare_with_baseline(job: Job, baseline: Baseline) -> None:
    result = job.result
    result.add(baseline.judge(result, job.config.baseline_tolerance))
    verdict = result.details.baseline
    if verdict and verdict.slower and not result.exit_code:
        result.exit_code = EXIT_SLOWER


def _add_profile(job: Job, benchmark: Benchmark) -> Trial:
    """Profile the workers closely in an extra trial. That slows them, so its rate is not kept."""
    config = job.config
    spec = TimedTrial(config, config.measure, len(job.result.trials), profile=True)
    trial, _ = benchmark.run_trial(spec, "Profile")
    details = conclude([trial], benchmark.settings_of(job.result), read_profile).code_details
    warnings = [] if details else ["No worker ran Python, so there is no profile."]
    job.result.add(Notes(details or {"profile": []}, warnings))
    return trial
