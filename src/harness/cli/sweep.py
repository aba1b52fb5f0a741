"""Running a sweep: every job leaves a result, whatever becomes of it, and the rest go on."""

import json
import multiprocessing
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig

from harness.cli import slurm
from harness.cli.job import (
    interruptible,
    run_job,
    save_and_show,
    send_to_wandb,
    sweep_details,
    wandb_settings,
)
from harness.cli.sweep_jobs import PlannedJob, compare_jobs, launch, plan_jobs
from harness.cli.turns import can_take_turns, run_in_turns
from harness.config.compose import to_settings, without_hydra
from harness.config.secrets import redact, secret_values
from harness.config.settings import SHOWING_TASKS
from harness.report.comparison import Comparison
from harness.report.spreadsheet import ranking_rows
from harness.report.summary import print_summary, print_wandb, print_warnings
from harness.report.terminal import console, plain
from harness.report.wandb.publish import publish_ranking
from harness.results.reading import read_results
from harness.results.result import RESULT_FILE, Result
from harness.system.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    InputError,
    require_at_least,
)
from harness.system.placement import launcher_placement
from harness.tasks.report import PAGE_FILE, show_comparison


def run_sweep(context: HydraContext, sweep_config: DictConfig, arguments: list[str]) -> int:
    """Run the jobs that are not finished yet, compare all of them, and return the exit status."""
    folder = Path(sweep_config.hydra.sweep.dir).expanduser().absolute()
    jobs = plan_jobs(context, sweep_config, arguments, folder)
    resume, parallel = jobs[0].composed.resume, jobs[0].composed.parallel
    _check_jobs(jobs, parallel)
    pending = [job for job in jobs if not job.is_finished]

    placement = launcher_placement()
    if placement.world_size > 1:
        pending = _agree_on_pending(jobs, pending)
        if placement.rank != 0:
            return _follow_leader(context, pending)

    if resume:
        _say(f"{len(jobs) - len(pending)} of {len(jobs)} jobs are already finished.")
    try:
        with interruptible():
            if parallel > 1:
                _run_in_parallel(context, pending, parallel)
            else:
                may_take_turns = len(jobs) > 1 and placement.world_size == 1
                in_turns = [job for job in pending if may_take_turns and can_take_turns(job)]
                for job in pending:
                    if job not in in_turns:
                        _run_and_collect(context, job)
                if in_turns:
                    run_in_turns(context, in_turns, jobs)
    except KeyboardInterrupt:
        _show_ranking(jobs, folder)
        _say(f"Interrupted. To go on, run it again with: resume=true hydra.sweep.dir={folder}")
        return EXIT_INTERRUPTED

    comparison = _show_ranking(jobs, folder)
    if pending and len(jobs) > 1 and comparison.groups:
        _send_ranking_to_wandb(comparison, folder)
    job_folders = {job.folder for job in jobs}
    return _exit_code([run.result for run in comparison.runs if run.folder in job_folders])


def _check_jobs(jobs: Sequence[PlannedJob], parallel: int) -> None:
    """Check all that a login node can know, before anything is queued."""
    require_at_least("parallel", parallel, 1)
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    if parallel > 1 and (launcher_placement().world_size > 1 or not can_fork):
        raise InputError(f"parallel={parallel} can't work under torchrun, srun or Windows.")
    for job in jobs:
        if job.composed.task.name in SHOWING_TASKS:
            raise InputError(
                f"task={job.composed.task.name} can't be swept or submitted. Run it alone."
            )
        if slurm.is_submitted(job.composed):
            to_settings(without_hydra(job.composed)).check_inputs()
            slurm.prepare_launcher(job.composed, job.folder)


def _agree_on_pending(jobs: list[PlannedJob], pending: list[PlannedJob]) -> list[PlannedJob]:
    """Return the same jobs on every rank of srun or torchrun, whatever each saw on disk."""
    from harness.trials.store import agreed  # brings in torch

    numbers = json.loads(agreed("pending", json.dumps([job.number for job in pending])))
    return [jobs[number] for number in numbers]


def _follow_leader(context: HydraContext, jobs: Sequence[PlannedJob]) -> int:
    """Take part in each job as a rank other than 0, which alone writes and shows results."""
    for job in jobs:
        if launch(context, job, run_job) == EXIT_INTERRUPTED:
            return EXIT_INTERRUPTED
    return 0


def _run_and_collect(context: HydraContext, job: PlannedJob) -> None:
    """Run a job, and write a failed result for it if it leaves none."""
    submitted = slurm.is_submitted(job.composed)
    heading = job.heading
    if submitted:
        heading += f" (submitted; logs in {job.folder / '.submitit'})"
    _say(f"\n{heading}")

    launch_error = None
    try:
        with slurm.watching_job(job.composed):
            (job.folder / RESULT_FILE).unlink(missing_ok=True)
            if launch(context, job, run_job) == EXIT_INTERRUPTED and not submitted:
                raise KeyboardInterrupt
    except Exception as error:
        launch_error = error

    result = read_results([job.folder])[0].get(job.folder / RESULT_FILE)
    if result is None:
        result = Result(overrides=job.task_overrides, config=job.config)
        result.details.sweep = sweep_details(Path(job.composed.hydra.sweep.dir), job.label)
        result.fail(slurm.explain_lost_job(launch_error, job.folder))
        job.folder.mkdir(parents=True, exist_ok=True)
        result = save_and_show(result, job.folder)
    elif submitted:  # its own summary went to its log
        print_summary(result, job.folder)
    if result.details.wandb is None:  # the job was ended before it got that far
        send_to_wandb(result, job.folder)


def _run_in_parallel(context: HydraContext, jobs: Sequence[PlannedJob], limit: int) -> None:
    """Run each job in a forked process, with at most `limit` of them at a time."""

    def child(job: PlannedJob) -> None:
        with suppress(KeyboardInterrupt):
            _run_and_collect(context, job)

    running: dict[Any, BaseProcess] = {}  # by sentinel
    try:
        for job in jobs:
            if len(running) == limit:
                running.pop(wait(running)[0]).join()
            process = multiprocessing.get_context("fork").Process(target=child, args=(job,))
            process.start()
            running[process.sentinel] = process
        for started in running.values():
            started.join()
    finally:
        for started in running.values():
            started.terminate()
            started.join()


def _show_ranking(jobs: Sequence[PlannedJob], folder: Path) -> Comparison:
    comparison = compare_jobs(jobs)
    if comparison.runs:
        show_comparison(comparison, folder / PAGE_FILE)
    return comparison


def _send_ranking_to_wandb(comparison: Comparison, folder: Path) -> None:
    """Log the ranking as one more W&B run, in the group of the sweep's jobs."""
    with suppress(KeyboardInterrupt):  # the user won't wait
        settings = wandb_settings(comparison.groups[0].runs[0].result)
        name = sweep_details(folder, "").name
        rows = ranking_rows(comparison)
        notes = publish_ranking(settings, folder, name, comparison.answers, rows)
        print_warnings(redact(notes.warnings, secret_values({})))
        print_wandb(notes.details["wandb"])


def _exit_code(results: Sequence[Result]) -> int:
    """Return the status that the failed jobs share, or the general one if they differ.

    A job that this machine can't run is no failure, unless none could run.
    """
    codes = {result.exit_code for result in results if result.status != "unsupported"}
    if not codes:
        return EXIT_BAD_INPUT
    if len(codes - {0}) > 1 or EXIT_INTERRUPTED in codes:
        return EXIT_FAILED
    return max(codes)


def _say(text: str) -> None:
    console().print(plain(text, "bold"))
