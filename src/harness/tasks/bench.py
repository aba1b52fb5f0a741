"""`task=bench`: time the loader, count what it delivers, and say why it is no faster."""

from harness.contracts.errors import EXIT_SLOWER
from harness.contracts.part import PartConfig
from harness.contracts.workload import Notes
from harness.results.baseline import load_baseline
from harness.runner.protocol import TrialSpec
from harness.system.profile import hottest
from harness.tasks.job import Job
from harness.tasks.timing import Timing


def bench(task: PartConfig, job: Job) -> None:
    config, crew, result = job.config, job.crew, job.result
    crew.together(config.check)
    location = config.baseline if crew.leads else None
    baseline = crew.together(lambda: load_baseline(location) if location else None)
    timing = Timing(job)
    if baseline:
        baseline.require_same_work(result)

    repeats = config.measure.repeats
    for repeat in range(repeats):
        start_share = timing.start_share(repeat / repeats)
        spec = TrialSpec(config, config.measure, repeat, start_share, times_stages=repeat == 0)
        timing.add_trial(result, spec, f"Trial {repeat + 1} of {repeats}")
    timing.conclude(result)
    if baseline:
        result.add(baseline.judge(result, config.baseline_tolerance))
        if result.details["baseline"]["slower"] and not result.exit_code:
            result.exit_code = EXIT_SLOWER
    if config.profile:  # in a trial of its own, since sampling slows the workers
        trial = timing.run(TrialSpec(config, config.measure, repeats, profile=True), "Profile")[0]
        functions = hottest(trial.amounts)
        hidden = ["No worker ran Python, so there is no profile."] * (not functions)
        result.add(Notes({"profile": functions}, hidden))
