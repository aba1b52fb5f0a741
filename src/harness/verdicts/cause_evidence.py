"""What the rules of causes are given, and what they return."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from harness.evidence.profile import Profile
from harness.evidence.timing import LoaderSettings
from harness.results.details import SlowSample, Stall, Straggler
from harness.results.result import RankFigures, Trial
from harness.verdicts.loop_model import Loop
from harness.verdicts.profile import READ, CodeTimes, Spot, total_ms
from harness.verdicts.time_breakdown import TimeBreakdown, total_amounts

_HANDING_OVER = ("threading.py", "queue.py", "multiprocessing/", "concurrent/", "torch/utils/data/")


class Found(NamedTuple):
    """One rule's answer. The texts are whole sentences."""

    evidence: str
    cure: str
    gain: float | None
    place: str | None = None
    code: str | None = None
    condition: str | None = None  # on which the gain rests, if the cure does not ensure it
    rank: float | None = None  # stands for the gain when causes are sorted


def at(place: str | None) -> str:
    return f" ({place})" if place else ""


@dataclass(frozen=True)
class Evidence:
    """All that is known of one loader's speed. Times are milliseconds for each sample."""

    trials: Sequence[Trial]
    loader: LoaderSettings
    utilization: float | None
    straggler: Straggler | None
    times: TimeBreakdown
    code: CodeTimes
    profile_of: Callable[[Sequence[RankFigures]], Profile]
    stalls: Sequence[Stall] = ()
    slow_samples: Sequence[SlowSample] = ()

    @cached_property
    def amounts(self) -> Counter[str]:
        return total_amounts(self.trials)

    @cached_property
    def _ranks(self) -> list[RankFigures]:
        return [rank for trial in self.trials for rank in trial.ranks]

    @cached_property
    def _samples(self) -> float:
        """The samples of one rank, in all trials."""
        return sum(rank.samples for rank in self._ranks) / len(self.trials[0].ranks)

    @property
    def is_blind(self) -> bool:
        """Whether nothing shows what a cure would gain, or where the loader's time goes."""
        if self.loader.is_watched and self.utilization is None:
            return True
        return self.loader.uses_nvdec or not (self.loop.work_ms or self.stalls or self.open_wait_s)

    @property
    def workers(self) -> int:
        return self.loader.workers or 0

    @property
    def has_own_workers(self) -> bool:
        """Whether the number of workers is a setting that we can name."""
        return self.loader.workers is not None

    @property
    def workers_key(self) -> str:
        return "num_workers" if self.loader.as_is else "backend.workers"

    def setting_workers(self, workers: int) -> tuple[str, str | None]:
        """Return the cure of this many workers, and its code."""
        setting = f"{self.workers_key}={workers}"
        cure = f"Set {setting}."
        if not self.loader.as_is:
            return cure, None
        if self.restarts_each_step:
            cure += " Call iter(loader) only once, or each step will start them anew."
        if self.loader.is_stream:
            cure += " The stream must split its data by get_worker_info(), or they will repeat it."
        return cure, f"DataLoader(..., {setting})"

    def are_workers_busy(self, share: float) -> bool:
        """Say whether the slowest rank's workers are this busy, outside stalls and restarts."""
        steady_ms = self.loop.measured_ms - self.restarting_ms - self.stalled_ms
        return self.loop.work_ms >= share * max(1, self.workers) * steady_ms or (
            not self.times.workers_busy_below(share)
        )

    @property
    def batch_size(self) -> float:
        return self._samples / sum(trial.steps for trial in self.trials)

    @property
    def batch_ms(self) -> float:
        """The time that a worker takes to make a usual batch."""
        return self._steady_loop.work_ms * self.batch_size

    @property
    def restarts_each_step(self) -> bool:
        """Whether the loop makes a new iterator for its steps, as with next(iter(loader))."""
        steps = sum(trial.steps * len(trial.ranks) for trial in self.trials)
        return 3 * self.amounts["restarts"] > steps

    @property
    def starting_ms(self) -> float:
        """The wait for the first batches of epochs."""
        return 1000 * sum(trial.starting_s for trial in self.trials) / self._samples

    @property
    def stalled_ms(self) -> float:
        return 1000 * sum(stall.lost_s for stall in self.stalls) / self._samples

    @property
    def open_wait_s(self) -> float:
        """The wait for a batch that never came, if that is most of all waiting."""
        open_s = self.amounts["open_wait_ns"] / 1e9
        return open_s if open_s > sum(rank.wait_s for rank in self._ranks) / 2 else 0

    @cached_property
    def restarting_ms(self) -> float:
        """The part of the wait for epochs' first batches that lasting workers would save."""
        if self.loader.persistent is not False or not self.workers or not self._epoch_starts:
            return 0
        first_batch_ms = self.batch_ms
        if self.loader.is_stream and self.amounts["first_batches"]:  # each epoch opens it anew
            first_batch_ms = self.amounts["first_ns"] / self.amounts["first_batches"] / 1e6
        return max(0, self.starting_ms - self._epoch_starts * first_batch_ms / self._samples)

    @property
    def _epoch_starts(self) -> float:
        return sum(trial.starting_s / trial.turnover_s for trial in self.trials if trial.turnover_s)

    @property
    def waits_for_storage(self) -> bool:
        """Whether most of a sample's time is a wait, and not one in a transform or in collating."""
        blocked_ms = self.loop.blocked_ms
        if blocked := [spot for spot in self.steady_spots if spot.is_blocked]:
            # An opaque loader that waits for a thread or a process may be waiting for anything.
            unseen = _HANDING_OVER if self.loader.workers is None else ()
            reading = [spot for spot in blocked if spot.row == READ and not spot.is_in(*unseen)]
            blocked_ms *= total_ms(reading) / total_ms(blocked)
        elif self.loader.workers is None:
            return False
        return blocked_ms > self.loop.work_ms / 2

    @cached_property
    def spare_cores_when_pinned(self) -> int:
        """The cores that a rank could use, if all its workers are pinned to one. Otherwise 0."""
        first = self.trials[0].ranks[0]
        pinned = self.profile_of([first]).pinned
        neighbours = sum(rank.host == first.host for rank in self.trials[0].ranks)
        cores = max(pinned.values()) // neighbours if len(pinned) == 1 else 0
        return cores if cores > 1 and self.times.cores_used < 1.2 else 0

    @cached_property
    def steady_spots(self) -> list[Spot]:
        """The sampled stacks, without those of the workers' set-up and of stalls."""
        apart = {"first"} if self._setting_up_ms > 0.1 * self.code.sample_ms else set()
        apart |= {"unusual"} if self.stalls else set()
        return self.code.where(lambda spot: spot.stack.batch not in apart)

    @cached_property
    def _setting_up_ms(self) -> float:
        """What the workers' first batches took beyond a usual one."""
        firsts, batches = (
            self.amounts["first_batches"],
            sum(t.steps * len(t.ranks) for t in self.trials),
        )
        if not firsts or batches <= firsts:
            return 0
        usual_ns = (self.amounts["busy_ns"] - self.amounts["first_ns"]) / (batches - firsts)
        extra_ms = max(0, self.amounts["first_ns"] - firsts * usual_ns) / 1e6
        return extra_ms / self._samples / len(self.trials[0].ranks)

    @cached_property
    def loop(self) -> Loop:
        return replace(self._steady_loop, fixed_ms=self.restarting_ms + self.stalled_ms)

    @cached_property
    def _steady_loop(self) -> Loop:
        """The steady loop of the slowest rank, which sets the pace of all."""
        times = self.times
        measured_ms = 1000 * sum(trial.seconds for trial in self.trials) / self._samples
        cpu_ms = sum(times.worker_ms.values()) - times.blocked_ms
        cores = 1 if self.spare_cores_when_pinned else times.cores
        if self.workers <= cores:  # so it is other processes that it waits behind for a core
            cpu_ms = max(cpu_ms, self.code.sample_ms - times.blocked_ms)
        # The built-in loader has a thread where it has no workers.
        workers = self.workers or int(not self.loader.as_is)
        steps = sum(trial.steps for trial in self.trials)
        has_epochs = self._epoch_starts and not self.restarts_each_step  # the cures end that
        loop = Loop(
            measured_ms,
            step_ms=measured_ms * (self.utilization or 0),
            step_cpu_ms=measured_ms * times.step_cores,
            cpu_ms=cpu_ms,
            blocked_ms=times.blocked_ms,
            receiving_ms=sum(times.rank_ms.values()),
            workers=workers,
            cores=cores,
            epoch_batches=steps / self._epoch_starts if has_epochs else math.inf,
        )
        steady = set(map(id, self.steady_spots))
        apart = [spot for spot in self.code.spots if id(spot) not in steady]
        blocked_ms = total_ms(spot for spot in apart if spot.is_blocked)
        loop = loop.without(total_ms(apart) - blocked_ms, blocked_ms)
        return replace(
            loop, cpu_ms=loop.cpu_ms * self._skew, blocked_ms=loop.blocked_ms * self._skew
        )

    @cached_property
    def _skew(self) -> float:
        """The slowest rank's work over the mean rank's."""
        work_ms = [rank.work_ms for rank in self.trials[0].ranks if rank.work_ms]
        return max(work_ms) * len(work_ms) / sum(work_ms) if work_ms else 1

    def share_of(self, spots: Sequence[Spot]) -> float:
        """Return the share of a sample's steady time that goes to these spots."""
        return total_ms(spots) / (total_ms(self.steady_spots) or 1)

    def loop_without(self, *savings: tuple[Sequence[Spot], float]) -> Loop:
        """Return the loop in which each list of spots has lost a share of its time."""
        loop = self.loop
        for spots, saved in savings:
            ms = saved * self.share_of(spots) * self.loop.work_ms
            blocked_share = total_ms(s for s in spots if s.is_blocked) / (total_ms(spots) or 1)
            blocked_ms = min(loop.blocked_ms, ms * blocked_share)
            cpu_ms = min(loop.cpu_ms, ms - blocked_ms)
            loop = loop.without(cpu_ms, ms - cpu_ms)
        return loop

    def times_of(self, profile: Profile, rank: RankFigures) -> CodeTimes:
        return CodeTimes(profile, rank.work_ms or 0, rank.blocked_ms or 0, rank.blocked_ms or 0)
