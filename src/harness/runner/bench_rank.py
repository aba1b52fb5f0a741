"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import os
import platform
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pkgutil import resolve_name

import numpy as np
import torch

from harness.contracts.plan import PADDING, Ids
from harness.contracts.progress import Progress
from harness.contracts.workload import Notes, Tally
from harness.loader.assembly import assemble, choose_device
from harness.loader.feeds import NativeFeed
from harness.loader.loader import Loader
from harness.loader.state import Position
from harness.loader.stream_feed import StreamFeed
from harness.measure.audit import Seen, audit_epoch
from harness.measure.meter import Meter
from harness.measure.resources import memory_bytes, process_tree
from harness.measure.trial import idle_share, join_ranks, rank_figures
from harness.runner.peers import Peers
from harness.runner.protocol import Pulse, Report, TrialSpec
from harness.system import usage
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
    workload = config.open_workload(_Beating(pulse), refresh=False)
    loader = assemble(config, workload, placement, peers.group)
    init_s = time.perf_counter() - began
    with loader:
        start = _start(spec, loader)
        loader.seek(start)
        peers.meet(False)  # nothing is read ahead until the loader is iterated
        usage.drain()  # opening is no part of any batch
        tallied = _Tallied(loader)
        reading = Meter(
            tallied,
            spec.measure,
            loader.queue_depth,
            loader.feed.steps,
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
    window = tallied.tallies[reading.warmup_steps :][: len(reading.window)]
    own = reading, figures, _seen(loader, start, tallied.first_epoch), loader.skipped, window
    if not (gathered := peers.gather(own)):
        return Report(memory_bytes=memory)
    readings, ranks, seen, skipped, tallies = zip(*gathered, strict=True)
    whole = len(tallied.first_epoch) == reading.epoch_steps
    audit = audit_epoch(seen, _expected(spec, loader, seen, whole), whole)
    trial = join_ranks(spec.repeat, readings, list(ranks), loader.queue_depth, audit)
    trial.idle_share = idle_share([[tally["cost"] for tally in rank] for rank in tallies])
    amounts: Counter[str] = Counter()
    for tally in chain(*tallies):
        amounts.update(tally)
    trial.amounts = dict(amounts)
    details = {
        "epoch_steps": reading.epoch_steps,
        "collectives": peers.transport,
        "skipped_files": {path: why for files in skipped for path, why in files.items()},
    }
    delivered = np.concatenate([rank.delivered for rank in seen])
    notes = loader.notes | loader.workload.summarise(delivered[delivered != PADDING])
    return Report(notes | Notes(details), trial, memory)


def _expected(spec: TrialSpec, loader: Loader, seen: Sequence[Seen], whole: bool) -> int | None:
    """The samples in a whole epoch."""
    catalog = loader.workload.catalog
    if catalog.stream:
        return sum(rank.owed for rank in seen) if whole else None
    if not spec.loader.drop_last:
        return catalog.size
    if catalog.packing and whole:  # only the plan knows how many the dropped packs hold
        return sum(int(np.count_nonzero(rank.planned != PADDING)) for rank in seen)
    slots = len(loader) * spec.loader.batch_size * len(seen)
    return catalog.size if catalog.packing else min(slots, catalog.size)


class _Tallied:
    """The loader's samples in each batch, with a note of what else it held."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._epochs = loader, 0
        self.tallies: list[Tally] = []
        self.first_epoch: list[Ids] = []

    def __iter__(self) -> Iterator[int]:
        self._epochs += 1
        for batch in self._loader:
            del batch  # kept ones use up file descriptors
            self.tallies.append(self._loader.tally)
            if self._epochs == 1:
                self.first_epoch.append(self._loader.ids.ravel())
            yield int(np.count_nonzero(self._loader.ids != PADDING))


class _Beating(Progress):
    """Keeps a rank that must build its own index, on a node-local cache, from seeming stalled."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._pulse.beat()


def _start(spec: TrialSpec, loader: Loader) -> Position:
    """Each repeat starts elsewhere, so that none reads what the one before left in a cache."""
    if isinstance(loader.feed, NativeFeed):
        return Position()  # it can't jump, and was built for epoch 0
    if isinstance(loader.feed, StreamFeed):
        return Position(spec.repeat)
    return Position(spec.repeat, int(spec.start_share * len(loader)))


def _seen(loader: Loader, start: Position, steps: list[Ids]) -> Seen:
    feed = loader.feed
    planned = feed.planned(start.epoch, start.step, len(steps))
    return Seen(
        np.concatenate(steps),
        None if planned is None else np.concatenate([ids.ravel() for ids in planned]),
        np.array(sorted(feed.failed), np.int64),
        feed.owed(start.epoch) if isinstance(feed, StreamFeed) else 0,
    )
