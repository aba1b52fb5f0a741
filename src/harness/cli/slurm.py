"""Mending the ways in which submitit and Slurm go wrong in silence."""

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
_HOPELESS = re.compile(r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|\w+PerJob(Limit)?")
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


@contextmanager
def attended(composed: DictConfig) -> Iterator[None]:
    """Around one job's submission: leave no Slurm job behind, and wait for none in vain."""
    if not is_slurm(composed):
        yield
        return
    # The name is unique to the job's folder.
    own = f"--name={composed.hydra.launcher.name}", f"--user={getpass.getuser()}"
    over, hopeless = threading.Event(), []

    def watch() -> None:
        pause_s = 1
        while not over.wait(pause_s := min(2 * pause_s, 60)):
            reason = _ask("squeue", "--noheader", "--states=PENDING", "--format=%r", *own).strip()
            if _HOPELESS.fullmatch(reason):
                hopeless.append(reason)
                _ask("scancel", *own)

    _ask("scancel", *own)  # a sweep that was killed may have left it running
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException:
        _ask("scancel", *own)
        if hopeless:
            raise InputError(
                f"Slurm would never start this job ({hopeless[0]}), so it was cancelled. Check "
                "nodes, slurm.minutes and the other resources against the partition's limits."
            ) from None
        raise
    finally:
        over.set()


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def lost_job(trouble: Exception | None, folder: Path) -> HarnessError:
    """Why a job ended without a result, from what its launcher raised."""
    if isinstance(trouble, HarnessError):
        return trouble
    cause = " ".join(str(trouble).split())[:400] if trouble else "it wrote no result"
    if "TIMEOUT" in cause:
        return DeadlineError(TIME_LIMIT)
    logs = f" Logs: {folder / '.submitit'}" if (folder / ".submitit").exists() else ""
    return HarnessError(f"The job was refused or lost: {cause}{logs}")
