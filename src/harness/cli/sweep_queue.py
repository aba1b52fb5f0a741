"""Queueing a whole sweep in Slurm at once, for `slurm.wait=false`.

No process of ours stays behind. Slurm keeps the jobs in order, and one more job writes the report.
"""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.types import HydraContext

from harness.cli import slurm
from harness.cli.slurm import Cluster, NoAnswerError
from harness.cli.sweep_jobs import PlannedJob, collect_result, conclude, say, submit
from harness.config.compose import quote
from harness.config.hydra_private import slurm_executor
from harness.report.html import PAGE_FILE
from harness.results.result import RESULT_FILE
from harness.storage.outputs import free_path, remove_if_ours
from harness.system.errors import HarnessError, InputError
from harness.system.placement import launcher_placement

# The report's job takes these from the sweep's jobs. They say where it runs, not how large it is.
_SITE_SETTINGS = ("partition", "account", "qos", "constraint", "exclude", "comment", "setup")
_SITE_OPTIONS = (*_SITE_SETTINGS, "reservation", "clusters", "wckey", "export")
_REPORT_MINUTES = 30
_REPORT_MEMORY_GB = 4


def require_none_queued(cluster: Cluster, folder: Path) -> None:
    """Refuse to run a sweep into a folder that queued jobs are going to write to."""
    mark = f"-{slurm.folder_tag(folder)}-"
    if ids := [job_id for job_id, name in cluster.unfinished_jobs().items() if mark in name]:
        raise InputError(
            f"A sweep into {folder} is still in Slurm's queue. Wait for it to end, or cancel it "
            f"with: {shlex.join(['scancel', *cluster.options, *ids])}"
        )


def queue_sweep(
    context: HydraContext,
    jobs: Sequence[PlannedJob],
    pending: Sequence[PlannedJob],
    folder: Path,
    parallel: int,
) -> int:
    """Queue the pending jobs and the report. Return 0, or the status of a job that was refused."""
    cluster, name = slurm.cluster_of(jobs[0].composed), f"harness-{slurm.folder_tag(folder)}"
    queued: dict[str, PlannedJob] = {}  # by Slurm's id
    exit_code = 0
    try:
        for job in pending:
            try:
                job_id = _submit_in_line(context, job, f"{name}-{len(queued) % parallel}")
                queued[job_id] = job
                with suppress(NoAnswerError):
                    cluster.refuse_if_stuck(job_id, cluster.status(job_id))
                say(f"{job.heading} (queued as Slurm job {job_id})")
            except Exception as error:
                queued = {job_id: other for job_id, other in queued.items() if other is not job}
                say(job.heading)
                exit_code = collect_result(job, launch_error=error).exit_code
        if not queued:
            return conclude(jobs, folder, has_news=bool(pending))
        report_id = _submit_report(jobs, queued, folder, f"{name}-report")
    except KeyboardInterrupt:  # half a sweep would get no report
        cluster.cancel(*queued)
        raise

    follow = ["squeue", *cluster.options, f"--jobs={','.join([*queued, report_id])}"]
    say(
        f"\nThe sweep is queued, and you can log out. Slurm job {report_id} writes the report when "
        "the others have ended."
    )
    say(f"Follow it: {shlex.join(follow)}")
    say(f"Cancel it: {shlex.join(['scancel', *cluster.options, *queued])}")
    say(f"Report: {free_path(folder / PAGE_FILE)}")
    return exit_code


def _submit_in_line(context: HydraContext, job: PlannedJob, name: str) -> str:
    """Submit a job that starts when all earlier jobs of this name have ended, and return its id.

    In a chain of `afterany` dependencies, cancelling a pending job would start the next too soon.
    """
    slurm.cancel_by_name(job.composed)  # a sweep that was killed may have left it running
    remove_if_ours(job.folder / RESULT_FILE)
    settings = slurm.launcher_settings(job.composed)
    options = settings["additional_parameters"]
    options["dependency"] = ",".join(filter(None, [options.get("dependency"), "singleton"]))
    options.pop("job-name", None)
    options["job_name"] = name
    return submit(context, job, settings)


def _submit_report(
    jobs: Sequence[PlannedJob], queued: dict[str, PlannedJob], folder: Path, name: str
) -> str:
    """Submit the job that writes the report when all others have ended, and return its id."""
    first = next(iter(queued.values())).composed
    cluster, full_size = slurm.cluster_of(first), slurm.launcher_settings(first)

    def submit_with(settings: dict[str, Any]) -> str:
        options = settings["additional_parameters"] | {"dependency": f"afterany:{':'.join(queued)}"}
        own = {"name": name, "submitit_folder": folder / slurm.LOGS}
        executor = slurm_executor(settings | own | {"additional_parameters": options})
        with slurm.outside_this_job():
            job_id = str(executor.submit(write_report, jobs, queued, folder).job_id)
        with suppress(NoAnswerError):
            cluster.refuse_if_stuck(job_id, cluster.status(job_id))
        return job_id

    try:
        return submit_with(_one_core(full_size))
    except (HarnessError, RuntimeError):  # some partitions take only jobs that ask for a GPU
        say(
            "Slurm refused a one-core job for the report, so it asks for the first job's resources."
        )
    try:
        return submit_with(full_size)
    except (HarnessError, RuntimeError) as error:
        by_hand = shlex.join(["harness", "task=report", f"report.runs={quote(str(folder))}"])
        raise HarnessError(
            f"Slurm jobs {', '.join(queued)} are queued, but the job for their report was refused "
            f"({' '.join(str(error).split())}). When they have ended, run: {by_hand}"
        ) from None


def _one_core(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the launcher's settings for a short job of one core, where the sweep's jobs run."""
    options = settings["additional_parameters"]
    return {key: settings[key] for key in _SITE_SETTINGS} | {
        # This undoes the export that prepare_launcher added for the larger job.
        "setup": [*(settings["setup"] or []), "export SRUN_CPUS_PER_TASK=1"],
        "cpus_per_task": 1,
        "mem_gb": settings["mem_gb"] and min(settings["mem_gb"], _REPORT_MEMORY_GB),
        "timeout_min": min(settings["timeout_min"], _REPORT_MINUTES),
        "signal_delay_s": 1,  # it has nothing to save before its time limit
        "max_num_timeout": 0,
        "additional_parameters": {key: options[key] for key in _SITE_OPTIONS if key in options},
    }


def write_report(jobs: Sequence[PlannedJob], queued: dict[str, PlannedJob], folder: Path) -> None:
    """Record what became of each queued job, and compare all jobs. This runs as a Slurm job."""
    if launcher_placement().rank != 0:
        return
    for job_id, job in queued.items():
        say(f"\n{job.heading}")
        state = None
        with suppress(NoAnswerError):  # the state only explains a failure
            state = slurm.cluster_of(job.composed).status(job_id).state
        collect_result(job, slurm_state=state)
    conclude(jobs, folder, has_news=True)
