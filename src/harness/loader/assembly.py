"""Building a loader from its settings."""

import torch

from harness.contracts.backend import Resources
from harness.contracts.errors import UnsupportedError
from harness.contracts.plan import Footprint, Share
from harness.contracts.workload import Notes, Workload
from harness.loader.background import READY_BATCHES
from harness.loader.budget import fit_prefetch
from harness.loader.config import LoaderConfig
from harness.loader.feeds import Feed, NativeFeed, PlannedFeed
from harness.loader.loader import Loader
from harness.samplers.choose import build_sampler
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


def assemble(config: LoaderConfig, workload: Workload, placement: Placement) -> Loader:
    catalog, device = workload.catalog, choose_device(config, placement)
    share = Share(
        config.batch_size, config.drop_last, config.seed, placement.rank, placement.world_size
    )
    workers = placement.cores if config.backend.workers is None else config.backend.workers
    fingerprint = {
        "data": catalog.fingerprint,
        "seed": share.seed,
        "batch_size": share.batch_size,
        "drop_last": share.drop_last,
        "world_size": share.world_size,
    } | config.sampler.order_settings()

    native = isinstance(config.sampler, NativeConfig)
    sampler = None if native else build_sampler(config.sampler, catalog, share)
    # A native reader is one reader, whose unit of work is the batch.
    size = share.batch_size
    footprint = sampler.footprint if sampler else Footprint(size, 0, size, catalog.sample_bytes)
    readers = max(1, workers) if sampler else 1
    prefetch, notes = fit_prefetch(config.backend, workload, footprint, readers)
    resources = Resources(device, workers, prefetch, footprint.run, footprint.sample_bytes)

    feed: Feed
    if sampler:
        backend = config.backend.build(workload, resources)
        feed = PlannedFeed(workload, config.data, sampler, backend, device)
    else:
        backend = config.sampler.build(config.backend, workload, resources, share)
        feed = NativeFeed(workload, backend, device)
        # The position is inside this rank's reader, and means nothing to any other.
        fingerprint |= {"rank": share.rank, "reader": backend.notes.details["dali_reader"]}

    ahead = footprint.window // 2 + readers * prefetch * footprint.run
    queue_depth = min(feed.steps, -(-ahead // footprint.batch) + READY_BATCHES)
    notes |= backend.notes | Notes({"workers": workers, "device": device.type})
    return Loader(workload, feed, device, fingerprint, workload.notes | notes, queue_depth)
