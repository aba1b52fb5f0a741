"""Submitting jobs through submitit, with guards for the ways that it and Slurm fail silently."""

import getpass
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from harness.cli.slurm_jobs import Cluster
from harness.config.compose import resolved
from harness.config.settings import require_one_line
from harness.system.errors import DeadlineError, HarnessError, InputError, UnsupportedError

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
