"""The key-value store through which the tasks of a torchrun or srun job find each other."""

import os
import re
import socket
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from harness.system.errors import HarnessError, InputError
from harness.system.placement import launcher_placement
from harness.trials.protocol import StoreAddress

JOIN_S = 300


def store_address() -> StoreAddress:
    env = os.environ
    prefix = f"harness/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if "SLURM_STEP_ID" in env:
        # Distinct for jobs that share a node, and below the ports that the kernel hands out.
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 10000
        host = env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
        return StoreAddress(host, int(env.get("MASTER_PORT", port)), prefix)
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise InputError(
            "RANK and WORLD_SIZE say that this is one of several ranks, but MASTER_ADDR and "
            "MASTER_PORT don't say where the others are. Set all four, or none."
        )
    return StoreAddress(env["MASTER_ADDR"], int(env["MASTER_PORT"]), prefix)


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm list such as gpu[007-009,012],login1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


@cache
def job_store() -> dist.Store:
    """Connect once for all the jobs of a sweep, since a second rendezvous on one port fails."""
    address = store_address()
    served_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    try:
        store = dist.TCPStore(
            address.host,
            address.port,
            is_master=launcher_placement().rank == 0 and not served_by_torchrun,
            timeout=timedelta(seconds=JOIN_S),
            wait_for_workers=False,
        )
    except RuntimeError as error:
        raise HarnessError(
            f"Ranks can't meet at {address.host}:{address.port} ({str(error).splitlines()[0]}). "
            "Set MASTER_ADDR to rank 0's address and MASTER_PORT to a free port."
        ) from None
    return dist.PrefixStore(address.prefix, store)


def agreed(key: str, proposal: str) -> str:
    """Return, on every rank, the proposal of whichever rank asked first."""
    return job_store().compare_set(key, "", proposal).decode()


def count_ranks_on_this_node() -> None:
    """Set LOCAL_WORLD_SIZE and LOCAL_RANK, for a launcher that did not. Every rank must call this.

    They go into the environment, where the ranks of each trial look for them.
    """
    store, placement, node = job_store(), launcher_placement(), f"node/{socket.gethostname()}"
    try:
        if placement.rank != 0:  # rank 0 goes first, so that it leads its node
            store.wait(["leader-counted"])
        os.environ.setdefault("LOCAL_RANK", str(store.add(node, 1) - 1))
        store.set("leader-counted", "1")
        if store.add("counted", 1) == placement.world_size:
            store.set("all-counted", "1")
        store.wait(["all-counted"])
        os.environ["LOCAL_WORLD_SIZE"] = str(store.add(node, 0))
    except RuntimeError:
        raise HarnessError(
            f"WORLD_SIZE is {placement.world_size}, but not all ranks came within {JOIN_S} s. "
            "Start the command on every rank, or unset RANK and WORLD_SIZE."
        ) from None
