"""`task=tune`: find the loader's best settings within a budget, and prove them on fresh runs."""

from typing import Any

from harness.loading.component import ComponentConfig
from harness.report.comparison import compare
from harness.report.page import write_page
from harness.results.reading import read_results
from harness.results.record import Result
from harness.system.errors import EXIT_AUDIT_FAILED
from harness.system.notes import Notes
from harness.tasks.job import Job
from harness.tasks.report import PAGE_FILE
from harness.tasks.tune.course import Tuning
from harness.tasks.tune.setting import Setting
from harness.tasks.tune.trials import Trials, override_words


def tune(task: ComponentConfig, job: Job) -> None:
    trials = Trials(job)
    try:
        winner, shown, account = Tuning(job, trials).run()
    finally:
        trials.finish()
    result, best = job.result, winner.overrides(trials.rebuilds)
    result.metrics, result.trials, result.audit = shown.metrics, shown.trials, shown.audit
    result.exit_code = EXIT_AUDIT_FAILED if result.audit.verdict == "fail" else 0
    account |= {
        "overrides": " ".join(override_words(best)),
        "dataloader": winner.loader_arguments() if winner.is_torch else None,
        "trials": [_row(setting, own, trials) for setting, own in trials.results],
        "report": str(job.folder / PAGE_FILE),
    }
    details = {key: value for key, value in shown.details.items() if key != "tune_trial"}
    result.add(Notes(details | {"best": best, "tune": account}, shown.warnings))
    if job.supervisors.is_leader:
        write_page(compare(read_results([job.folder / "trials"])[0]), job.folder / PAGE_FILE)


def _row(setting: Setting | None, result: Result, trials: Trials) -> dict[str, Any]:
    return {
        "role": result.details["tune_trial"],
        "setting": " ".join(override_words(setting.overrides(trials.rebuilds)))
        if setting
        else "as given",
        "samples_per_s": result.metrics.samples_per_s.mean,
        "utilization": result.metrics.utilization,
        "peak_pss_mb": result.metrics.peak_pss_mb,
        "outcome": result.error or trials.rejected.get(setting, "ok"),
    }
