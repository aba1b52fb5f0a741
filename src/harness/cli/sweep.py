"""Running a sweep: every job leaves a result, whatever becomes of it, and the rest go on.

A sweep runs in rounds. Local benchmarks take one repeat a round, so that the machine's drift hits
all alike, and any other job runs whole in the first round. With `parallel`, that one round runs in
forked processes. With `slurm.wait=false` it is handed to Slurm: see `sweep_queue`.
"""

import json
import multiprocessing
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig

from harness.cli import slurm
from harness.cli.job import JobRun, interruptible, require_swept_keys_apply
from harness.cli.sweep_jobs import (
    PlannedJob,
    collect_result,
    compare_jobs,
    conclude,
    launch,
    plan_jobs,
    say,
    show_ranking,
    submit,
)
from harness.cli.sweep_queue import queue_sweep, require_none_queued
from harness.config.compose import to_settings, without_hydra
from harness.config.secrets import without_secrets
from harness.config.settings import SHOWING_TASKS
from harness.report.formatting import counted, figure, unit_of
from harness.report.terminal import console, plain
from harness.results.result import RESULT_FILE, Result
from harness.results.rounds import RepeatLimits, rounds_until_decided, take_turns
from harness.storage.outputs import remove_if_ours
from harness.system.errors import EXIT_INTERRUPTED, InputError, require_at_least
from harness.system.notes import Notes
from harness.system.placement import launcher_placement
from harness.tasks.bench.task import BenchRun
from harness.tasks.job import Job

_UNFINISHED = "The sweep stopped before this job had all its repeats. Go on with resume=true."


def run_sweep(context: HydraContext, sweep_config: DictConfig, arguments: list[str]) -> int:
    """Run the jobs that are not finished yet, compare all of them, and return the exit status."""
    folder = Path(sweep_config.hydra.sweep.dir).expanduser().absolute()
    jobs = plan_jobs(context, sweep_config, arguments, folder)
    resume, parallel = jobs[0].composed.resume, jobs[0].composed.parallel
    _check_jobs(jobs, parallel)
    if slurm.is_slurm(jobs[0].composed):
        require_none_queued(slurm.cluster_of(jobs[0].composed), folder)
    pending = [job for job in jobs if not job.is_finished]

    placement = launcher_placement()
    if placement.world_size > 1:
        pending = _agree_on_pending(jobs, pending)
        if placement.rank != 0:
            return _follow_leader(context, pending)

    if resume:
        kept = sum(len(job.earlier.trials) for job in pending if job.earlier and job.continues)
        others = f" The others keep the {counted(kept, 'repeat')} that they have." if kept else ""
        say(f"{len(jobs) - len(pending)} of {len(jobs)} jobs are already finished.{others}")
    try:
        with interruptible():
            if not _waits(jobs[0]):
                return queue_sweep(context, jobs, pending, folder, parallel)
            if parallel > 1:
                _run_in_parallel(context, pending, parallel)
            else:
                _run_in_rounds(context, pending, jobs)
    except KeyboardInterrupt:
        show_ranking(jobs, folder)
        say(f"Interrupted. To go on, run it again with: resume=true hydra.sweep.dir={folder}")
        return EXIT_INTERRUPTED

    return conclude(jobs, folder, has_news=bool(pending))


def _check_jobs(jobs: Sequence[PlannedJob], parallel: int) -> None:
    """Check all that a login node can know, before anything is queued."""
    require_at_least("parallel", parallel, 1)
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    if parallel > 1 and (launcher_placement().world_size > 1 or not can_fork):
        raise InputError(f"parallel={parallel} can't work under torchrun, srun or Windows.")
    if len({_waits(job) for job in jobs}) > 1:
        raise InputError("slurm.wait is for the sweep as a whole. Give it one value.")
    if slurm.is_slurm(jobs[0].composed) and launcher_placement().world_size > 1:
        raise InputError(
            "Under srun or torchrun, every task would submit the same jobs. Run the command once, "
            "or leave the launcher out to measure on these tasks."
        )
    for job in jobs:
        if job.composed.task.name in SHOWING_TASKS:
            raise InputError(
                f"task={job.composed.task.name} can't be swept or submitted. Run it alone."
            )
        if job.config.get("data", {}).get("command"):  # a script's loader is always a ready one
            require_swept_keys_apply(job.composed, job.label)
        if slurm.is_submitted(job.composed):
            to_settings(without_hydra(job.composed)).check_inputs()
            slurm.prepare_launcher(job.composed, job.folder)


