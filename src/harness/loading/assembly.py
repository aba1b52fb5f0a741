"""Building a loader from its settings."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from harness.loading.backends.config import BackendConfig
from harness.loading.backends.interface import Resources
from harness.loading.background import READY_BATCHES
from harness.loading.batchers.base import Batcher
from harness.loading.batchers.sampled import CollatedBatcher, NativeBatcher, PlannedBatcher
from harness.loading.batchers.stream import StreamBatcher
from harness.loading.config import LoaderConfig
from harness.loading.loader import Loader
from harness.loading.plan import Footprint, Sharding
from harness.loading.samplers.choose import build_sampler, plan_pieces
from harness.loading.samplers.config import NativeConfig
from harness.loading.workload import Workload
from harness.system.errors import InputError, UnsupportedError
from harness.system.gpus import explaining_gpu_faults, why_gpu_is_unusable
from harness.system.notes import Notes
from harness.system.placement import Placement
from harness.system.torch_internals import gpus_with_context

_PREFETCH = 3  # where data.rebuild left it unset, and there is no DataLoader to take it from


def choose_device(config: LoaderConfig, placement: Placement) -> torch.device:
    """Return this rank's GPU, whether it sees all of the node's or only one, or else the CPU."""
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", _gpu_index(placement.local_rank % torch.cuda.device_count()))
    if config.backend.needs_gpu or config.device == "cuda":
        cause = why_gpu_is_unusable(torch.version.cuda) or (
            "torch sees no GPU: check CUDA_VISIBLE_DEVICES, and that torch is a CUDA build."
        )
        raise UnsupportedError(
            f"{cause} To run on the CPU, use backend=dali_cpu or backend=torch_loader with "
            "device=cpu."
        )
    return torch.device("cpu")


def _gpu_index(launchers: int) -> int:
    """Return the GPU that the program has chosen, or else the one that its local rank implies."""
    if not torch.cuda.is_initialized():
        return launchers
    if current := torch.cuda.current_device():
        return current
    # GPU 0 is also current in a program that has only asked for a GPU's name, or that says
    # `to(local_rank)` and never calls `set_device`. Its contexts show which GPU it uses.
    used = gpus_with_context()
    return 0 if used is None or (0 in used and launchers not in used) else launchers


def device_notes(config: LoaderConfig, device: torch.device) -> Notes:
    """Warn if `device=auto` chose the CPU only because the machine's GPU does not work."""
    fell_back = config.device == "auto" and device.type == "cpu"
    cause = why_gpu_is_unusable(torch.version.cuda) if fell_back else None
    return Notes(warnings=[f"Batches stay on the CPU, because {cause}"] if cause else [])


def workers_of(config: LoaderConfig, placement: Placement) -> int:
    return placement.cores if config.backend.workers is None else config.backend.workers


def sharding_of(config: LoaderConfig, rank: int, world_size: int) -> Sharding:
    return Sharding(config.batch_size, config.drop_last, config.seed, rank, world_size)


