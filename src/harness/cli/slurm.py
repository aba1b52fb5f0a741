"""Submitting Slurm jobs through submitit, waiting for them and cancelling them.

submitit's own waiting is not used. It takes a suspended job for finished, and it waits for good on
one that was preempted, or that `sacct` does not know.
"""

import getpass
import hashlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from harness.config.compose import resolved
from harness.config.settings import require_one_line
from harness.system.errors import DeadlineError, HarnessError, InputError, UnsupportedError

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
    r"Partition(Config|TimeLimit)|BadConstraints|DependencyNeverSatisfied"
    r"|\w+PerJob(Limit)?|QOSMin\w+"
)
_LONGEST_PAUSE_S = 30
_LONGEST_OUTAGE_S = 1800

LOGS = ".submitit"  # in a job's folder
TIME_LIMIT_MESSAGE = "The job reached Slurm's time limit. Raise slurm.minutes."
_ENDED_BY_SLURM = {
    "CANCELLED": "The job was cancelled in Slurm. To run it again, resume the sweep.",
    "PREEMPTED": "Slurm preempted the job, and did not requeue it. Resume the sweep, if need be "
    "with another slurm.partition or slurm.qos.",
    "OUT_OF_MEMORY": "The job used more memory than Slurm had given it. Raise slurm.memory_gb.",
    "NODE_FAIL": "One of the job's nodes failed. To run it again, resume the sweep.",
}
# These say how to reach Slurm, or are the user's own defaults. They describe no job.
_USERS_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_", "SUBMITIT_PREEMPT")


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
        if status.state == "PENDING" and self._never_starts(job_id, status.reason):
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

    def _never_starts(self, job_id: str, reason: str) -> bool:
        if reason != "PartitionNodeLimit":
            return bool(_NEVER_STARTS.fullmatch(reason))
        # Slurm also gives this reason while nodes are down or drained, and those may come back.
        with suppress(NoAnswerError, ValueError):
            ((nodes, partitions),) = self._queue("%D|%P", f"--jobs={job_id}")
            return not any(self._admits(name, int(nodes)) for name in partitions.split(","))
        return False

    def _admits(self, partition: str, nodes: int) -> bool:
        """Say whether a partition could run a job of this many nodes, if all its nodes were up."""
        text = self._run("scontrol", "--all", "show", "partition", partition)
        limits = {key: int(n) for key, n in re.findall(r"\b(Min|Max|Total)Nodes=(\d+)\b", text)}
        most = min(limits.get("Max", nodes), limits.get("Total", nodes))
        return limits.get("Min", 0) <= nodes <= most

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


def is_slurm(composed: DictConfig) -> bool:
    return bool(composed.hydra.launcher._target_.endswith(".SlurmLauncher"))


def is_submitted(composed: DictConfig) -> bool:
    """Say whether jobs run in processes of their own, with their output in a log."""
    return "submitit" in composed.hydra.launcher._target_


def prepare_launcher(composed: DictConfig, folder: Path) -> None:
    """Check that the launcher can work here, and adjust its settings for this job's folder."""
    launcher = composed.hydra.launcher
    launcher.submitit_folder = str(folder / LOGS).replace("${", "\\${")
    if not is_slurm(composed):
        if launcher.tasks_per_node > 1:
            raise InputError("submitit_local's tasks can't join each other. Use ranks=N instead.")
        return
    _check_batch_options(launcher_settings(composed))
    if not shutil.which("sbatch"):
        raise UnsupportedError(
            "This launcher needs Slurm, and sbatch is not on PATH. Run the command on a login "
            "node, or leave the launcher out to run here."
        )
    launcher.name = f"{launcher.name}-{folder_tag(folder)}"
    # submitit ends a job this long before its limit: with two minutes, at once.
    launcher.signal_delay_s = min(launcher.signal_delay_s, 15 * launcher.timeout_min)
    if launcher.cpus_per_task:  # since Slurm 22.05, srun does not inherit it from sbatch
        export = f"export SRUN_CPUS_PER_TASK={launcher.cpus_per_task}"
        launcher.setup = [*(launcher.setup or []), export]


def _check_batch_options(settings: dict[str, Any]) -> None:
    """Refuse any text that would break out of its #SBATCH line."""
    require_one_line("hydra.sweep.dir", settings["submitit_folder"])
    for key, value in settings.items():
        if key != "setup":  # whose lines are meant to be commands
            require_one_line(f"hydra.launcher.{key}", value)
    for pair in settings["additional_parameters"].items():
        for text in pair:
            require_one_line("hydra.launcher.additional_parameters", text)


def folder_tag(folder: Path) -> str:
    """Return a few letters that stand for a folder in the names of Slurm jobs."""
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:10]


def launcher_settings(composed: DictConfig) -> dict[str, Any]:
    """Return the values under `hydra.launcher`."""
    settings = resolved(composed.hydra.launcher)
    del settings["_target_"]
    return settings


def cluster_of(composed: DictConfig) -> Cluster:
    return Cluster(composed.hydra.launcher.additional_parameters.get("clusters"))


def cancel_by_name(composed: DictConfig) -> None:
    """Cancel the job that a waiting sweep submitted for this folder, if it is still there."""
    name = composed.hydra.launcher.name  # which prepare_launcher made unique to the folder
    cluster_of(composed).cancel(f"--name={name}", f"--user={getpass.getuser()}")


@contextmanager
def outside_this_job() -> Iterator[None]:
    """Hide the variables of the Slurm job that we run in, if any, from jobs that the block submits.

    A new job would inherit them, and its srun would ask for the old job's resources.
    """
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    from submitit.helpers import clean_env

    kept = {name: value for name, value in os.environ.items() if name.startswith(_USERS_VARIABLES)}
    with clean_env():
        os.environ.update(kept)
        yield


def explain_state(state: str | None) -> HarnessError | None:
    """Return the error for a job that ended in this state, if it was Slurm that ended it."""
    if state == "TIMEOUT":
        return DeadlineError(TIME_LIMIT_MESSAGE)
    return HarnessError(_ENDED_BY_SLURM[state]) if state in _ENDED_BY_SLURM else None


def explain_lost_job(launch_error: Exception | None, folder: Path) -> HarnessError:
    """Return the error for a job that left no result, from what its launcher raised."""
    if isinstance(launch_error, HarnessError):
        return launch_error
    cause = " ".join(str(launch_error).split())[:400] if launch_error else "it wrote no result."
    logs = f" Logs: {folder / LOGS}" if (folder / LOGS).exists() else ""
    return HarnessError(f"The job was refused or lost: {cause}{logs}")
