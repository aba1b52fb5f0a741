"""`task=bench`: time the loader in repeated trials, and count what it delivers."""

from harness.contracts.errors import EXIT_AUDIT_FAILED, EXIT_SLOWER, UnsupportedError
from harness.contracts.part import PartConfig
from harness.contracts.workload import Notes
from harness.measure.cache_state import CacheState
from harness.measure.caveats import caveats
from harness.results.baseline import load_baseline
from harness.results.statistics import summarise
from harness.runner.protocol import TrialSpec
from harness.runner.supervisor import run_trial
from harness.tasks.job import Job
from harness.tasks.preparing import prepare


def bench(task: PartConfig, job: Job) -> None:
    config, crew, result = job.config, job.crew, job.result
    crew.together(config.check)
    location = config.baseline if crew.leads else None
    baseline = crew.together(lambda: load_baseline(location) if location else None)
    cache = _cache_state(job)
    if config.data.name == "custom" and config.measure.cache == "cold":
        raise UnsupportedError(
            "measure.cache=cold can't tell which files your code reads. Leave it out."
        )
    if baseline:
        baseline.require_same_work(result)
    fits_in_memory = crew.exchange(cache is None or cache.fits_in_memory)[0]

    skipped: dict[str, str] = {}
    for repeat in range(config.measure.repeats):
        resident = crew.together(lambda: cache.establish(job.progress) if cache else None)
        from_start = fits_in_memory or config.measure.epochs
        start_share = 0 if from_start else repeat / config.measure.repeats / 2
        spec = TrialSpec(config, config.measure, repeat, start_share)
        title = f"Trial {repeat + 1} of {config.measure.repeats}"
        trial, notes = run_trial(spec, crew, job.logs, job.progress, title)
        trial.resident_share = resident
        result.trials.append(trial)
        skipped |= notes.details["skipped_files"]
        result.add(notes | Notes({"skipped_files": skipped}))

    result.metrics = summarise(result.trials)
    audits = [trial.audit for trial in result.trials]
    result.audit = next((audit for audit in audits if audit.verdict == "fail"), audits[0])
    if baseline:
        result.add(baseline.judge(result, config.baseline_tolerance))
        result.exit_code = EXIT_SLOWER if result.details["baseline"]["slower"] else 0
    if result.audit.verdict == "fail":
        result.exit_code = EXIT_AUDIT_FAILED
    if skipped:
        result.warnings.append(f"Bad files or rows skipped, whole or in part: {len(skipped):,}.")
    if config.parallel > 1:
        result.warnings.append(
            f"Under parallel={config.parallel}, other jobs may have competed for cores and storage."
        )
    if shrunk := result.trials[0].amounts.get("shrunk_rows"):
        result.warnings.append(
            f"In the first trial's window, {shrunk:,} rows got fewer tiles to fit data.max_length."
        )
    result.add(caveats(result.trials))
    if cache:
        result.add(cache.notes(result.trials, result.details["epoch_steps"]))
    else:
        result.warnings.append("The state of the page cache was not controlled.")


def _cache_state(job: Job) -> CacheState | None:
    workload, mode = prepare(job), job.config.measure.cache
    return job.crew.together(lambda: CacheState(mode, workload) if workload else None)