def _waits(job: PlannedJob) -> bool:
    """Say whether the command stays until this job has ended."""
    settings = job.composed.slurm
    return not (slurm.is_slurm(job.composed) and settings and not settings.wait)


def _agree_on_pending(jobs: list[PlannedJob], pending: list[PlannedJob]) -> list[PlannedJob]:
    """Return the same jobs on every rank of srun or torchrun, whatever each saw on disk."""
    from harness.trials.distributed_group import agreed  # brings in torch

    numbers = json.loads(agreed("pending", json.dumps([job.number for job in pending])))
    return [jobs[number] for number in numbers]


def _follow_leader(context: HydraContext, jobs: Sequence[PlannedJob]) -> int:
    """Take part in each job as a rank other than 0, which alone writes and shows results."""
    for job in jobs:
        if launch(context, job) == EXIT_INTERRUPTED:
            return EXIT_INTERRUPTED
    return 0


def _run_and_collect(context: HydraContext, job: PlannedJob) -> None:
    """Run a job, and write a failed result for it if it leaves none."""
    submitted = slurm.is_submitted(job.composed)
    heading = job.heading
    if submitted:
        heading += f" (submitted; logs in {job.folder / slurm.LOGS})"
    say(f"\n{heading}")

    launch_error = slurm_state = None
    try:
        if slurm.is_slurm(job.composed):
            slurm_state = _run_on_slurm(context, job)
        else:
            remove_if_ours(job.folder / RESULT_FILE)
            if launch(context, job) == EXIT_INTERRUPTED and not submitted:
                raise KeyboardInterrupt
    except Exception as error:
        launch_error = error
    collect_result(job, launch_error, slurm_state)


def _run_on_slurm(context: HydraContext, job: PlannedJob) -> str:
    """Submit a job, wait for it, and return the state that it ended in."""
    slurm.cancel_by_name(job.composed)  # a sweep that was killed may have left it running
    remove_if_ours(job.folder / RESULT_FILE)
    try:
        job_id = submit(context, job, slurm.launcher_settings(job.composed))
        return slurm.cluster_of(job.composed).wait(job_id, say)
    except BaseException:
        slurm.cancel_by_name(job.composed)  # Ctrl-C may come before we know the job's id
        raise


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


def _run_in_rounds(
    context: HydraContext, pending: Sequence[PlannedJob], all_jobs: Sequence[PlannedJob]
) -> None:
    """Run the pending jobs to their end. They are ranked against all jobs of the sweep."""
    may_take_turns = len(all_jobs) > 1 and launcher_placement().world_size == 1
    in_turns = {
        job.folder: _JobInTurns(context, job)
        for job in pending
        if may_take_turns and _can_take_turns(job)
    }
    jobs: list[_WholeJob | _JobInTurns] = [
        *(_WholeJob(context, job) for job in pending if job.folder not in in_turns),
        *in_turns.values(),
    ]

    def contenders() -> list[list[_JobInTurns]]:
        groups = compare_jobs(all_jobs).groups if in_turns else []
        return [
            [in_turns[run.folder] for run in runs if run.folder in in_turns]
            for runs in (group.contenders for group in groups)
            if runs and runs[0].folder in in_turns  # a rival needs the best to take turns with
        ]

    for job in in_turns.values():
        job.reopen_if_unfinished()
    if in_turns:
        say(f"\n{len(in_turns)} jobs take their repeats in turns.")
    earlier = (trial for job in all_jobs if job.earlier for trial in job.earlier.trials)
    first_round = 1 + max((trial.round or 0 for trial in earlier), default=-1)
    for number, due in take_turns(rounds_until_decided(jobs, contenders), first_round):
        due.take_turn(number)

    advice = {run.folder: run.advice for run in compare_jobs(all_jobs).runs} if in_turns else {}
    for folder, job in in_turns.items():
        job.finish(advice.get(folder))


def _can_take_turns(job: PlannedJob) -> bool:
    """Say whether a job is a benchmark of several repeats that runs in this process."""
    is_local = job.composed.hydra.launcher._target_.endswith(".BasicLauncher")
    return bool(is_local and job.composed.task.name == "bench" and job.repeat_limits.most > 1)


