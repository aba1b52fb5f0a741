"""The ranks of one trial, as one of them sees the others."""

import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from harness.loading.assembly import choose_device
from harness.loading.backends.workers import is_worker_death
from harness.loading.config import LoaderConfig
from harness.system.errors import HarnessError, UnsupportedError
from harness.system.gpus import explaining_gpu_faults
from harness.system.torch_internals import fake_process_group
from harness.trials.protocol import RankContext

FOREVER = timedelta(days=7)  # deadlines are the supervisor's job
_INTERRUPTIBLE = timedelta(seconds=0.5)


class LostPeerError(HarnessError):
    """A collective failed because another rank has gone."""


class RankGroup:
    """The process group of a trial's ranks.

    `group_when_alone` makes a group even for one rank, since a user's code may ask torch for it.
    `may_share_gpu` lets several ranks use one GPU, with a warning.
    """

    def __init__(
        self,
        context: RankContext,
        device: torch.device,
        group_when_alone: bool,
        may_share_gpu: bool = False,
    ) -> None:
        placement, heartbeat, store = context.placement, context.heartbeat, context.store
        self._leaving = ExitStack()
        self._size, self._rank, self._heartbeat = placement.world_size, placement.rank, heartbeat
        self.transport: str | None = None
        self.group: Any = None
        self.warnings: list[str] = []
        if self._size == 1:
            if group_when_alone:
                self._leaving.enter_context(fake_process_group(0, 1, placement.cores))
            return
        on_gpu = device.type == "cuda"
        with self._meeting():
            shared: dist.Store | None = None
            if store:
                client = dist.TCPStore(store.host, store.port, timeout=FOREVER)
                shared = dist.PrefixStore(store.prefix, client)
            if on_gpu:
                shared = shared or self._launchers_store()
                on_gpu = self._have_separate_gpus(shared, gpu_uuid(device), may_share_gpu)
            self.transport = "nccl" if on_gpu else "gloo"  # NCCL refuses ranks on the same GPU
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
                rank=self._rank,
                world_size=self._size,
                store=shared,
                timeout=FOREVER,
            )
        self.group = dist.group.WORLD
        self._leaving.callback(dist.destroy_process_group)
        self._vote = torch.zeros(1, dtype=torch.int32, device=device if on_gpu else "cpu")

    def _launchers_store(self) -> dist.Store:
        """Return the store at MASTER_ADDR, which `init_process_group` would otherwise open."""
        store, _, _ = next(dist.rendezvous("env://", self._rank, self._size, timeout=FOREVER))
        return dist.PrefixStore("harness", store)

    def _have_separate_gpus(self, store: dist.Store, gpu: str, may_share: bool) -> bool:
        """Say whether each rank has a GPU to itself. If not, warn or refuse."""
        store.set(f"gpu/{self._rank}", gpu)
        gpus = [store.get(f"gpu/{rank}").decode() for rank in range(self._size)]
        if not may_share:
            require_separate_gpus(gpus)
        if len(set(gpus)) == len(gpus):
            return True
        self.warnings.append(
            "Several ranks share a GPU, so their copies to it compete, and the rate may be too "
            "low. Run one rank for each GPU, or pass device=cpu."
        )
        return False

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


class ScriptRankGroup(RankGroup):
    """The ranks of a trial inside a training script. It leaves the script's own group alone.

    Its waits are short and repeated, so that a signal can end the trial and spare the process.
    """

    def __init__(self, context: RankContext) -> None:
        placement, store = context.placement, context.store
        self._size, self._rank = placement.world_size, placement.rank
        self._heartbeat, self._leaving = context.heartbeat, ExitStack()
        self.transport, self.group, self.warnings = None, None, []
        if self._size > 1:
            assert store
            with self._meeting():
                client = dist.TCPStore(store.host, store.port, timeout=FOREVER)
                shared = dist.PrefixStore(store.prefix, client)
                self.group = dist.ProcessGroupGloo(shared, self._rank, self._size, FOREVER)
            self.transport = "gloo"

    def meet(self, vote: bool) -> bool:
        return bool(self._largest(vote))

    def gather(self, value: Any) -> list[Any]:
        if self._size == 1:
            return [value]
        data = pickle.dumps(value)
        size = self._largest(len(data))  # unpickling ignores what follows a pickle
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self._size if self._rank == 0 else 0)]
        self._wait(self.group.gather([parts] if parts else [], [own], dist.GatherOptions()))
        return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def _largest(self, number: int) -> int:
        if self._size == 1:
            return number
        numbers, options = torch.tensor([int(number)], device="cpu"), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._wait(self.group.allreduce([numbers], options))
        return int(numbers)

    def _wait(self, work: Any) -> None:
        with self._meeting():
            while not work.is_completed():
                with suppress(RuntimeError):  # it timed out, or else it raises again below
                    work.wait(_INTERRUPTIBLE)
            work.wait()


def join_ranks(context: RankContext, config: LoaderConfig, has_step: bool = False) -> RankGroup:
    """Take this rank's GPU, if it has one, and join the other ranks.

    `has_step` says that a training step of the user's will run, and may use the process group.
    """
    if context.ranks is not None:  # the script has chosen its GPU
        ranks: RankGroup = context.ranks
        return ranks
    # DALI refuses to fork a pipeline's Python workers once CUDA has started, so a user's code goes
    # first. Several ranks can't wait: each must choose its GPU before that code takes the default.
    starts_later = config.runs_user_code and context.placement.world_size == 1
    if starts_later:  # otherwise, even asking whether there is a GPU starts CUDA
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    device = choose_device(config, context.placement)
    if device.type != "cuda":  # without this, accelerate would take each rank for a job of its own
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    elif not starts_later:
        start_cuda(device)
    only_receives_batches = not (config.device == "cuda" or config.backend.needs_gpu or has_step)
    return RankGroup(
        context,
        device,
        group_when_alone=config.runs_user_code or has_step,
        may_share_gpu=only_receives_batches,
    )


@explaining_gpu_faults()
def start_cuda(device: torch.device) -> None:
    """Make this GPU the current one, and create its context now, so that no batch waits for it."""
    torch.cuda.set_device(device)
    torch.zeros(1, device=device)


def gpu_uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def require_separate_gpus(gpu_by_rank: list[str]) -> None:
    """Refuse ranks that share a GPU, since they would measure their contention."""
    for rank, gpu in enumerate(gpu_by_rank):
        if (first := gpu_by_rank.index(gpu)) != rank:
            raise UnsupportedError(
                f"Ranks {first} and {rank} would share one GPU. Run one rank for each GPU, or "
                "pass device=cpu."
            )
