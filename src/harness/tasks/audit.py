"""`task=audit`: whether the loader delivers every sample once, shuffles and resumes."""

from dataclasses import replace

from harness.audit.config import AuditConfig
from harness.backends.config import BackendConfig
from harness.config.compose import backend_named
from harness.contracts.errors import EXIT_AUDIT_FAILED, InputError
from harness.contracts.part import PartConfig
from harness.loader.config import LoaderConfig
from harness.runner.blame import STALL_S
from harness.runner.protocol import Report, TrialSpec
from harness.runner.supervisor import run_ranks
from harness.tasks.job import Job
from harness.tasks.preparing import prepare


def audit(task: PartConfig, job: Job) -> None:
    config, result, other = job.config, job.result, None
    if config.audit.simulate_ranks and job.crew.world_size > 1:
        raise InputError("audit.simulate_ranks runs in one process. Leave ranks and nodes out.")
    if config.audit.against:
        other = backend_named("audit.against", config.audit.against, like=config.backend)
        prepare(job, replace(config, backend=other))
    prepare(job)
    report = audit_in_trial(job, config, config.audit, other)
    assert report.audit
    result.audit = report.audit
    result.add(report.notes)
    result.exit_code = EXIT_AUDIT_FAILED if result.audit.verdict == "fail" else 0
    for name, content in report.files.items() if job.crew.leads else ():
        (job.folder / name).write_bytes(content)
        result.details["against"]["contact_sheet"] = str(job.folder / name)


def audit_in_trial(
    job: Job,
    config: LoaderConfig,
    options: AuditConfig,
    other: BackendConfig | None = None,
    number: int = 0,
    within_s: float | None = None,
) -> Report:
    # Ranks may rightly wait for each other for most of the budget.
    timeout_s = within_s or job.config.measure.timeout_s or options.budget_s + STALL_S
    measure = replace(job.config.measure, timeout_s=timeout_s)
    spec = TrialSpec(config, measure, number, task="audit", options=(options, other))
    report = run_ranks(spec, job.crew, job.logs, job.progress, "Audit")[0].report
    assert report
    return report
