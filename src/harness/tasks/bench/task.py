"""`task=bench`: time the loader, count what it delivers, and say why it is no faster."""

from harness.loading.component import ComponentConfig
from harness.results.baseline import load_baseline
from harness.system.errors import EXIT_SLOWER
from harness.system.notes import Notes
from harness.system.profile import hottest
from harness.tasks.bench.timing import TimedTrial, Timing
from harness.tasks.job import Job


def bench(task: ComponentConfig, job: Job) -> None:
    config, supervisors, result = job.config, job.supervisors, job.result
    supervisors.run_together(config.check)
    location = config.baseline if supervisors.is_leader else None
    baseline = supervisors.run_together(lambda: load_baseline(location) if location else None)
    timing = Timing(job)
    if baseline:
        baseline.require_same_work(result)

    repeats = config.measure.repeats
    for repeat in range(repeats):
        start_share = timing.start_share(repeat / repeats)
        spec = TimedTrial(config, config.measure, repeat, start_share, times_stages=repeat == 0)
        timing.add_trial(result, spec, f"Trial {repeat + 1} of {repeats}")
    timing.conclude(result)
    if baseline:
        result.add(baseline.judge(result, config.baseline_tolerance))
        if result.details["baseline"]["slower"] and not result.exit_code:
            result.exit_code = EXIT_SLOWER
    if config.profile:  # in a trial of its own, since sampling slows the workers
        trial = timing.run(TimedTrial(config, config.measure, repeats, profile=True), "Profile")[0]
        functions = hottest(trial.amounts)
        hidden = ["No worker ran Python, so there is no profile."] * (not functions)
        result.add(Notes({"profile": functions}, hidden))
