"""This process's place among the ranks of a job."""

import os
from dataclasses import dataclass

from harness.system.cores import usable_cores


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
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Placement(rank, world_size, local_rank, local_size, max(1, cores // local_size))
    # A batch script has SLURM_NTASKS too, but is one process: only a step has these.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        world_size = int(env["SLURM_STEP_NUM_TASKS"])
        neighbours = -(-world_size // int(env.get("SLURM_STEP_NUM_NODES", 1)))
        even_share = int(env.get("SLURM_CPUS_ON_NODE", cores)) // neighbours
        share = max(1, min(cores, int(env.get("SLURM_CPUS_PER_TASK", even_share))))
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return Placement(rank, world_size, local_rank, neighbours, share)
    return Placement(0, 1, 0, 1, cores)
