"""Turns a process's calls to its loaders into the waits and steps of each loader's tally.

A step lasts from a batch's arrival until the next is asked for. Calls are counted in order, and
each only once the GPU has passed it, so the tallies may be a few steps behind the script.

Where several loaders feed one loop, the tally of each holds the waits for all of them.
"""

import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from harness.loading.record import BatchRecord
from harness.tasks.watch.device_clock import Mark
from harness.tasks.watch.files import MAKING_COUNTERS, LoaderFigures
from harness.tasks.watch.step_sampler import StepSampler

_MOST_QUEUED = 4096  # calls that wait for the GPU; older ones are left untimed
_MOST_SHARED_BATCHES = 2  # an epoch that begins in a step and gives more is a loop of its own


class Call(NamedTuple):
    """One call to a loader: `iter()`, or a `next()` that gave a batch or said that it had none.

    At "stop" we ended the job. At "drop" the script let go of an iterator, whose workers stopped.
    """

    kind: Literal["start", "first batch", "batch", "end", "stop", "drop"]
    figures: LoaderFigures
    began: Mark
    ended: Mark
    samples: int = 0
    record: BatchRecord | None = None
    cpu_ns: int = 0  # that the process had used by its end
    receiving_ns: int = 0  # the CPU time that receiving the batch from a worker took
    is_restart: bool = False  # its epoch began one step after the last, as in next(iter(loader))


@dataclass
class _Waits:
    """The time of some calls to a loader."""

    ns: int = 0
    host_ns: int = 0
    startup_ns: int = 0  # up to its very first batch, which counts as neither wait nor step


@dataclass
class _Loop:
    """Where one loader's loop stands."""

    figures: LoaderFigures | None = None
    epoch: tuple[Mark, Mark] | None = None  # the first and last marks of its latest epoch
    step_began: Mark | None = None  # if the script is in a step
    start: Call | None = None  # whose first batch is still to come
    has_begun: bool = False  # it has given its very first batch
    drop: Call | None = None  # that lies in the present step
    cpu_ns: int = 0
    batches: int = 0  # of its latest epoch
    # The calls to other loaders since its own last call, by their number.
    meanwhile: defaultdict[int, _Waits] = field(default_factory=lambda: defaultdict(_Waits))
    shared: _Waits = field(default_factory=_Waits)  # to be added to its next wait


