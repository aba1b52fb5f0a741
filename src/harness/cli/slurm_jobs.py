"""Asking Slurm about jobs, waiting for one, and cancelling them.

submitit's own waiting is not used. It takes a suspended job for finished, and it waits for good on
one that was preempted, or that `sacct` does not know.
"""

import getpass
import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from harness.system.errors import HarnessError, InputError

FORGOTTEN = "UNKNOWN"  # squeue lists a job for only a few minutes after its end
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",  # one that is requeued is PENDING instead
    "TIMEOUT",
    FORGOTTEN,
)
# Slurm accepts a job that breaks a limit, and keeps it pending for good with such a reason.
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|DependencyNeverSatisfied"
    r"|\w+PerJob(Limit)?|QOSMin\w+"
)
_LONGEST_PAUSE_S = 30
_LONGEST_OUTAGE_S = 1800


class NoAnswerError(HarnessError):
    """One of Slurm's commands failed or hung."""


class Status(NamedTuple):
    state: str
    reason: str = "None"  # why it is pending, in Slurm's words


@dataclass(frozen=True)
class Cluster:
    """The Slurm cluster that jobs are submitted to. `name` is None for the usual one."""

    name: str | None = None

    @property
    def options(self) -> list[str]:
        """The options that point one of Slurm's commands at this cluster."""
        return [f"--clusters={self.name}"] if self.name else []

    def status(self, job_id: str) -> Status:
        try:
            rows = self._queue("%T|%r", "--states=all", f"--jobs={job_id}")
        except NoAnswerError as error:
            if "Invalid job id" not in str(error):
                raise
            rows = []
        return Status(*rows[0]) if rows else Status(self._recorded_state(job_id))

    def unfinished_jobs(self) -> dict[str, str]:
        """Return the name of each of this user's jobs that has not ended, by its id."""
        return dict(self._queue("%i|%j", f"--user={getpass.getuser()}"))

    def cancel(self, *selection: str) -> None:
        """Cancel the jobs that these ids or options of scancel select, if Slurm answers."""
        if selection:
            with suppress(NoAnswerError):
                self._run("scancel", *selection)

    def refuse_if_stuck(self, job_id: str, status: Status) -> None:
        """Cancel a job that Slurm would keep pending for good, and raise an error that says why."""
        if status.state == "PENDING" and _NEVER_STARTS.fullmatch(status.reason):
            self.cancel(job_id)
            raise InputError(
                f"Slurm would never start this job ({status.reason}), so it was cancelled. Check "
                "nodes, slurm.minutes and the other resources against the partition's limits."
            )

    def wait(self, job_id: str, say: Callable[[str], None]) -> str:
        """Wait for a job to end, and return its last state. `say` is told what holds it up."""
        began = answered = time.monotonic()
        said = None
        while True:
            # Ask less often as time passes, since all of a cluster's users share its controller.
            time.sleep(min(max(1, (time.monotonic() - began) / 20), _LONGEST_PAUSE_S))
            try:
                status = self.status(job_id)
            except NoAnswerError as error:
                if time.monotonic() - answered > _LONGEST_OUTAGE_S:
                    raise
                news: str | None = f"{error} Job {job_id} is not affected, so the sweep waits."
            else:
                if status.state in _ENDED:
                    return status.state
                self.refuse_if_stuck(job_id, status)
                answered, news = time.monotonic(), _describe(job_id, status)
            if news and news != said:
                say(news)
            said = news

    def _recorded_state(self, job_id: str) -> str:
        """Return how a job ended according to the accounting database, if the cluster has one."""
        query = "--noheader", "--allocations", "--parsable2", "--format=State", f"--jobs={job_id}"
        with suppress(NoAnswerError):
            words = self._run("sacct", *query).split()  # such as "CANCELLED by 1000"
            if words and words[0] in _ENDED:
                return words[0]
        return FORGOTTEN

    def _queue(self, columns: str, *options: str) -> list[tuple[str, str]]:
        """Return two columns of squeue's table."""
        output = self._run("squeue", "--noheader", "--all", f"--format={columns}", *options)
        return [line.partition("|")[::2] for line in output.splitlines() if "|" in line]

    def _run(self, program: str, *arguments: str) -> str:
        # A user's default filters, such as SQUEUE_PARTITION, would hide our jobs.
        env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
        command = [program, *self.options, *arguments]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", env=env, timeout=60
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NoAnswerError(f"Slurm's {program} gave no answer ({error}).") from None
        if done.returncode:
            raise NoAnswerError(f"Slurm's {program} failed ({' '.join(done.stderr.split())}).")
        return done.stdout


def _describe(job_id: str, status: Status) -> str | None:
    if status.state in ("RUNNING", "COMPLETING") or status == Status("PENDING"):
        return None
    reason = "" if status.reason == "None" else f" ({status.reason})"
    return f"Slurm job {job_id} is {status.state.lower()}{reason}. The sweep waits for it."
