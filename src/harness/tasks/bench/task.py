"""`task=bench`: time the loader, count what it delivers, and say why it is no faster."""

from harness.loading.component import ComponentConfig
from harness.results.baseline import Baseline, load_baseline
from harness.system.errors import EXIT_SLOWER
from harness.system.notes import Notes
from harness.system.profile import hottest
from harness.tasks.bench.timing import Benchmark, TimedTrial
from harness.tasks.job import Job


def bench(task: ComponentConfig, job: Job) -> None:
    """Prepare the data, run one trial for each repeat, and fill in the job's result."""
    job.supervisors.run_together(job.config.check)
    baseline = _load_baseline(job)  # before indexing, which may take long
    benchmark = Benchmark(job)
    if baseline:
        baseline.require_same_work(job.result)

    for repeat in range(job.config.measure.repeats):
        _run_repeat(job, benchmark, repeat)

    benchmark.conclude(job.result)
    if baseline:
        _compare_with_baseline(job, baseline)
    if job.config.profile:
        _add_profile(job, benchmark)


def _load_baseline(job: Job) -> Baseline | None:
    """Return the result that `baseline` names. Only the leader reads it."""
    location = job.config.baseline if job.supervisors.is_leader else None
    return job.supervisors.run_together(lambda: load_baseline(location) if location else None)


def _run_repeat(job: Job, benchmark: Benchmark, repeat: int) -> None:
    config, repeats = job.config, job.config.measure.repeats
    start_share = benchmark.start_share(repeat / repeats)
    spec = TimedTrial(config, config.measure, repeat, start_share, times_stages=repeat == 0)
    benchmark.add_trial(job.result, spec, f"Trial {repeat + 1} of {repeats}")


def _compare_with_baseline(job: Job, baseline: Baseline) -> None:
    result = job.result
    result.add(baseline.judge(result, job.config.baseline_tolerance))
    verdict = result.details.baseline
    if verdict and verdict.slower and not result.exit_code:
        result.exit_code = EXIT_SLOWER


def _add_profile(job: Job, benchmark: Benchmark) -> None:
    """Profile the workers in an extra trial. Sampling slows them, so its figures are not kept."""
    config = job.config
    spec = TimedTrial(config, config.measure, config.measure.repeats, profile=True)
    trial, _ = benchmark.run_trial(spec, "Profile")
    functions = hottest(trial.amounts)
    warnings = [] if functions else ["No worker ran Python, so there is no profile."]
    job.result.add(Notes({"profile": functions}, warnings))
