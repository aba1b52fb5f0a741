"""How a running job has fared lately, from two readings of its processes' files."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from harness.evidence.epoch_log import EpochLog
from harness.evidence.timing import MOST_LONGEST, StepTally
from harness.tasks.watch.files import ProcessFigures
from harness.tasks.watch.jobs import batches_of, jobs_of
from harness.tasks.watch.loops import as_timed, timing_of
from harness.verdicts.lost_time import lost_seconds, without_pauses
from harness.verdicts.replicas import counted_ranks
from harness.verdicts.watched_loop import why_not_known


class Progress(NamedTuple):
    """The main loader's figures between two readings."""

    batches: int  # so far, on one rank
    samples_per_s: float | None
    wait_share: float | None  # None if it is not known
    memory_mb: float | None  # of all ranks and their workers
    loader: str | None = None  # its name, if it does not train or is not the earlier reading's


def progress(before: Sequence[ProcessFigures], now: Sequence[ProcessFigures]) -> Progress | None:
    """Return the figures since the earlier reading, which may be empty; None before any batch."""
    if not (jobs := jobs_of(list(map(as_timed, now)))):
        return None
    job, ranks = jobs[-1], jobs[-1].main
    memory_mb = sum(process.memory_bytes or 0 for process in job.processes) / 1e6 or None
    before = list(map(as_timed, before))
    earlier = {(p.name, each.number): each.tally for p in before for each in p.loaders}
    first, name = ranks[0].loader, None
    if first.is_evaluation or any(j.main_number != job.main_number for j in jobs_of(before)[-1:]):
        use = ", without gradients" if first.is_evaluation else ""
        name = f"loader {job.main_number} ({first.dataset} at {first.place}{use})"
    logs = [EpochLog(process.rank, replica=each.traits["replica"]) for process, each in ranks]
    counted, timings, recent = counted_ranks(logs, job.world_size), [], []
    for rank in ranks:
        tally, old = rank.loader.tally, earlier.get((rank.process.name, rank.loader.number))
        if tally.seconds > (old.seconds if old else 0):
            timings.append(timing_of(rank, counted))
            recent.append(_since(tally, old) if old and old.steps else tally)
    if not any(rank.tally.step_s for rank in timings):
        return Progress(batches_of(ranks), None, None, memory_mb, name)
    recent = [tally for tally, _ in without_pauses(recent)]
    seconds = max(tally.seconds for tally in recent)
    samples = sum(t.samples for t, rank in zip(recent, timings, strict=True) if not rank.is_replica)
    share = None if why_not_known(timings) else lost_seconds(recent) / seconds
    return Progress(batches_of(ranks), samples / seconds, share, memory_mb, name)


def _since(tally: StepTally, old: StepTally) -> StepTally:
    """Return the totals of the steps after the old ones, with the sample of the whole job."""
    waits = [(seconds, number) for seconds, number in tally.longest_waits if number >= old.steps]
    if len(tally.longest_waits) == MOST_LONGEST:  # a full list says that shorter ones are missing
        waits += [min(tally.longest_waits)] * (MOST_LONGEST - len(waits))
    return replace(
        tally,
        steps=max(1, tally.steps - old.steps),
        samples=tally.samples - old.samples,
        wait_s=max(0, tally.wait_s - old.wait_s),
        step_s=tally.step_s - old.step_s,
        counters={name: n - old.counters.get(name, 0) for name, n in tally.counters.items()},
        longest_waits=waits,
        longest_steps=[step for step in tally.longest_steps if step not in old.longest_steps],
        moments=array("d", [old.ended_at, 0, 0, 0]),
    )
