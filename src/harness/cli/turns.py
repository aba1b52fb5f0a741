"""Running a local sweep's benchmarks in turns, so that the machine's drift hits all alike.

Each job's result is saved after every turn, so that an interrupted sweep goes on where it stopped.
"""

from collections.abc import Callable, Sequence

from hydra.types import HydraContext
from omegaconf import DictConfig

from harness.cli.job import JobRun
from harness.cli.sweep_jobs import PlannedJob, compare_jobs, launch
from harness.config.secrets import without_secrets
from harness.report.formatting import figure, unit_of
from harness.report.terminal import console, plain
from harness.results.result import Result
from harness.results.rounds import rounds_until_decided, take_turns
from harness.system.errors import EXIT_INTERRUPTED
from harness.system.notes import Notes
from harness.tasks.bench.task import BenchRun
from harness.tasks.job import Job

_UNFINISHED = "The sweep stopped before this job had all its repeats. Go on with resume=true."


def can_take_turns(job: PlannedJob) -> bool:
    """Say whether a job is a benchmark of several repeats that runs in this process."""
    is_local = job.composed.hydra.launcher._target_.endswith(".BasicLauncher")
    return bool(is_local and job.composed.task.name == "bench" and job.repeat_limits.most > 1)


def run_in_turns(
    context: HydraContext, pending: Sequence[PlannedJob], all_jobs: Sequence[PlannedJob]
) -> None:
    """Run the pending jobs to their end. They are ranked against all jobs of the sweep."""
    jobs = {planned.folder: _JobInTurns(context, planned) for planned in pending}

    def contenders() -> list[list[_JobInTurns]]:
        groups = [group.contenders for group in compare_jobs(all_jobs).groups]
        return [
            [jobs[run.folder] for run in runs if run.folder in jobs]
            for runs in groups
            if runs and runs[0].folder in jobs  # a rival needs the best to take turns with
        ]

    for job in jobs.values():
        job.reopen_if_unfinished()
    earlier = (trial for job in all_jobs if job.earlier for trial in job.earlier.trials)
    first_round = 1 + max((trial.round or 0 for trial in earlier), default=-1)
    console().print(plain(f"\n{len(jobs)} jobs take their repeats in turns.", "bold"))
    rounds = rounds_until_decided(list(jobs.values()), contenders)
    for number, job in take_turns(rounds, first_round):
        job.take_turn(number)

    ranked = {run.folder: run.result for run in compare_jobs(all_jobs).runs}
    for folder, job in jobs.items():
        job.finish(ranked.get(folder))


class _JobInTurns:
    """A benchmark that stays open between its turns."""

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

    def finish(self, as_ranked: Result | None) -> None:
        """Complete, show and publish the result, unless the job has ended or was never opened."""

        def conclude(bench: BenchRun) -> None:
            bench.finish()
            result = bench.job.result
            result.add(Notes({}, self._earlier.warnings if self._earlier else []))
            if as_ranked:  # the ranking corrects advice that the sweep has already tried
                result.details.diagnosis = as_ranked.details.diagnosis

        if self._run and not self.has_failed and self._attempt(conclude):
            self._end(self._run)

    def _attempt(self, work: Callable[[BenchRun], None]) -> bool:
        """Do some work inside Hydra's launcher, which sets the job's folder and environment.

        A job whose work fails is ended. This returns whether the work succeeded.
        """

        def in_launcher(composed: DictConfig) -> None:
            self._run = self._run or JobRun(composed, keeps_logs=self._earlier is not None)
            self.has_failed = not self._run.attempt(lambda job: work(self._open(job)))

        planned = self._planned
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
        console().print(plain(f"\n{self._planned.heading}", "bold"))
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
