"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import os
import platform
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pkgutil import resolve_name

from harness.adapters.opening import open_adapter
from harness.loading.assembly import choose_device
from harness.loading.workload import Counters
from harness.results.record import Trial
from harness.results.statistics import idle_share
from harness.system import profile, usage
from harness.system.notes import Notes
from harness.system.progress import Progress
from harness.tasks.audit.timed_epoch import audit_timed_epoch, delivered_ids, log_timed_epoch
from harness.tasks.bench.figures import combine_ranks, rank_figures
from harness.tasks.bench.meter import Meter
from harness.tasks.bench.step_loop import StepLoop, find_step
from harness.tasks.bench.timing import TimedTrial
from harness.trials.protocol import Heartbeat, RankContext
from harness.trials.rank_group import join_ranks


def bench_rank(context: RankContext, spec: TimedTrial) -> tuple[Trial, Notes] | None:
    config, placement, heartbeat = spec.loader, context.placement, context.heartbeat
    for part in (config.data, config.backend):
        resolve_name(part._target_)  # so that init_s is not the time to import libraries
    peers = join_ranks(context, config, has_step=bool(spec.measure.step))

    heartbeat.enter("opening the loader")
    step = find_step(spec.measure.step)
    if spec.profile:
        os.environ[profile.VARIABLE] = "1"
    began = time.perf_counter()
    with closing(open_adapter(config, placement, _Beating(heartbeat), peers.group)) as adapter:
        init_s = time.perf_counter() - began
        start = adapter.start_at(spec.repeat, spec.start_share)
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
        context.sample_memory()
        loop.close()
        is_whole = len(loop.first_epoch) == reading.epoch_steps
        ledger = log_timed_epoch(adapter, placement.rank, start, loop.first_epoch, is_whole)
        peers.meet(False)
        hidden = adapter.untimed_stage_ms() if spec.times_stages and not placement.rank else {}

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
    own_skipped = adapter.skipped()
    if not (gathered := peers.gather((reading, figures, ledger, own_skipped, window))):
        return None
    readings, ranks, ledgers, skipped, counters_by_step = zip(*gathered, strict=True)
    audit = audit_timed_epoch(adapter, ledgers)
    trial = combine_ranks(spec.repeat, readings, list(ranks), adapter.queue_depth, audit)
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
    notes |= adapter.summarise(delivered_ids(ledgers))
    return trial, notes


def _total(counters_by_step: Iterable[Counters]) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for counters in counters_by_step:
        amounts.update(counters)
    return amounts


class _Beating(Progress):
    """Keeps a rank that must build its own index, on a node-local cache, from seeming stalled."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._heartbeat.beat()
