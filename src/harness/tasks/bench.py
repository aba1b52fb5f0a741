"""`task=bench`: time the loader in repeated trials, and count what it delivers."""

import time

from harness.contracts.errors import EXIT_AUDIT_FAILED, EXIT_SLOWER
from harness.contracts.part import PartConfig
from harness.contracts.workload import Notes
from harness.measure.cache_state import CacheState
from harness.measure.caveats import caveats
from harness.results.baseline import load_baseline
from harness.results.statistics import summarise
from harness.runner.protocol import TrialSpec
from harness.runner.supervisor import run_trial
from harness.tasks.job import Job


def bench(task: PartConfig, job: Job) -> None:
    config, crew, result = job.config, job.crew, job.result
    crew.together(config.check)
    location = config.baseline if crew.leads else None
    baseline = crew.together(lambda: load_baseline(location) if location else None)
    # One supervisor checks the index against the files. Other nodes then take its word.
    cache = crew.together(lambda: _prepare(job, refresh=True) if crew.leads else None)
    cache = crew.together(lambda: cache or (_prepare(job, False) if crew.leads_node else None))
    if baseline:
        baseline.require_same_work(result)
    fits_in_memory = crew.exchange(cache and cache.fits_in_memory)[0]

    skipped: dict[str, str] = {}
    for repeat in range(config.measure.repeats):
        resident = crew.together(lambda: cache.establish(job.progress) if cache else None)
        from_start = fits_in_memory or config.measure.epochs
        start_share = 0 if from_start else repeat / config.measure.repeats / 2
        spec = TrialSpec(config, config.measure, repeat, start_share, crew.next_store())
        trial, notes = run_trial(spec, crew, job.folder / "logs", job.progress)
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


def _prepare(job: Job, refresh: bool) -> CacheState:
    """Index the data, outside any trial and its deadline, and say in the result what it is."""
    data = job.config.data
    began = time.perf_counter()
    workload = job.config.open_workload(job.progress, refresh)
    notes = Notes(
        {
            "index_s": time.perf_counter() - began,
            "samples": None if workload.catalog.stream else workload.catalog.size,
            "data_fingerprint": workload.catalog.fingerprint,
            "sample_data": data.path is None,
            "limit": data.limit,
            "skipped_files": workload.skipped,
        }
    )
    if data.path is None:
        notes.warnings.append("This is generated sample data. Measure yours with data.path=PATH.")
    if data.limit is not None:
        available = workload.notes.details["available"]
        notes.warnings.append(f"This is a subset: data.limit={data.limit} of {available}.")
    job.result.add(notes | workload.notes)
    return CacheState(job.config.measure.cache, workload)
