"""One rank's work in a benchmark trial: open the loader, time it, and count what it gave."""

import os
import platform
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain
from pkgutil import resolve_name

from harness.audit.column import joined
from harness.audit.coverage import judge_epoch
from harness.audit.findings import conclude
from harness.audit.ledger import Ledger
from harness.audit.recording import Recorder
from harness.audit.universe import Universe, identity_of, universe_of
from harness.contracts.progress import Progress
from harness.contracts.workload import Notes, Tally
from harness.loader.assembly import choose_device
from harness.loader.state import Position
from harness.measure.meter import Meter
from harness.measure.resources import memory_bytes, process_tree
from harness.measure.trial import idle_share, join_ranks, rank_figures
from harness.results.record import Audit
from harness.runner.peers import join_peers
from harness.runner.protocol import Pulse, Report, TrialSpec
from harness.runner.tallied import Tallied, find_step
from harness.subjects.opening import open_subject
from harness.subjects.ours import Ours
from harness.subjects.subject import Subject
from harness.system import profile, usage
from harness.system.placement import Placement


def bench_rank(spec: TrialSpec, placement: Placement, pulse: Pulse) -> Report:
    config = spec.loader
    for part in (config.data, config.backend):
        resolve_name(part._target_)  # so that init_s is not the time to import libraries
    peers = join_peers(spec, placement, pulse)

    pulse.enter("opening the loader")
    step = find_step(spec.measure.step)
    if spec.profile:
        os.environ[profile.VARIABLE] = "1"
    began = time.perf_counter()
    with closing(open_subject(config, placement, _Beating(pulse), peers.group)) as subject:
        init_s = time.perf_counter() - began
        start = _seek_start(spec, subject)
        peers.meet(False)  # nothing is read ahead until the loader is iterated
        usage.drain()  # opening is no part of any batch
        tallied = Tallied(subject, start.epoch, step)
        reading = Meter(
            tallied,
            spec.measure,
            subject.queue_depth,
            subject.steps,
            start.step,
            peers.meet,
            lambda done: pulse.enter("timing" if done else "warming up", done),
            tallied.train if step else None,
        ).run()
        pulse.enter("finishing", 1)
        memory = memory_bytes(process.pid for process in process_tree(os.getpid()))
        tallied.close()
        recorder = Recorder(subject, placement.rank, start.epoch, deep=False, start=start.step)
        for arrival in tallied.first_epoch:
            recorder.add(arrival)
        ledger = recorder.finish(len(tallied.first_epoch) == reading.epoch_steps)
        peers.meet(False)
        hidden = subject.hidden_stage_ms() if spec.times_stages and not placement.rank else {}

    figures = rank_figures(
        reading,
        rank=placement.rank,
        host=os.environ.get("SLURMD_NODENAME", platform.node()),
        device=str(choose_device(config, placement)),
        cores=placement.cores,
        init_s=init_s,
    )
    window = tallied.tallies[reading.warmup_steps :][: len(reading.window)]
    own = _total(window)
    figures.cpu_s = max(0, figures.cpu_s - own["step_ns"] / 1e9)
    if own["busy_ns"] and own["samples_read"]:
        figures.work_ms = own["busy_ns"] / own["samples_read"] / 1e6
    own_skipped = subject.loader.skipped if isinstance(subject, Ours) else {}
    if not (gathered := peers.gather((reading, figures, ledger, own_skipped, window))):
        return Report(memory_bytes=memory)
    readings, ranks, ledgers, skipped, tallies = zip(*gathered, strict=True)
    audit = _audit(spec, subject, ledgers)
    trial = join_ranks(spec.repeat, readings, list(ranks), subject.queue_depth, audit)
    if steps := min(map(len, tallies)):
        trial.idle_share = idle_share([[own["cost"] for own in rank[:steps]] for rank in tallies])
    trial.amounts, trial.dali_stage_ms = dict(_total(chain(*tallies))), hidden
    details = {
        "epoch_steps": reading.epoch_steps,
        "batch_bytes": tallied.batch_bytes,
        "collectives": peers.transport,
        "skipped_files": {path: why for files in skipped for path, why in files.items()},
    }
    notes = subject.notes | Notes(details)
    if isinstance(subject, Ours):
        notes |= subject.loader.workload.summarise(joined(own.keys for own in ledgers))
    return Report(notes, trial, memory_bytes=memory)


def _total(tallies: Iterable[Tally]) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for tally in tallies:
        amounts.update(tally)
    return amounts


def _audit(spec: TrialSpec, subject: Subject, ledgers: Sequence[Ledger]) -> Audit:
    """Of the first epoch, from ids and indices alone."""
    universe, whole = universe_of([ledgers], subject.traits), all(own.whole for own in ledgers)
    if isinstance(subject, Ours) and spec.loader.drop_last and universe.size and subject.steps:
        # What our own drop_last leaves out was never due.
        if not subject.loader.workload.catalog.packing:
            slots = subject.steps * spec.loader.batch_size * len(ledgers)
            universe = Universe(min(slots, universe.size))
        elif whole:  # each slot was held to the plan, which alone knows what the packs hold
            universe = Universe(sum(len(own.keys) + own.skipped for own in ledgers))
    if len(ledgers) > 1 and not subject.traits.splits and not subject.traits.opaque:
        # Each rank may have a dataset of its own, which only task=audit can tell.
        universe = Universe(tells_repeats=identity_of(ledgers) == "id")
    audit = judge_epoch(ledgers, subject.traits, universe)
    return conclude(audit, whole or bool(universe.doubt), audit.expected is not None)


class _Beating(Progress):
    """Keeps a rank that must build its own index, on a node-local cache, from seeming stalled."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse

    def update(self, activity: str, done: float, total: float | None) -> None:
        self._pulse.beat()


def _seek_start(spec: TrialSpec, subject: Subject) -> Position:
    """Each repeat starts elsewhere, so that none reads what the one before left in a cache."""
    if not isinstance(subject, Ours) or subject.is_native:
        return Position()  # it can't jump
    step = 0 if subject.traits.size is None else int(spec.start_share * len(subject.loader))
    subject.loader.seek(Position(spec.repeat, step))
    return Position(spec.repeat, step)
