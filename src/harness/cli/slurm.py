"""Submitting jobs through submitit, with guards for the ways that it and Slurm fail silently."""

import getpass
import hashlib
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omegaconf import DictConfig

from harness.system.errors import DeadlineError, HarnessError, InputError, UnsupportedError

# Slurm accepts a job that breaks a limit, and keeps it pending for good with such a reason.
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|\w+PerJob(Limit)?"
)
TIME_LIMIT_MESSAGE = "The job reached Slurm's time limit. Raise slurm.minutes."


def _is_slurm(composed: DictConfig) -> bool:
    return bool(composed.hydra.launcher._target_.endswith(".SlurmLauncher"))


def is_submitted(composed: DictConfig) -> bool:
    """Say whether jobs run in processes of their own, with their output in a log."""
    return "submitit" in composed.hydra.launcher._target_


def prepare_launcher(composed: DictConfig, folder: Path) -> None:
    """Check that the launcher can work here, and adjust its settings for this job's folder."""
    launcher = composed.hydra.launcher
    launcher.submitit_folder = str(folder / ".submitit").replace("${", "\\${")
    if not _is_slurm(composed):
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


@contextmanager
def watching_job(composed: DictConfig) -> Iterator[None]:
    """Cancel the Slurm job that the block submits, if the block fails or the job can't start."""
    if not _is_slurm(composed):
        yield
        return
    # prepare_launcher made the name unique to the job's folder.
    this_job = f"--name={composed.hydra.launcher.name}", f"--user={getpass.getuser()}"
    finished = threading.Event()
    refusals: list[str] = []

    def watch() -> None:
        pause_s = 2
        while not finished.wait(pause_s):
            pause_s = min(2 * pause_s, 60)
            query = "squeue", "--noheader", "--states=PENDING", "--format=%r", *this_job
            reason = _run_quietly(*query).strip()
            if _NEVER_STARTS.fullmatch(reason):
                refusals.append(reason)
                _run_quietly("scancel", *this_job)

    _run_quietly("scancel", *this_job)  # a sweep that was killed may have left it running
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException:
        _run_quietly("scancel", *this_job)
        if refusals:
            raise InputError(
                f"Slurm would never start this job ({refusals[0]}), so it was cancelled. Check "
                "nodes, slurm.minutes and the other resources against the partition's limits."
            ) from None
        raise
    finally:
        finished.set()


def _run_quietly(*command: str) -> str:
    """Return the output of a command, or "" if it is missing or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def explain_lost_job(launch_error: Exception | None, folder: Path) -> HarnessError:
    """Return the error for a job that left no result, from what its launcher raised."""
    if isinstance(launch_error, HarnessError):
        return launch_error
    cause = " ".join(str(launch_error).split())[:400] if launch_error else "it wrote no result"
    if "TIMEOUT" in cause:
        return DeadlineError(TIME_LIMIT_MESSAGE)
    logs = f" Logs: {folder / '.submitit'}" if (folder / ".submitit").exists() else ""
    return HarnessError(f"The job was refused or lost: {cause}{logs}")
