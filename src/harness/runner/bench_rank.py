"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import os
import platform
import time
from pkgutil import resolve_name

import numpy as np
import torch

from harness.contracts.progress import Progress
from harness.contracts.workload import Notes
from harness.loader.assembly import assemble, choose_device
from harness.loader.feeds import PlannedFeed
from harness.loader.loader import Loader
from harness.loader.state import Position
from harness.measure.audit import Seen, audit_epoch
from harness.measure.meter import Meter, Reading
from harness.measure.resources import memory_bytes, process_tree
from harness.measure.trial import join_ranks, rank_figures
from harness.runner.peers import Peers
from harness.runner.protocol import Pulse, Report, TrialSpec
from harness.system.placement import Placement


def bench_rank(spec: TrialSpec, placement: Placement, pulse: Pulse) -> Report:
    config = spec.loader
    for part in (config.data, config.sampler, config.backend):
        resolve_name(part._target_)  # so that init_s is not the time to import libraries
    device = choose_device(config, placement)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    peers = Peers(placement, device, spec.store, pulse)

    pulse.enter("opening the loader")
    began = time.perf_counter()
    loader = assemble(config, config.open_workload(_Beating(pulse), refresh=False), placement)
    init_s = time.perf_counter() - began
    with loader:
        start = _start(spec, loader)
        loader.seek(start)
        peers.meet(False)  # nothing is read ahead until the loader is iterated
        reading = Meter(
            loader,
            spec.measure,
            loader.queue_depth,
            start.step,
            peers.meet,
            lambda done: pulse.enter("timing" if done else "warming up", done),
        ).run()
        pulse.enter("finishing", 1)
        memory = memory_bytes(process.pid for process in process_tree(os.getpid()))

    figures = rank_figures(
        reading,
        rank=placement.rank,
        host=os.environ.get("SLURMD_NODENAME", platform.node()),
        device=str(device),
        cores=placement.cores,
        init_s=init_s,
    )
    gathered = peers.gather((reading, figures, _seen(loader, start, reading), loader.skipped))
    if not gathered:
        return Report(memory_bytes=memory)
    readings, ranks, seen, skipped = zip(*gathered, strict=True)
    slots = len(loader) * config.batch_size * placement.world_size
    expected = min(slots, loader.workload.catalog.size)
    audit = audit_epoch(seen, expected, whole=len(reading.first_epoch) == len(loader))
    details = {
        "epoch_steps": len(loader),
        "collectives": peers.transport,
        "skipped_files": {path: why for files in skipped for path, why in files.items()},
    }
    trial = join_ranks(spec.repeat, readings, list(ranks), loader.queue_depth, audit)
    return Report(loader.notes | Notes(details), trial, memory)


class _Beating(Progress):
    """Keeps a rank that must build its own index, on a node-local cache, from seeming stalled."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._pulse.beat()


def _start(spec: TrialSpec, loader: Loader) -> Position:
    """Each repeat starts elsewhere, so that none reads what the one before left in a cache."""
    if not isinstance(loader.feed, PlannedFeed):
        return Position()  # a native reader can't jump, and was built for epoch 0
    return Position(spec.repeat, int(spec.start_share * len(loader)))


def _seen(loader: Loader, start: Position, reading: Reading) -> Seen:
    planned = loader.feed.planned(start.epoch, start.step, len(reading.first_epoch))
    return Seen(
        np.concatenate(reading.first_epoch),
        None if planned is None else planned.ravel(),
        np.array(sorted(loader.skipped_ids), np.int64),
    )
