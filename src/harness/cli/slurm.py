"""Mending the ways in which submitit and Slurm go wrong in silence."""

import getpass
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from omegaconf import DictConfig

from harness.contracts.errors import DeadlineError, HarnessError, InputError, UnsupportedError

TIME_LIMIT = "The job reached Slurm's time limit. Raise slurm.minutes."


def is_slurm(composed: DictConfig) -> bool:
    return bool(composed.hydra.launcher._target_.endswith(".SlurmLauncher"))


def is_submitted(composed: DictConfig) -> bool:
    """Whether jobs run in processes of their own, with their output in a log."""
    return "submitit" in composed.hydra.launcher._target_


def prepare_launcher(composed: DictConfig, folder: Path) -> None:
    launcher = composed.hydra.launcher
    launcher.submitit_folder = str(folder / ".submitit").replace("${", "\\${")
    if not is_slurm(composed):
        if launcher.tasks_per_node > 1:
            raise InputError("submitit_local's tasks can't join each other. Use ranks=N instead.")
        return
    if not shutil.which("sbatch"):
        raise UnsupportedError(
            "This launcher needs Slurm, and sbatch is not on PATH. Run the command on a login "
            "node, or leave the launcher out to run here."
        )
    launcher.name = f"{launcher.name}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:10]}"
    # submitit ends a job this long before its limit: with two minutes, at once.
    launcher.signal_delay_s = min(launcher.signal_delay_s, 15 * launcher.timeout_min)
    if launcher.cpus_per_task:  # since Slurm 22.05, srun does not inherit it from sbatch
        export = f"export SRUN_CPUS_PER_TASK={launcher.cpus_per_task}"
        launcher.setup = [*(launcher.setup or []), export]


def cancel(composed: DictConfig) -> None:
    """End this job's Slurm job, if it has one. The name is unique to the job's folder."""
    if is_slurm(composed):
        name, user = composed.hydra.launcher.name, getpass.getuser()
        subprocess.run(
            ["scancel", f"--name={name}", f"--user={user}"], capture_output=True, timeout=60
        )


def lost_job(trouble: Exception | None, folder: Path) -> HarnessError:
    """Why a job ended without a result, from what its launcher raised."""
    cause = " ".join(str(trouble).split())[:400] if trouble else "it wrote no result"
    if "TIMEOUT" in cause:
        return DeadlineError(TIME_LIMIT)
    logs = f" Logs: {folder / '.submitit'}" if (folder / ".submitit").exists() else ""
    return HarnessError(f"The job was refused or lost: {cause}{logs}")
