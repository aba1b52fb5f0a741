"""The ranks of one trial, as one of them sees the others."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from harness.loading.assembly import choose_device
from harness.loading.backends.workers import is_worker_death
from harness.loading.config import LoaderConfig
from harness.system.errors import HarnessError, UnsupportedError
from harness.system.fake_process_group import fake_process_group
from harness.trials.protocol import RankContext

FOREVER = timedelta(days=7)  # deadlines are the supervisor's job


class LostPeerError(HarnessError):
    """A collective failed because another rank has gone."""


class RankGroup:
    """The process group of a trial's ranks.

    `group_when_alone` makes a group even for one rank, since a user's code may ask torch for it.
    """

    def __init__(self, context: RankContext, device: torch.device, group_when_alone: bool) -> None:
        placement, heartbeat, store = context.placement, context.heartbeat, context.store
        self._leaving = ExitStack()
        self._size, self._rank, self._heartbeat = placement.world_size, placement.rank, heartbeat
        self.transport: str | None = None
        self.group: Any = None
        if self._size == 1:
            if group_when_alone:
                self._leaving.enter_context(fake_process_group(0, 1, placement.cores))
            return
        on_gpu = device.type == "cuda"
        self.transport = "nccl" if on_gpu else "gloo"
        with self._meeting():
            shared = None
            if store:
                client = dist.TCPStore(store.host, store.port, timeout=FOREVER)
                shared = dist.PrefixStore(store.prefix, client)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
                rank=self._rank,
                world_size=self._size,
                store=shared,
                timeout=FOREVER,
            )
        self.group = dist.group.WORLD
        self._leaving.callback(dist.destroy_process_group)
        if on_gpu:
            require_separate_gpus(self.gather(str(torch.cuda.get_device_properties(device).uuid)))
        self._vote = torch.zeros(1, dtype=torch.int32, device=device)

    def meet(self, vote: bool) -> bool:
        """Wait for every rank, as gradients would, and tell whether any voted yes."""
        if self._size == 1:
            return vote
        with self._meeting():
            dist.all_reduce(self._vote.fill_(vote), dist.ReduceOp.MAX)
            return bool(self._vote.item())

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        if self._size == 1:
            return [value]
        values = [None] * self._size if self._rank == 0 else None
        with self._meeting():
            dist.gather_object(value, values, dst=0)
        return values or []

    def leave(self) -> None:
        """Wait for every rank and destroy the group, so that a fake one can take its place."""
        self.meet(False)
        self._leaving.close()

    @contextmanager
    def _meeting(self) -> Iterator[None]:
        self._heartbeat.beat(is_waiting=True)
        try:
            yield
        except RuntimeError as error:
            if is_worker_death(error):
                raise
            message = f"It lost touch with the other ranks: {error}"
            if self.group is None:  # they never met
                message += (
                    "\nIf the nodes have several networks, name the interface that they share in "
                    "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, such as ib0 or eth0."
                )
            raise LostPeerError(message) from error
        self._heartbeat.beat()


def join_ranks(context: RankContext, config: LoaderConfig, has_step: bool = False) -> RankGroup:
    """Take this rank's GPU, if it has one, and join the other ranks.

    `has_step` says that a training step of the user's will run, and may use the process group.
    """
    device = choose_device(config, context.placement)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    else:  # without this, accelerate would take each rank for a job of its own
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    return RankGroup(context, device, group_when_alone=config.runs_user_code or has_step)


def require_separate_gpus(gpu_by_rank: list[str]) -> None:
    """Refuse ranks that share a GPU, since they would measure their contention."""
    for rank, gpu in enumerate(gpu_by_rank):
        if (first := gpu_by_rank.index(gpu)) != rank:
            raise UnsupportedError(
                f"Ranks {first} and {rank} would share one GPU. Run one rank for each GPU, or "
                "pass device=cpu."
            )
