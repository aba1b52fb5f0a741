"""The time that a perfect loader would save, from the tallies of a job's ranks.

Ranks that meet in every step all pay for that step's longest wait, so the loss is the sum of those
waits. Ranks that meet only now and then lose less, since their waits overlap. A rank's wait for the
others is hidden in its training step, so the shortest step among the ranks is the step's true
time. The loss is never more than what those shortest steps leave of the loop.

That holds if the ranks have equal work. A rank with less work can wait for its batch while another
is still in its step, and that wait costs nothing. The times alone look just like those of a rank
with a slow loader, so the step is taken to be longer only on further evidence: stack samples, or
steps that shrink as the waits before them grow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from harness.evidence.timing import MOST_LONGEST, STEP_SAMPLE_S, STEP_SAMPLES, Floats, StepTally
from harness.loading.plan import Ids

_WARMUP_STEPS = 8  # may hold compiling, or cuDNN's search for algorithms
_WARMUP_FACTOR, _WARMUP_LEAST_S = 2, 0.05  # over the longer ones of the later steps
_LONG_FACTOR, _LONG_LEAST_S = 10, 0.5  # over the usual step
_RHYTHM_STEPS = 32  # long steps that come this often are the loop's own work
_EMPTY_STEP_S = 0.002  # a loop whose usual step is shorter only collects batches for a later one
_SAME_PACE = 0.05  # ranks whose paces differ by more than this share do not wait for each other
_ALIKE = 0.1
_LEAST_CORRELATION = 0.5  # of longer waits with shorter steps, to show that those waits are free


class _Sample(NamedTuple):
    """The steps that every rank has kept. Times have a row for each rank."""

    numbers: Ids
    waits_s: Floats
    steps_s: Floats


@dataclass(frozen=True)
class Pauses:
    """What of one rank's steps is not the loop's steady work."""

    warmup_s: float = 0
    long_steps: int = 0  # such as those with a checkpoint
    long_steps_s: float = 0


def can_be_lined_up(tallies: Sequence[StepTally]) -> bool:
    """Say whether equal step numbers mean the same step. One rank may have stopped sooner."""
    steps, paces = [tally.steps for tally in tallies], list(map(_pace_s, tallies))
    return max(steps) <= (1 + _ALIKE) * min(steps) + 2 or max(paces) <= 1.25 * min(paces)


def lost_seconds(tallies: Sequence[StepTally]) -> float:
    """Return how much sooner the longest of these loops would have ended with a perfect loader."""
    slowest = max(tallies, key=lambda tally: tally.seconds)
    steps = slowest.steps
    # No one waits for a rank that runs ahead, but its own steps would still take their time.
    least_pace_s = (1 - _SAME_PACE - 2 / steps) * _pace_s(slowest)
    abreast = [tally for tally in tallies if _pace_s(tally) >= least_pace_s]
    ahead = [tally for tally in tallies if _pace_s(tally) < least_pace_s]
    perfect_s = max((tally.step_s * min(1, steps / tally.steps) for tally in ahead), default=0.0)
    lost_s = slowest.wait_s
    if len(abreast) > 1:
        sample = _sample_of(abreast)
        shortest_s = sample.steps_s.min(axis=0)
        unseen = max(0, 1 - len(shortest_s) / steps)
        doubt_s = shortest_s.std() * math.sqrt(unseen / len(shortest_s))  # one standard error
        perfect_s = max(perfect_s, steps * float(shortest_s.mean() - doubt_s))
        perfect_s = max(perfect_s, steps * _busiest_step_s(abreast, sample))
        lost_s = _sum_of_longest_waits(abreast, sample, steps)
    return float(max(0, min(lost_s, slowest.seconds - perfect_s)))


def usual_step_s(tallies: Sequence[StepTally], mean_s: float) -> float:
    """Return the median step, or the given mean if batches take turns at being long and short.

    They do under gradient accumulation, or if a loop takes several batches at once.
    """
    sample = _sample_of(tallies)
    if _busiest_step_s(tallies, sample):  # the shortest steps are those of a rank with less work
        return mean_s
    shortest_s = sample.steps_s.min(axis=0)
    median_s = float(np.median(shortest_s))
    thirds_s = [third.mean() for third in np.array_split(shortest_s, min(3, len(shortest_s)))]
    return median_s if abs(np.median(thirds_s) - median_s) <= _ALIKE * median_s else mean_s


def without_pauses(tallies: Sequence[StepTally]) -> list[tuple[StepTally, Pauses]]:
    """Cut each rank's warm-up steps and very long steps down to a usual one. Waits all stay."""
    sample = _sample_of(tallies)
    shortest_s = sample.steps_s.min(axis=0)
    usual_s = float(np.median(shortest_s))
    later_s = shortest_s[sample.numbers >= min(_WARMUP_STEPS, len(shortest_s) // 2)]
    longer_s = float(np.quantile(later_s, 0.9, method="higher"))
    warmup_over_s = max(_WARMUP_LEAST_S, _WARMUP_FACTOR * longer_s)
    long_over_s = max(_LONG_LEAST_S, _LONG_FACTOR * usual_s)
    # A step that is long because another rank waited for its batch is time lost to the loader.
    held_up = _running_waits(tallies, long_over_s / _LONG_FACTOR)

    results = []
    for tally in tallies:
        steps_s, numbers = _columns(tally.longest_steps)
        own_s = steps_s
        if len(tallies) > 1:
            own = _running_waits([tally], long_over_s / _LONG_FACTOR)
            own_s = steps_s - (_waits_before(held_up, numbers) - _waits_before(own, numbers))
        is_early, is_long = numbers < _WARMUP_STEPS, own_s > long_over_s
        instead_s = usual_s
        if _is_rhythm(tally, numbers[is_long], long_over_s, usual_s):
            instead_s = float(np.median(own_s[is_long]))
            is_long = own_s > _LONG_FACTOR * instead_s
            is_warmup = is_early & (own_s > _WARMUP_FACTOR * instead_s)
        else:
            is_warmup = is_early & (is_long | (own_s > warmup_over_s))
        is_long &= ~is_warmup
        cuts_s = np.where(is_warmup | is_long, own_s - instead_s, 0)
        pauses = Pauses(
            tally.first_step_s + float(cuts_s[is_warmup].sum()),
            int(is_long.sum()),
            float(cuts_s[is_long].sum()),
        )
        results.append((_shortened(tally, numbers[cuts_s > 0], cuts_s[cuts_s > 0]), pauses))
    return results


def without_startup(tally: StepTally) -> StepTally:
    """Return the tally without a step 0 that waited for the loader to start."""
    if not tally.holds_startup:
        return tally
    return replace(
        tally,
        warmup_steps=1,
        steps=tally.steps - 1,
        wait_s=tally.wait_s - tally.kept_waits_s[0],
        step_s=tally.step_s - tally.first_step_s,
        meet_s=max(0, tally.meet_s - (tally.kept_steps_s[0] - tally.first_step_s)),
        kept_numbers=tally.kept_numbers[1:],
        kept_waits_s=tally.kept_waits_s[1:],
        kept_steps_s=tally.kept_steps_s[1:],
    )


def _pace_s(tally: StepTally) -> float:
    """Return the time from one step to the next, with whatever came between them."""
    return (tally.ended_at - tally.moments[0]) / tally.steps


def _columns(longest: Sequence[tuple[float, int]]) -> tuple[Floats, Ids]:
    table = np.array(longest, float).reshape(-1, 2)
    return table[:, 0], table[:, 1].astype(np.int64)


def _sample_of(tallies: Sequence[StepTally]) -> _Sample:
    # A thinner sample is part of a thicker one.
    numbers = np.array(min(tallies, key=lambda tally: tally.kept_share).kept_numbers, np.int64)
    numbers = numbers[numbers <= min(tally.kept_numbers[-1] for tally in tallies)]
    waits_s, steps_s = np.empty((2, len(tallies), len(numbers)))
    for row, tally in enumerate(tallies):
        places = np.searchsorted(tally.kept_numbers, numbers)
        waits_s[row] = np.asarray(tally.kept_waits_s)[places]
        steps_s[row] = np.asarray(tally.kept_steps_s)[places]
    return _Sample(numbers, waits_s, steps_s)


def _busiest_step_s(tallies: Sequence[StepTally], sample: _Sample) -> float:
    """Return the mean step of a rank that is shown to have more work than others, or else 0."""
    if len(tallies) < 2:
        return 0
    return max(_step_by_stack_samples(tallies, sample), _step_by_free_waits(sample))


def _step_by_stack_samples(tallies: Sequence[StepTally], sample: _Sample) -> float:
    """Find the busiest rank's step from the time that each rank was seen to work and to meet."""
    steps, working_ns, meeting_ns = (
        np.array([tally.counters.get(name, 0) for tally in tallies], float) for name in STEP_SAMPLES
    )
    # If no rank was seen to meet the others, they may do so on a line that passed for work.
    if not (steps.all() and meeting_ns.any()):
        return 0
    working_s, meeting_s = working_ns / steps / 1e9, meeting_ns / steps / 1e9
    more_s = working_s.max() - working_s[sample.steps_s.argmin(axis=0)].mean()
    # Meeting includes the backward pass and the transfer, which even the last rank to arrive pays.
    last = (sample.waits_s + working_s[:, None]).argmax(axis=0)
    transfer_s = np.mean(sample.steps_s[last, np.arange(len(last))] - working_s[last])
    shortest_s = sample.steps_s.min(axis=0).mean()
    # Each of these can only be too long, as when the ranks don't meet in every step.
    step_s = min(shortest_s + more_s, working_s.max() + min(transfer_s, meeting_s.min()))
    doubt_s = math.sqrt(working_s.max() * STEP_SAMPLE_S / steps.min())  # as for a Poisson count
    return float(step_s) if step_s - shortest_s > 2 * doubt_s else 0


def _step_by_free_waits(sample: _Sample) -> float:
    """Find the busiest rank's step from how the shortest step responds to the waits.

    A rank's lead is how much less it waited than the rank that waited longest. If it has more work,
    the shortest step is `max(its step - its lead, the others' step)`: a free wait only shortens the
    time spent in the collective. With equal work, the shortest step does not depend on the lead.
    """
    shortest_s, found_s = sample.steps_s.min(axis=0), 0.0
    for leads_s in sample.waits_s.max(axis=0) - sample.waits_s:
        if not _falls_with(shortest_s, leads_s, _LEAST_CORRELATION / 2):
            continue
        # Fit the slack, which is the longest wait that is free, by least squares.
        slacks_s = np.linspace(0, np.quantile(leads_s, 0.95), 65)
        fits_s = shortest_s + np.minimum(leads_s, slacks_s[:, None])
        best = fits_s.var(axis=1).argmin()
        # A rhythm, as of gradient accumulation, can also pair short steps with long waits. So the
        # steps must shrink both among the shorter free waits and among the longer ones.
        free = np.flatnonzero((leads_s > 0) & (leads_s < slacks_s[best]))
        halves = np.array_split(free[leads_s[free].argsort()], 2)
        if all(_falls_with(shortest_s[half], leads_s[half], _LEAST_CORRELATION) for half in halves):
            found_s = max(found_s, float(fits_s[best].mean()))
    return found_s


def _falls_with(steps_s: Floats, waits_s: Floats, least_correlation: float) -> bool:
    """Say whether the correlation is this far below 0, and at least three standard errors."""
    if not len(steps_s):
        return False
    least_correlation = max(least_correlation, 3 / math.sqrt(len(steps_s)))
    covariance = np.mean((steps_s - steps_s.mean()) * (waits_s - waits_s.mean()))
    return bool(-covariance > least_correlation * steps_s.std() * waits_s.std() > 1e-12)


def _sum_of_longest_waits(tallies: Sequence[StepTally], sample: _Sample, steps: int) -> float:
    """Add up each step's longest wait.

    Above some length every wait is known, and that part is summed exactly. The rest is the exact
    mean over the ranks, times the sample's ratio of the longest wait to the mean one.
    """
    full = [tally.longest_waits for tally in tallies if len(tally.longest_waits) == MOST_LONGEST]
    if not full:  # a short loop, of which every wait is known
        return float(_longest_by_step(tallies, 0)[0].sum())
    known_over_s, rests_s = max(min(longest)[0] for longest in full), []
    for tally in tallies:
        over_s = sum(max(0, wait_s - known_over_s) for wait_s, _ in tally.longest_waits)
        rests_s.append(max(0, tally.wait_s - over_s) / tally.steps)
    clipped_s = np.minimum(sample.waits_s, known_over_s)
    ratio = clipped_s.max(axis=0).mean() / clipped_s.mean() if clipped_s.any() else 1
    rest_s = steps * max(ratio * float(np.mean(rests_s)), *rests_s)
    return rest_s + float((_longest_by_step(tallies, known_over_s)[0] - known_over_s).sum())


def _longest_by_step(tallies: Sequence[StepTally], over_s: float) -> tuple[Floats, Ids]:
    """Return the longest wait of each step in which it was over this time, and their numbers."""
    by_step: dict[int, float] = {}
    for tally in tallies:
        own: dict[int, float] = {}
        for wait_s, number in tally.longest_waits:
            if wait_s > over_s:  # an epoch's last step also has the wait for the epoch's end
                own[number] = own.get(number, over_s) + wait_s - over_s
        for number, wait_s in own.items():
            by_step[number] = max(wait_s, by_step.get(number, 0))
    return _columns([(by_step[number], number) for number in sorted(by_step)])


def _running_waits(tallies: Sequence[StepTally], over_s: float) -> tuple[Floats, Ids]:
    waits_s, numbers = _longest_by_step(tallies, over_s)
    return np.append(0, waits_s.cumsum()), numbers


def _waits_before(running: tuple[Floats, Ids], numbers: Ids) -> Floats:
    """Sum the long waits of each of these steps and of those since the ranks may last have met."""
    totals_s, waited_at = running
    first = np.searchsorted(waited_at, numbers - _RHYTHM_STEPS, "right")
    return totals_s[np.searchsorted(waited_at, numbers, "right")] - totals_s[first]


def _is_rhythm(tally: StepTally, long_numbers: Ids, long_over_s: float, usual_s: float) -> bool:
    """Say whether long steps are how this loop works, as if it trains on many batches at once."""
    share = len(long_numbers) / tally.steps
    if len(long_numbers) == MOST_LONGEST:  # there may be more
        share = max(share, float(np.mean(np.asarray(tally.kept_steps_s) > long_over_s)))
    elif len(long_numbers) < 2 or long_numbers.max() < tally.steps / 2:
        return False
    return usual_s < _EMPTY_STEP_S or (len(long_numbers) > 3 and share * _RHYTHM_STEPS >= 0.9)


def _shortened(tally: StepTally, numbers: Ids, cuts_s: Floats) -> StepTally:
    if not len(numbers):
        return tally
    shorter = tally.copy()
    shorter.step_s -= float(cuts_s.sum())
    if "step_ns" in tally.counters:  # the step's CPU time is taken to be spread evenly
        shorter.counters["step_ns"] = int(tally.counters["step_ns"] * shorter.step_s / tally.step_s)
    for name in tally.counters.keys() & {"working_ns", "meeting_ns"}:  # a pause may lie in either
        shorter.counters[name] = max(0, tally.counters[name] - int(1e9 * cuts_s.sum()))
    places = np.searchsorted(tally.kept_numbers, numbers).tolist()
    for place, number, cut_s in zip(places, numbers.tolist(), cuts_s.tolist(), strict=True):
        if place < len(tally.kept_numbers) and tally.kept_numbers[place] == number:
            shorter.kept_steps_s[place] -= cut_s
    return shorter
