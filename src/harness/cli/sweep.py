"""Running a sweep: every job leaves a result, whatever becomes of it, and the rest go on."""

import json
import multiprocessing
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from harness.cli import slurm
from harness.cli.job import (
    SHOWING_TASKS,
    interruptible,
    record,
    run_job,
    send_to_wandb,
    sweep_details,
)
from harness.cli.sweep_jobs import SweepJob, plan_jobs
from harness.config.compose import to_settings, without_hydra
from harness.report.comparison import compare
from harness.report.summary import print_summary
from harness.report.terminal import console, plain
from harness.results.reading import read_results
from harness.results.record import RESULT_FILE, Result
from harness.system.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    InputError,
    require_at_least,
)
from harness.system.placement import launcher_placement
from harness.tasks.report import PAGE_FILE, present


def run_sweep(context: HydraContext, master: DictConfig, arguments: list[str]) -> int:
    folder = Path(master.hydra.sweep.dir).expanduser().absolute()
    jobs = plan_jobs(context, master, arguments, folder)
    resume, parallel = jobs[0].composed.resume, jobs[0].composed.parallel
    _check(jobs, parallel)
    pending = [job for job in jobs if not (resume and job.earlier and job.earlier.status == "ok")]

    placement = launcher_placement()
    if placement.world_size > 1:
        from harness.trials.store import agreed  # brings in torch

        numbers = json.loads(agreed("pending", json.dumps([job.number for job in pending])))
        pending = [jobs[number] for number in numbers]
        if placement.rank:
            for job in pending:
                if _hand_over(context, job) == EXIT_INTERRUPTED:
                    return EXIT_INTERRUPTED
            return 0

    if resume:
        _say(f"{len(jobs) - len(pending)} of {len(jobs)} jobs are already finished.")
    try:
        with interruptible():
            if parallel == 1:
                for job in pending:
                    _run(context, job)
            else:
                _run_together(context, pending, parallel)
    except KeyboardInterrupt:
        _show(jobs, folder)
        _say(f"Interrupted. To go on, run it again with: resume=true hydra.sweep.dir={folder}")
        return EXIT_INTERRUPTED
    return _exit_code(_show(jobs, folder))


def _check(jobs: Sequence[SweepJob], parallel: int) -> None:
    """Before anything is queued, check all that a login node can know."""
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


def _hand_over(context: HydraContext, job: SweepJob) -> Any:
    """Run the job through a launcher of its own, so that its resources can be swept too."""
    launcher = Plugins.instance().instantiate_launcher(context, run_job, job.composed)
    return launcher.launch([job.overrides], initial_job_idx=job.number)[0].return_value


def _run(context: HydraContext, job: SweepJob) -> None:
    submitted = slurm.is_submitted(job.composed)
    where = f" (submitted; logs in {job.folder / '.submitit'})" if submitted else ""
    _say(f"\nJob {job.position}{': ' * bool(job.label)}{job.label}{where}")
    trouble = None
    try:
        with slurm.attended(job.composed):
            (job.folder / RESULT_FILE).unlink(missing_ok=True)
            if _hand_over(context, job) == EXIT_INTERRUPTED and not submitted:
                raise KeyboardInterrupt
    except Exception as error:
        trouble = error

    result = read_results([job.folder])[0].get(job.folder / RESULT_FILE)
    if result is None:
        result = Result(overrides=job.own_overrides, config=job.config)
        result.details["sweep"] = sweep_details(Path(job.composed.hydra.sweep.dir), job.label)
        result.fail(slurm.lost_job(trouble, job.folder))
        job.folder.mkdir(parents=True, exist_ok=True)
        result = record(result, job.folder)
    elif submitted:
        print_summary(result, job.folder)
    if "wandb" not in result.details:  # the job was ended before it got that far
        send_to_wandb(result, job.folder)


def _run_together(context: HydraContext, jobs: Sequence[SweepJob], limit: int) -> None:
    def child(job: SweepJob) -> None:
        with suppress(KeyboardInterrupt):
            _run(context, job)

    running: dict[Any, Any] = {}
    try:
        for job in jobs:
            if len(running) == limit:
                running.pop(wait(running)[0]).join()
            process = multiprocessing.get_context("fork").Process(target=child, args=(job,))
            process.start()
            running[process.sentinel] = process
        for process in running.values():
            process.join()
    finally:
        for process in running.values():
            process.terminate()
            process.join()


def _show(jobs: Sequence[SweepJob], folder: Path) -> list[Result]:
    results = read_results([job.folder for job in jobs if job.folder.exists()])[0]
    if results:
        present(compare(results), folder / PAGE_FILE)
    return [own for path, own in results.items() if any(path.parent == j.folder for j in jobs)]


def _exit_code(results: Sequence[Result]) -> int:
    """A job that this machine can't run is no failure, unless none could run."""
    codes = {result.exit_code for result in results if result.status != "unsupported"}
    if not codes:
        return EXIT_BAD_INPUT
    failures = codes - {0}
    return max(codes) if len(failures) < 2 and EXIT_INTERRUPTED not in codes else EXIT_FAILED


def _say(text: str) -> None:
    console().print(plain(text, "bold"))
