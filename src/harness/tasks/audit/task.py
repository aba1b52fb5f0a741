"""The entry point of `task=audit`, which starts the ranks and stores their report."""

from dataclasses import replace
from typing import NamedTuple

from harness.config.compose import backend_named
from harness.config.settings import AuditConfig
from harness.loading.backends.config import BackendConfig
from harness.loading.component import ComponentConfig
from harness.loading.config import LoaderConfig
from harness.results.result import Audit
from harness.system.errors import EXIT_AUDIT_FAILED, InputError
from harness.system.notes import Notes
from harness.tasks.job import Job, prepare
from harness.trials.blame import STALL_S


class AuditReport(NamedTuple):
    """What rank 0 returns from an audit."""

    audit: Audit
    notes: Notes
    contact_sheet: bytes | None = None  # a PNG of the pictures that differ most between backends


def audit(task: ComponentConfig, job: Job) -> None:
    """Audit the job's loader, and fill in the job's result."""
    config, result = job.config, job.result
    if config.audit.simulate_ranks and job.supervisors.world_size > 1:
        raise InputError("audit.simulate_ranks runs in one process. Leave ranks and nodes out.")
    other = None
    if config.audit.against:
        other = backend_named("audit.against", config.audit.against, like=config.backend)
        prepare(job, replace(config, backend=other))
    prepare(job)
    report = audit_in_trial(job, config, config.audit, other)
    result.audit = report.audit
    result.add(report.notes)
    result.exit_code = EXIT_AUDIT_FAILED if result.audit.verdict == "fail" else 0
    if report.contact_sheet and result.details.against and job.supervisors.is_leader:
        path = job.folder / "contact_sheet.png"
        path.write_bytes(report.contact_sheet)
        result.details.against.contact_sheet = str(path)


def audit_in_trial(
    job: Job,
    config: LoaderConfig,
    options: AuditConfig,
    other: BackendConfig | None = None,
    number: int = 0,
    within_s: float | None = None,
) -> AuditReport:
    """Audit a loader in fresh processes on every rank.

    `other` is a backend to compare with, `number` names the trial's log, and `within_s` is a
    deadline after which the trial is killed.
    """
    # Ranks may rightly wait for each other for most of the budget.
    timeout_s = within_s or job.config.measure.timeout_s or options.budget_s + STALL_S
    function = "harness.tasks.audit.rank:audit_rank"
    ranks = job.run_trial(
        function, config, options, other, title="Audit", number=number, timeout_s=timeout_s
    )
    report: AuditReport = ranks[0].value
    return report
