"""Building a loader from its settings."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from harness.contracts.backend import Resources
from harness.contracts.errors import UnsupportedError
from harness.contracts.plan import Footprint, Share
from harness.contracts.workload import Notes, Workload
from harness.loader.background import READY_BATCHES
from harness.loader.batch_feed import BatchFeed
from harness.loader.budget import fit_prefetch
from harness.loader.config import LoaderConfig
from harness.loader.delivery import Feed
from harness.loader.feeds import NativeFeed, PlannedFeed
from harness.loader.loader import Loader
from harness.loader.stream_feed import StreamFeed
from harness.samplers.choose import build_sampler, plan_pieces
from harness.samplers.config import NativeConfig
from harness.system.placement import Placement


def choose_device(config: LoaderConfig, placement: Placement) -> torch.device:
    """This rank's own GPU, whether it sees all of the node's or one; else the CPU."""
    if config.device != "cpu" and torch.cuda.is_available():
        # A program that has already chosen its device knows better than the launcher.
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return torch.device("cuda", chosen or placement.local_rank % torch.cuda.device_count())
    if config.backend.needs_gpu or config.device == "cuda":
        raise UnsupportedError(
            "torch sees no GPU: check CUDA_VISIBLE_DEVICES, and that torch is a CUDA build. "
            "To run on the CPU, use backend=dali_cpu or backend=torch_loader with device=auto."
        )
    return torch.device("cpu")


def workers_of(config: LoaderConfig, placement: Placement) -> int:
    return placement.cores if config.backend.workers is None else config.backend.workers


def share_of(config: LoaderConfig, rank: int, world_size: int) -> Share:
    return Share(config.batch_size, config.drop_last, config.seed, rank, world_size)


def assemble(
    config: LoaderConfig, workload: Workload, placement: Placement, group: Any = None
) -> Loader:
    """`group` is the process group in which a stream's ranks agree on the end of an epoch."""
    catalog, device = workload.catalog, choose_device(config, placement)
    share = share_of(config, placement.rank, placement.world_size)
    workers = workers_of(config, placement)
    fingerprint = {
        "data": catalog.fingerprint,
        "seed": share.seed,
        "batch_size": share.batch_size,
        "drop_last": share.drop_last,
        "world_size": share.world_size,
    } | config.sampler.order_settings()

    native, size = isinstance(config.sampler, NativeConfig), share.batch_size
    if native:  # one reader, whose unit of work is the batch
        footprint = Footprint(size, 0, size, catalog.sample_bytes)
    elif stream := catalog.stream:
        pieces = plan_pieces(config.sampler, stream, share)
        run = stream.piece_samples
        footprint = Footprint(run, 2 * pieces.window * run, size, catalog.sample_bytes)
    else:
        sampler = build_sampler(config.sampler, catalog, share)
        footprint = sampler.footprint
    readers = 1 if native else max(1, workers)
    prefetch, notes = fit_prefetch(config.backend, workload, footprint, readers)
    resources = Resources(device, workers, prefetch, footprint.run, footprint.sample_bytes)

    feed: Feed
    own: Any = workload  # its catalog says which kind it is
    if native:
        backend = config.sampler.build(config.backend, workload, resources, share)
        feed = NativeFeed(own, config.data, backend, device)
        # The position is inside this rank's reader, and means nothing to any other.
        fingerprint |= {"rank": share.rank, "reader": backend.notes.details["dali_reader"]}
    else:
        backend = config.backend.build(workload, resources)
        if catalog.stream:
            feed = StreamFeed(own, config.data, backend, device, pieces)
            fingerprint |= {"rank": share.rank, "data.max_samples": catalog.stream.max_samples}
        else:
            feed = (BatchFeed if catalog.collated else PlannedFeed)(
                own, config.data, backend, device, sampler
            )

    ahead = footprint.window // 2 + readers * prefetch * footprint.run
    depth = -(-ahead // footprint.batch) + READY_BATCHES
    notes |= backend.notes | Notes({"workers": workers, "device": device.type})
    return Loader(
        workload,
        feed,
        device,
        fingerprint,
        workload.notes | notes,
        min(depth, feed.steps or depth),
        bool if group is None else partial(_any_rank, group),
    )


def _any_rank(group: Any, vote: bool) -> bool:
    on_gpu = dist.get_backend(group) == "nccl"
    votes = torch.tensor([int(vote)], device="cuda" if on_gpu else "cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX, group)
    return bool(votes.item())