@explaining_gpu_faults()
def assemble(
    config: LoaderConfig, workload: Workload, placement: Placement, group: Any = None
) -> Loader:
    """Build one rank's loader: a sampler, a backend and a batcher around the workload.

    `group` is the process group in which a stream's ranks agree on the end of an epoch.
    """
    catalog, device = workload.catalog, choose_device(config, placement)
    sharding = sharding_of(config, placement.rank, placement.world_size)
    workers = workers_of(config, placement)
    fingerprint = {
        "data": catalog.fingerprint,
        "seed": sharding.seed,
        "batch_size": sharding.batch_size,
        "drop_last": sharding.drop_last,
        "world_size": sharding.world_size,
        **config.sampler.order_settings(),
        **catalog.settings,
    }

    native, size = isinstance(config.sampler, NativeConfig), sharding.batch_size
    if native:  # one reader, whose unit of work is the batch
        footprint = Footprint(size, 0, size, catalog.sample_bytes)
    elif stream := catalog.stream:
        pieces = plan_pieces(config.sampler, stream, sharding)
        chunk = stream.piece_samples
        footprint = Footprint(chunk, 2 * pieces.window * chunk, size, catalog.sample_bytes)
    else:
        sampler_for = partial(build_sampler, config.sampler, catalog)
        sampler = sampler_for(sharding)
        footprint = sampler.footprint
    readers = 1 if native else max(1, workers)
    prefetch, notes = _fit_prefetch(config.backend, workload, footprint, readers)
    resources = Resources(device, workers, prefetch, footprint.chunk, footprint.sample_bytes)

    batcher: Batcher
    padding = config.padding
    typed_workload: Any = workload  # its catalog says which kind it is
    if native:
        backend = config.sampler.build(config.backend, workload, resources, sharding)
        batcher = NativeBatcher(typed_workload, config.data, backend, device, padding, sharding)
        # The position is inside this rank's reader, and means nothing to any other.
        fingerprint |= {"rank": sharding.rank, "reader": backend.reader_name}
    else:
        backend = config.backend.build(workload, resources)
        if catalog.stream:
            batcher = StreamBatcher(typed_workload, config.data, backend, device, padding, pieces)
            fingerprint |= {"rank": sharding.rank, "data.max_samples": catalog.stream.max_samples}
        else:
            batcher = (CollatedBatcher if catalog.collated else PlannedBatcher)(
                typed_workload,
                config.data,
                backend,
                device,
                padding,
                sharding,
                sampler_for,
                sampler,
            )

    ahead = footprint.window // 2 + readers * prefetch * footprint.chunk
    depth = -(-ahead // footprint.batch) + READY_BATCHES
    notes |= backend.notes | Notes({"workers": workers, "device": device.type})
    notes |= device_notes(config, device)
    loader = Loader(
        workload,
        batcher,
        device,
        fingerprint,
        workload.notes | notes,
        min(depth, batcher.steps or depth),
        workers,
        partial(_any_rank, group, placement.world_size, device),
    )
    loader.reassemble = partial(assemble, config, placement=placement, group=group)
    return loader


def _any_rank(group: Any, world_size: int, device: torch.device, vote: bool) -> bool:
    """Return whether any rank votes true. With no process group, only this rank's vote counts."""
    # A script may start its process group only after it has opened the loader.
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD if dist.get_world_size() == world_size else None
    if group is None or world_size == 1:
        return vote
    # A plain init_process_group() names no backend, and on a GPU it may have only NCCL.
    if "cpu:" in dist.get_backend_config(group):
        device = torch.device("cpu")
    elif device.type != "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    votes = torch.tensor([int(vote)], device=device)
    dist.all_reduce(votes, dist.ReduceOp.MAX, group)
    return bool(votes.item())


def _fit_prefetch(
    config: BackendConfig, workload: Workload, footprint: Footprint, readers: int
) -> tuple[int, Notes]:
    """Return the deepest prefetch, up to the one asked for, that fits `backend.memory_mb`."""
    sample_bytes = footprint.sample_bytes
    window = (footprint.window + footprint.batch) * sample_bytes
    batches = READY_BATCHES * footprint.batch * sample_bytes * workload.growth
    per_prefetch = readers * footprint.chunk * sample_bytes
    wanted = config.prefetch or _PREFETCH
    prefetch = min(wanted, (config.memory_mb * 10**6 - window - batches) // per_prefetch)
    if prefetch < 1:
        raise InputError(
            f"backend.memory_mb={config.memory_mb} is too little: the shuffle window takes "
            f"{window / 1e6:,.0f} MB, ready batches {batches / 1e6:,.0f} MB and chunks being read "
            f"{per_prefetch / 1e6:,.0f} MB. Raise it to "
            f"{(window + batches + per_prefetch) // 10**6 + 1}, or lower sampler.interleave, "
            "batch_size or backend.workers."
        )
    notes = Notes({"prefetch": prefetch})
    if prefetch < wanted:
        notes.warnings.append(
            f"backend.prefetch={wanted} was lowered to {prefetch} to stay within "
            f"backend.memory_mb={config.memory_mb}."
        )
    return prefetch, notes
