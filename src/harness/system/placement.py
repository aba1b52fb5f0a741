"""This process's place among the ranks of a job."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import psutil

from harness.system.resources import usable_cores

# The ranks on this node, as torchrun, DeepSpeed, Open MPI and MPICH name them.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_SHELL = re.compile(r"(ba|da|fi|k|z|c|tc)?sh")


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    local_rank: int
    local_size: int  # ranks on this node
    cores: int  # this rank's share


def launcher_placement() -> Placement:
    """Return the place that torchrun or srun gave this process, or else that of a lone rank."""
    env, cores = os.environ, usable_cores()
    task = _slurm_task(cores)
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return task or Placement(0, 1, 0, 1, cores)
    rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
    local_size = _first_number(_LOCAL_SIZES)
    if local_size is None and task and task.world_size == world_size:  # a rank for each task
        local_rank = int(env.get("LOCAL_RANK", task.local_rank))
        return Placement(rank, world_size, local_rank, task.local_size, task.cores)
    local_rank, local_size = _first_number(_LOCAL_RANKS) or 0, local_size or 1
    return Placement(rank, world_size, local_rank, local_size, max(1, cores // local_size))


def script_placement() -> Placement:
    """Return a training script's place: that in its process group, or else its launcher's."""
    placement, dist = launcher_placement(), sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return placement
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if world_size == placement.world_size:
        return replace(placement, rank=rank)
    # The script started its ranks itself, as with torch.multiprocessing.spawn.
    return Placement(rank, world_size, rank, world_size, max(1, usable_cores() // world_size))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME", platform.node())


def is_local_size_unknown() -> bool:
    """Say whether the launcher started several ranks without saying how many share this node."""
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if world_size == 1 or _first_number(_LOCAL_SIZES) is not None:
        return False
    task = _slurm_task(usable_cores())
    return task is None or task.world_size != world_size


def _first_number(variables: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in variables if name in os.environ), None)


def _slurm_task(cores: int) -> Placement | None:
    """Return this process's place among the tasks of a Slurm step, if it is one of them."""
    env = os.environ
    # A batch script has SLURM_NTASKS too, but is one process: only a step has these.
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PROCID" not in env or is_in_interactive_step():
        return None
    world_size = int(env["SLURM_STEP_NUM_TASKS"])
    neighbours = -(-world_size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
    even_share = int(env.get("SLURM_CPUS_ON_NODE", cores)) // neighbours
    share = max(1, min(cores, int(env.get("SLURM_CPUS_PER_TASK", even_share))))
    rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return Placement(rank, world_size, local_rank, neighbours, share)


def is_in_interactive_step() -> bool:
    """Say whether this process was started from a prompt, as in `srun --ntasks=4 --pty bash`.

    It then has the variables of task 0, but no other task runs what is typed there. The variables
    can't tell: `srun --pty python train.py` has the same, and runs in every task.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    starters = psutil.Process().parents()
    with suppress(KeyError, psutil.Error):  # under nohup or tmux, the task is no longer a parent
        starters.append(psutil.Process(int(os.environ["SLURM_TASK_PID"])))
    is_python_prompt = hasattr(sys, "ps1")
    return is_python_prompt or any(map(_is_interactive_shell, starters))


def _is_interactive_shell(process: psutil.Process) -> bool:
    """Say whether a process is a shell on a terminal that was given no script or command."""
    try:
        if not (_SHELL.fullmatch(process.name()) and process.terminal()):
            return False
        words = process.cmdline()
    except psutil.Error:
        return False
    return all(
        word.startswith("-") or before in ("--rcfile", "--init-file")
        for before, word in pairwise(words)
    )
