"""The entry point of `task=audit`, which starts the ranks and stores their report."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from harness.adapters.config import CustomConfig
from harness.config.compose import backend_named
from harness.config.schema import Config
from harness.config.settings import AuditConfig
from harness.loading.component import ComponentConfig
from harness.loading.config import LoaderConfig
from harness.results.result import Audit
from harness.storage.outputs import free_path
from harness.system.errors import EXIT_AUDIT_FAILED, InputError
from harness.system.notes import Notes
from harness.system.user_code import check_reference
from harness.tasks.job import Job, prepare
from harness.tasks.sample_sheet import Thumbnails, write_sample_sheet
from harness.trials.blame import STALL_S
from harness.verdicts.gate import fails_gate, withhold_pass_if_much_was_skipped
from harness.verdicts.judge import joined_audit


class AuditReport(NamedTuple):
    """What rank 0 returns from an audit."""

    audit: Audit
    notes: Notes
    contact_sheet: bytes | None = None  # a PNG of the pictures that differ most between backends
    parts: tuple[str, ...] = ()  # if the target joins several loaders, nothing ran but these must
    droppable: int = 0  # samples that drop_last may cost each rank
    epochs_seen: int = 0  # that every rank finished
    thumbnails: Mapping[str, Thumbnails] = {}  # for samples.png, by the name of the loader


def audit(task: ComponentConfig, job: Job) -> None:
    """Audit the job's loader, and fill in the job's result."""
    config, result = job.config, job.result
    if config.audit.simulate_ranks and job.supervisors.world_size > 1 and not config.runs_script:
        raise InputError("audit.simulate_ranks runs in one process. Leave ranks and nodes out.")
    other = loader_to_compare_with(config)
    if other:
        prepare(job, other)
    prepare(job)
    report = audit_in_trial(job, config, config.audit, other)
    result.audit = report.audit
    result.add(report.notes)
    withhold_pass_if_much_was_skipped(result)
    result.exit_code = EXIT_AUDIT_FAILED if fails_gate(result.audit, config.audit) else 0
    if job.supervisors.is_leader and (sheet := write_sample_sheet(report.thumbnails, job.folder)):
        result.details.sample_sheet = sheet
    if report.contact_sheet and result.details.against and job.supervisors.is_leader:
        path = free_path(job.folder / "contact_sheet.png")
        path.write_bytes(report.contact_sheet)
        result.details.against.contact_sheet = str(path)


def loader_to_compare_with(config: Config) -> Config | None:
    """Return the settings with the backend, or the user's loader, that `audit.against` names."""
    against = config.audit.against
    if not against:
        return None
    if ":" not in against:
        return replace(config, backend=backend_named("audit.against", against, config.backend))
    if not isinstance(config.data, CustomConfig):
        raise InputError(
            f"audit.against={against} names a loader of yours, which can be compared only with "
            "another. Pass data=custom and data.target, or name a backend."
        )
    check_reference("audit.against", against)
    return replace(config, data=replace(config.data, target=against, command=None))


def audit_in_trial(
    job: Job,
    config: LoaderConfig,
    options: AuditConfig,
    other: LoaderConfig | None = None,
    number: int = 0,
    within_s: float | None = None,
) -> AuditReport:
    """Audit a loader in fresh processes on every rank.

    `other` is a loader to compare with, `number` names the trial's log, and `within_s` is a
    deadline after which the trial is killed.
    """
    # Ranks may rightly wait for each other for most of the budget.
    timeout_s = within_s or job.config.measure.timeout_s or options.budget_s + STALL_S
    function = "harness.tasks.audit.rank:audit_rank"
    ranks = job.run_trial(
        function,
        config,
        options,
        other,
        title="Audit",
        number=number,
        timeout_s=timeout_s,
        budget_key=None if within_s else f"audit.budget_s={options.budget_s:g}",
    )
    report: AuditReport = ranks[0].value
    if not report.parts:
        return report

    count, notes = len(report.parts), Notes()
    reports = {}
    options = replace(options, budget_s=options.budget_s / count)
    for pick in report.parts:
        other_part = other and _with_pick(other, pick)
        part = audit_in_trial(
            job,
            _with_pick(config, pick),
            options,
            other_part,
            number,
            within_s and within_s / count,
        )
        reports[pick], notes = part, notes | part.notes
    audit = joined_audit({pick: part.audit for pick, part in reports.items()})
    details = {"loader": "CombinedLoader", "data_loaders": count, "samples": audit.expected}
    epochs_seen = min(part.epochs_seen for part in reports.values())
    thumbnails = {
        f"data.pick={pick}": each
        for pick, part in reports.items()
        for each in part.thumbnails.values()
    }
    return AuditReport(
        audit, notes | Notes(details), thumbnails=thumbnails, epochs_seen=epochs_seen
    )


def _with_pick(config: LoaderConfig, pick: str) -> LoaderConfig:
    data = config.data
    assert isinstance(data, CustomConfig)
    return replace(config, data=replace(data, pick=f"{data.pick}.{pick}" if data.pick else pick))
