"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import os
import platform
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain
from pkgutil import resolve_name

from harness.adapters.base import LoaderAdapter
from harness.adapters.builtin import BuiltinAdapter
from harness.adapters.opening import open_adapter
from harness.loading.assembly import choose_device
from harness.loading.state import Position
from harness.loading.workload import Counters
from harness.results.record import Audit
from harness.results.statistics import idle_share
from harness.system import profile, usage
from harness.system.notes import Notes
from harness.system.placement import Placement
from harness.system.processes import memory_bytes, process_tree
from harness.system.progress import Progress
from harness.tasks.audit.column import joined
from harness.tasks.audit.coverage import judge_epoch
from harness.tasks.audit.findings import conclude
from harness.tasks.audit.ledger import EpochLog
from harness.tasks.audit.recording import Recorder
from harness.tasks.audit.universe import ExpectedSamples, identity_of, universe_of
from harness.tasks.bench.figures import join_ranks, rank_figures
from harness.tasks.bench.meter import Meter
from harness.tasks.bench.step_loop import StepLoop, find_step
from harness.trials.protocol import Heartbeat, Report, TrialSpec
from harness.trials.rank_group import join_peers


def bench_rank(spec: TrialSpec, placement: Placement, heartbeat: Heartbeat) -> Report:
    config = spec.loader
    for part in (config.data, config.backend):
        resolve_name(part._target_)  # so that init_s is not the time to import libraries
    peers = join_peers(spec, placement, heartbeat)

    heartbeat.enter("opening the loader")
    step = find_step(spec.measure.step)
    if spec.profile:
        os.environ[profile.VARIABLE] = "1"
    began = time.perf_counter()
    with closing(open_adapter(config, placement, _Beating(heartbeat), peers.group)) as adapter:
        init_s = time.perf_counter() - began
        start = _seek_start(spec, adapter)
        peers.meet(False)  # nothing is read ahead until the loader is iterated
        usage.drain()  # opening is no part of any batch
        loop = StepLoop(adapter, start.epoch, step)
        reading = Meter(
            loop,
            spec.measure,
            adapter.queue_depth,
            adapter.steps,
            start.step,
            peers.meet,
            lambda done: heartbeat.enter("timing" if done else "warming up", done),
            loop.train if step else None,
        ).run()
        heartbeat.enter("finishing", 1)
        memory = memory_bytes(process.pid for process in process_tree(os.getpid()))
        loop.close()
        recorder = Recorder(adapter, placement.rank, start.epoch, deep=False, start=start.step)
        for record in loop.first_epoch:
            recorder.add(record)
        ledger = recorder.finish(len(loop.first_epoch) == reading.epoch_steps)
        peers.meet(False)
        hidden = adapter.hidden_stage_ms() if spec.times_stages and not placement.rank else {}

    figures = rank_figures(
        reading,
        rank=placement.rank,
        host=os.environ.get("SLURMD_NODENAME", platform.node()),
        device=str(choose_device(config, placement)),
        cores=placement.cores,
        init_s=init_s,
    )
    window = loop.counters_by_step[reading.warmup_steps :][: len(reading.window)]
    own = _total(window)
    figures.cpu_s = max(0, figures.cpu_s - own["step_ns"] / 1e9)
    if own["busy_ns"] and own["samples_read"]:
        figures.work_ms = own["busy_ns"] / own["samples_read"] / 1e6
    own_skipped = adapter.loader.skipped if isinstance(adapter, BuiltinAdapter) else {}
    if not (gathered := peers.gather((reading, figures, ledger, own_skipped, window))):
        return Report(memory_bytes=memory)
    readings, ranks, ledgers, skipped, counters_by_step = zip(*gathered, strict=True)
    audit = _audit(spec, adapter, ledgers)
    trial = join_ranks(spec.repeat, readings, list(ranks), adapter.queue_depth, audit)
    if steps := min(map(len, counters_by_step)):
        trial.idle_share = idle_share(
            [[own["cost"] for own in rank[:steps]] for rank in counters_by_step]
        )
    trial.amounts, trial.dali_stage_ms = dict(_total(chain(*counters_by_step))), hidden
    details = {
        "epoch_steps": reading.epoch_steps,
        "batch_bytes": loop.batch_bytes,
        "collectives": peers.transport,
        "skipped_files": {path: why for files in skipped for path, why in files.items()},
    }
    notes = adapter.notes | Notes(details)
    if isinstance(adapter, BuiltinAdapter):
        notes |= adapter.loader.workload.summarise(joined(own.keys for own in ledgers))
    return Report(notes, trial, memory_bytes=memory)


def _total(counters_by_step: Iterable[Counters]) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for counters in counters_by_step:
        amounts.update(counters)
    return amounts


def _audit(spec: TrialSpec, adapter: LoaderAdapter, ledgers: Sequence[EpochLog]) -> Audit:
    """Of the first epoch, from ids and indices alone."""
    universe, whole = universe_of([ledgers], adapter.traits), all(own.whole for own in ledgers)
    if (
        isinstance(adapter, BuiltinAdapter)
        and spec.loader.drop_last
        and universe.size
        and adapter.steps
    ):
        # What our own drop_last leaves out was never due.
        if not adapter.loader.workload.catalog.packing:
            slots = adapter.steps * spec.loader.batch_size * len(ledgers)
            universe = ExpectedSamples(min(slots, universe.size))
        elif whole:  # each slot was held to the plan, which alone knows what the packs hold
            universe = ExpectedSamples(sum(len(own.keys) + own.skipped for own in ledgers))
    if len(ledgers) > 1 and not adapter.traits.splits and not adapter.traits.opaque:
        # Each rank may have a dataset of its own, which only task=audit can tell.
        universe = ExpectedSamples(tells_repeats=identity_of(ledgers) == "id")
    audit = judge_epoch(ledgers, adapter.traits, universe)
    return conclude(audit, whole or bool(universe.doubt), audit.expected is not None)


class _Beating(Progress):
    """Keeps a rank that must build its own index, on a node-local cache, from seeming stalled."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._heartbeat.beat()


def _seek_start(spec: TrialSpec, adapter: LoaderAdapter) -> Position:
    """Each repeat starts elsewhere, so that none reads what the one before left in a cache."""
    if not isinstance(adapter, BuiltinAdapter) or adapter.is_native:
        return Position()  # it can't jump
    step = 0 if adapter.traits.size is None else int(spec.start_share * len(adapter.loader))
    adapter.loader.seek(Position(spec.repeat, step))
    return Position(spec.repeat, step)
