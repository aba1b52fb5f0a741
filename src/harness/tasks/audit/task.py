"""`task=audit`: whether the loader delivers every sample once, shuffles and resumes."""

from dataclasses import replace
from typing import NamedTuple

from harness.config.compose import backend_named
from harness.config.settings import AuditConfig
from harness.loading.backends.config import BackendConfig
from harness.loading.component import ComponentConfig
from harness.loading.config import LoaderConfig
from harness.results.record import Audit
from harness.system.errors import EXIT_AUDIT_FAILED, InputError
from harness.system.notes import Notes
from harness.tasks.job import Job, prepare
from harness.trials.blame import STALL_S


class AuditReport(NamedTuple):
    audit: Audit
    notes: Notes
    files: dict[str, bytes]  # for the output folder


def audit(task: ComponentConfig, job: Job) -> None:
    config, result, other = job.config, job.result, None
    if config.audit.simulate_ranks and job.supervisors.world_size > 1:
        raise InputError("audit.simulate_ranks runs in one process. Leave ranks and nodes out.")
    if config.audit.against:
        other = backend_named("audit.against", config.audit.against, like=config.backend)
        prepare(job, replace(config, backend=other))
    prepare(job)
    report = audit_in_trial(job, config, config.audit, other)
    result.audit = report.audit
    result.add(report.notes)
    result.exit_code = EXIT_AUDIT_FAILED if result.audit.verdict == "fail" else 0
    for name, content in report.files.items() if job.supervisors.is_leader else ():
        (job.folder / name).write_bytes(content)
        result.details["against"]["contact_sheet"] = str(job.folder / name)


def audit_in_trial(
    job: Job,
    config: LoaderConfig,
    options: AuditConfig,
    other: BackendConfig | None = None,
    number: int = 0,
    within_s: float | None = None,
) -> AuditReport:
    # Ranks may rightly wait for each other for most of the budget.
    timeout_s = within_s or job.config.measure.timeout_s or options.budget_s + STALL_S
    function = "harness.tasks.audit.rank:audit_rank"
    ranks = job.run_trial(
        function, config, options, other, title="Audit", number=number, timeout_s=timeout_s
    )
    report: AuditReport = ranks[0].value
    return report