class _WholeJob:
    """A job that runs from start to end in its only turn."""

    def __init__(self, context: HydraContext, planned: PlannedJob) -> None:
        self._context, self._planned = context, planned
        self.limits, self.taken, self.has_failed = RepeatLimits(1, 1), 0, False

    def take_turn(self, round_number: int) -> None:
        _run_and_collect(self._context, self._planned)
        self.taken = 1


class _JobInTurns:
    """A benchmark that stays open between its turns.

    Its result is saved after every turn, so that an interrupted sweep goes on where it stopped.
    """

    def __init__(self, context: HydraContext, planned: PlannedJob) -> None:
        self._context, self._planned = context, planned
        self._earlier = planned.earlier if planned.continues else None
        self._run: JobRun | None = None
        self._bench: BenchRun | None = None
        self.limits = planned.repeat_limits
        self.taken = len(self._earlier.trials) if self._earlier else 0
        self.has_failed = False

    def reopen_if_unfinished(self) -> None:
        """Open a job that was interrupted. It must be finished even if it needs no more turns."""
        if self._earlier and self._earlier.details.sweep and self._earlier.details.sweep.unfinished:
            self._attempt(lambda bench: None)

    def take_turn(self, round_number: int) -> None:
        def add_repeat(bench: BenchRun) -> None:
            bench.add_repeat(self.limits.most, round_number)
            self._earlier = None  # the new trial has brought the loader's warnings again
            result = bench.job.result
            self.taken = len(result.trials)
            self._save_progress(bench.result_so_far())
            rate = f"{figure(result.trials[-1].samples_per_s)} {unit_of(result)}/s"
            extra = " (it was undecided)" if self.taken > self.limits.least else ""
            console().print(plain(f"  Repeat {self.taken} of {self._planned.label}: {rate}{extra}"))

        self._attempt(add_repeat)

    def finish(self, advice: str | None) -> None:
        """Complete, show and publish the result, unless the job has ended or was never opened.

        `advice` replaces that of its diagnosis, if the sweep has already tried that.
        """

        def conclude(bench: BenchRun) -> None:
            bench.finish()
            result = bench.job.result
            result.add(Notes({}, self._earlier.warnings if self._earlier else []))
            if advice and result.details.diagnosis:
                result.details.diagnosis.advice = advice

        if self._run and not self.has_failed and self._attempt(conclude):
            self._end(self._run)

    def _attempt(self, work: Callable[[BenchRun], None]) -> bool:
        """Do some work inside Hydra's launcher, which sets the job's folder and environment.

        A job whose work fails is ended. This returns whether the work succeeded.
        """

        planned = self._planned

        def in_launcher(composed: DictConfig) -> None:
            self._run = self._run or JobRun(
                composed, planned.sweep, keeps_logs=self._earlier is not None
            )
            self.has_failed = not self._run.attempt(lambda job: work(self._open(job)))

        launch(self._context, planned, in_launcher)
        assert self._run
        if self._run.result.exit_code == EXIT_INTERRUPTED:
            if not self.taken:  # otherwise its last turn has saved all that it has
                without_secrets(self._run.result).write(planned.folder)
            raise KeyboardInterrupt
        if self.has_failed:
            self._end(self._run)
        return not self.has_failed

    def _end(self, run: JobRun) -> None:
        say(f"\n{self._planned.heading}")
        run.finish()

    def _open(self, job: Job) -> BenchRun:
        if self._bench is None:
            self._bench = BenchRun(job)
            if self._earlier and not self._bench.continue_from(self._earlier):
                job.progress.note(f"The data has changed, so {self._planned.label} starts again.")
                self._earlier, self.taken = None, 0
            if sweep := job.result.details.sweep:
                sweep.most_repeats, sweep.looks = self.limits.most, self.limits.looks
        return self._bench

    def _save_progress(self, result: Result) -> None:
        """Write what there is so far. It is ranked once it has its least repeats."""
        assert result.details.sweep
        result.details.sweep.unfinished = True
        if self.taken < self.limits.least:
            result.fail(KeyboardInterrupt(_UNFINISHED))
        without_secrets(result).write(self._planned.folder)
