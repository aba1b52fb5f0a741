"""`task=bench`: time the loader, count what it delivers, and say why it is no faster."""

from harness.loading.component import ComponentConfig
from harness.results.baseline import Baseline, load_baseline
from harness.results.details import Details
from harness.results.result import Result
from harness.system.errors import EXIT_SLOWER
from harness.system.notes import Notes
from harness.system.profile import hottest
from harness.tasks.bench.timing import Benchmark, TimedTrial
from harness.tasks.job import Job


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
        kept = earlier.details.model_dump(exclude={"wandb", "baseline", "profile"})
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
        if self.job.config.profile:
            _add_profile(self.job, self._benchmark)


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


def _add_profile(job: Job, benchmark: Benchmark) -> None:
    """Profile the workers in an extra trial. Sampling slows them, so its figures are not kept."""
    config = job.config
    spec = TimedTrial(config, config.measure, len(job.result.trials), profile=True)
    trial, _ = benchmark.run_trial(spec, "Profile")
    functions = hottest(trial.amounts)
    warnings = [] if functions else ["No worker ran Python, so there is no profile."]
    job.result.add(Notes({"profile": functions}, warnings))
