"""Collecting the result of each job of a sweep, and comparing them at its end."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.cli import slurm
from harness.cli.job import save_and_show, send_to_wandb, sweep_details, wandb_settings
from harness.cli.sweep_jobs import PlannedJob, compare_jobs
from harness.config.secrets import redact, secret_values
from harness.report.comparison import Comparison
from harness.report.summary import print_summary, print_wandb, print_warnings
from harness.report.terminal import console, plain
from harness.report.wandb.publish import publish_ranking
from harness.results.reading import read_results
from harness.results.result import RESULT_FILE, Result
from harness.system.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED
from harness.tasks.report import PAGE_FILE, show_comparison


def collect_result(
    job: PlannedJob, launch_error: Exception | None = None, slurm_state: str | None = None
) -> Result:
    """Return the result of a job that has ended, after writing a failed one if it left none."""
    ended_by_slurm = slurm.explain_state(slurm_state)
    result = read_results([job.folder])[0].get(job.folder / RESULT_FILE)
    if result is None:
        result = Result(overrides=job.task_overrides, config=job.config)
        result.details.sweep = sweep_details(Path(job.composed.hydra.sweep.dir), job.label)
        result.fail(ended_by_slurm or slurm.explain_lost_job(launch_error, job.folder))
        job.folder.mkdir(parents=True, exist_ok=True)
        result = save_and_show(result, job.folder)
    elif ended_by_slurm and result.exit_code == EXIT_INTERRUPTED:  # the job saw only a signal
        result.fail(ended_by_slurm)
        result = save_and_show(result, job.folder)
    elif slurm.is_submitted(job.composed):  # its own summary went to its log
        print_summary(result, job.folder)
    if result.details.wandb is None:  # the job was ended before it got that far
        send_to_wandb(result, job.folder)
    return result


def conclude(jobs: Sequence[PlannedJob], folder: Path, has_news: bool) -> int:
    """Show and write the ranking, and return the sweep's exit status.

    `has_news` says that some job ran this time, so that W&B lacks this ranking.
    """
    comparison = show_ranking(jobs, folder)
    if has_news and len(jobs) > 1 and comparison.groups:
        _send_ranking_to_wandb(comparison, folder)
    job_folders = {job.folder for job in jobs}
    return _exit_code([run.result for run in comparison.runs if run.folder in job_folders])


def show_ranking(jobs: Sequence[PlannedJob], folder: Path) -> Comparison:
    comparison = compare_jobs(jobs)
    if comparison.runs:
        show_comparison(comparison, folder / PAGE_FILE)
    return comparison


def _send_ranking_to_wandb(comparison: Comparison, folder: Path) -> None:
    """Log the ranking as one more W&B run, in the group of the sweep's jobs."""
    with suppress(KeyboardInterrupt):  # the user won't wait
        settings = wandb_settings(comparison.groups[0].runs[0].result)
        name = sweep_details(folder, "").name
        notes = publish_ranking(settings, folder, name, comparison)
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


def say(text: str) -> None:
    """Print a line about the sweep itself, which stands out from its jobs' output."""
    console().print(plain(text, "bold"))