class LoopTimer:
    def __init__(self) -> None:
        self._calls: deque[Call] = deque()
        self._loops: defaultdict[int, _Loop] = defaultdict(_Loop)  # by the loader's number
        self.sampler = StepSampler()
        self.wall_offset_ns = time.time_ns() - time.perf_counter_ns()

    def add(self, call: Call) -> None:
        self._calls.append(call)

    def catch_up(self, most_left: int = _MOST_QUEUED) -> bool:
        """Count the calls that the GPU has passed, and say whether there were any."""
        calls, before = self._calls, len(self._calls)
        while calls:
            is_ready = calls[0].began.is_ready and calls[0].ended.is_ready
            if not is_ready and len(calls) <= most_left:
                break
            call = calls.popleft()
            loop = self._loops[call.figures.number]
            if is_ready:
                self._count(loop, call)
            else:
                self._end_unseen_step(loop)
        return len(calls) < before

    def finish(self) -> None:
        """Close the tallies, without the calls that the GPU never got to."""
        self.sampler.stop()
        self.catch_up(most_left=0)
        for loop in self._loops.values():
            self._end_unseen_step(loop)

    def _count(self, loop: _Loop, call: Call) -> None:
        loop.figures, tally = call.figures, call.figures.tally
        if call.kind == "drop":
            loop.drop = call
            return
        is_new_epoch = call.kind == "start" or (call.kind == "first batch" and not loop.start)
        is_its_own_step = False
        if not loop.start:  # or the waits of the step that a restart ended are still to be added
            loop.shared = _Waits()
        self._tell_others(loop, call)
        if is_new_epoch and call.is_restart and loop.step_began:
            is_its_own_step, loop.batches = self._end_step(loop, call), 0
        elif is_new_epoch:
            self._end_unseen_step(loop)
            loop.batches, loop.drop = 0, None
        elif loop.step_began:
            is_its_own_step = self._end_step(loop, call)
        elif loop.start and loop.has_begun:
            for number in loop.meanwhile:
                self._share(loop, self._loops[number])
        loop.meanwhile.clear()
        began = call.began if is_new_epoch or loop.epoch is None else loop.epoch[0]
        loop.epoch = began, call.ended
        if call.kind == "start":
            loop.start = call
        elif call.kind == "end" and tally.steps:
            wait_ns = call.ended.since(call.began) + loop.shared.ns
            tally.add_epoch_end(wait_ns / 1e9, (_host_ns(call) + loop.shared.host_ns) / 1e9)
        elif call.kind in ("first batch", "batch"):
            self._count_cpu(loop, call, is_its_own_step)
            self._count_batch(loop, call)

    def _tell_others(self, loop: _Loop, call: Call) -> None:
        """Note this call in each other loop that is in a step, or about to take its first batch."""
        for other in self._loops.values():
            if other is loop or not (other.step_began or other.start):
                continue
            if other.start and call.kind == "batch":  # that iterator was made long before its use
                other.meanwhile.clear()
            elif loop.has_begun:
                other.meanwhile[call.figures.number].ns += call.ended.since(call.began)
                other.meanwhile[call.figures.number].host_ns += _host_ns(call)
            else:
                other.meanwhile[call.figures.number].startup_ns += call.ended.since(call.began)

    def _share(self, loop: _Loop, other: _Loop) -> int:
        """Count the other loader's waits as this loop's, if it feeds it, and return their time."""
        ours, theirs = loop.figures, other.figures
        if not (ours and theirs and _may_share(ours, theirs) and theirs.number in loop.meanwhile):
            return 0
        waits, key = loop.meanwhile[theirs.number], str(theirs.number)
        loop.shared.ns += waits.ns
        loop.shared.host_ns += waits.host_ns
        if waits.host_ns:
            ours.shared_waits_s[key] = ours.shared_waits_s.get(key, 0) + waits.ns / 1e9
        return waits.ns + waits.startup_ns

    def _count_batch(self, loop: _Loop, call: Call) -> None:
        figures, record, start = call.figures, call.record, loop.start
        tally, has_workers = figures.tally, figures.settings["workers"]
        counters = record.counters if record else {}
        ours_ns = 0 if has_workers else counters.get("checks_ns", 0)
        wait_ns = max(0, call.ended.since(call.began) - ours_ns)
        host_ns, asked_ns = max(0, _host_ns(call) - ours_ns), call.began.ns
        if start:
            wait_ns += start.ended.since(start.began)
            host_ns += _host_ns(start)
            asked_ns -= _host_ns(start)
        if call.is_restart and call.kind == "first batch":
            counters = counters | {"restarts": 1}
            if drop := loop.drop:
                wait_ns += drop.ended.since(drop.began)
                host_ns += _host_ns(drop)
                asked_ns -= _host_ns(drop)
            loop.drop = None
        if loop.has_begun:
            tally.add(
                call.samples,
                counters,
                is_turnover=call.kind == "first batch",
                wait_s=(wait_ns + loop.shared.ns) / 1e9,
                host_wait_s=(host_ns + loop.shared.host_ns) / 1e9,
                at=(asked_ns - loop.shared.host_ns + self.wall_offset_ns) / 1e9,
            )
            if record and has_workers:  # under the names that a benchmark uses
                tally.count("main_transfer_ns", call.receiving_ns)
                handover_ns = record.handover_ns(call.began.ns, call.ended.ns)
                tally.count("handover_ns", min(wait_ns, handover_ns))
        else:
            tally.first_batch_s = host_ns / 1e9
        loop.has_begun, loop.start, loop.step_began = True, None, call.ended
        loop.batches += 1

    def _count_cpu(self, loop: _Loop, call: Call, is_its_own_step: bool) -> None:
        """Charge the step the process's CPU time since the last batch, less the loader's."""
        used_ns, loop.cpu_ns = call.cpu_ns - loop.cpu_ns - call.receiving_ns, call.cpu_ns
        if call.record and not call.figures.settings["workers"]:
            used_ns -= sum(call.record.counters.get(name, 0) for name in MAKING_COUNTERS)
        if is_its_own_step and call.figures.tally.steps:
            call.figures.tally.count("step_ns", max(0, used_ns))

    def _end_step(self, loop: _Loop, call: Call) -> bool:
        """Count the step that this call ends. Return false if another loader's epoch lay in it."""
        assert loop.step_began
        elsewhere_ns = shared_ns = 0
        for other in self._loops.values():
            if other is loop or not (other.figures and other.epoch):
                continue
            goes_on = (other.step_began or other.start) and other.batches <= _MOST_SHARED_BATCHES
            is_restart = goes_on and _may_share(call.figures, other.figures)
            if other.epoch[0].ns <= loop.step_began.ns or is_restart:
                shared_ns += self._share(loop, other)
            else:  # such as a validation in mid-epoch
                is_a_loop = other.figures.inside is None and not other.figures.is_on_thread
                elsewhere_ns += other.epoch[1].since(other.epoch[0]) if is_a_loop else 0
        if loop.drop and call.is_restart:  # stopping the workers is part of the next wait
            shared_ns += loop.drop.ended.since(loop.drop.began)
        step_s = max(0, call.began.since(loop.step_began) - elsewhere_ns - shared_ns) / 1e9
        is_outermost = call.figures.inside is None and not call.figures.is_on_thread
        sampled = self.sampler.take(loop.step_began.ns, call.began.ns) if is_outermost else {}
        tally, loop.step_began = call.figures.tally, None
        if tally.steps:
            tally.add_step_time(step_s)
            if not (elsewhere_ns or shared_ns):
                for name, amount in sampled.items():
                    tally.count(name, amount)
        else:
            tally.first_step_s = step_s
        return not elsewhere_ns

    def _end_unseen_step(self, loop: _Loop) -> None:
        """Count a usual step for the last batch of an epoch that the script left by itself."""
        if loop.step_began and loop.figures and loop.figures.tally.steps:
            loop.figures.tally.add_step_time(loop.figures.tally.recent_step_s())
        loop.step_began = None


def _may_share(one: LoaderFigures, other: LoaderFigures) -> bool:
    """Say whether two loaders can feed the same steps."""
    is_alike = (one.is_evaluation, one.inside) == (other.is_evaluation, other.inside)
    return is_alike and not (one.is_on_thread or other.is_on_thread)


def _host_ns(call: Call) -> int:
    return call.ended.ns - call.began.ns
