"""Which settings to try, one after another.

Workers matter most, so they are searched first, by doubling and then halving the step. Each other
knob is then tried once, unless the last trial shows that it can't help.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from harness.tasks.tune.setting import Score, Setting

REAL_GAIN = 1.05  # less is taken for noise
_MOST_WORKERS = 256


@dataclass
class Search:
    """`measure` gives None for a setting that failed, broke a limit, or found no time left.
    `is_sound` is asked of each setting that is about to take the lead."""

    measure: Callable[[Setting], Score | None]
    is_sound: Callable[[Setting], bool]
    best: Setting
    scores: dict[Setting, Score | None]  # holds that of `best` from the start
    cores: int
    target: float | None  # the utilization to reach, if there is a step
    backends: Sequence[str] = ()
    has_gpu: bool = False
    leaders: list[Setting] = field(default_factory=list)  # the earlier ones, in order

    def run(self) -> list[Setting]:
        """The best setting, and then those that it replaced."""
        if self.best.is_torch and self.best.workers and self._score.is_idle:
            self._try(persistent=True)
        self._workers()
        for backend in self.backends:
            # Where the step is fed, only a GPU's decoder is likely to save cores.
            may_win = backend != self.best.backend and (backend == "dali_gpu" or not self._is_fed())
            if may_win and self._try(backend=backend, workers=max(1, self.best.workers)):
                self._workers()
        self._other_knobs()
        return [self.best, *reversed(self.leaders)]

    @property
    def _score(self) -> Score:
        score = self.scores[self.best]
        assert score
        return score

    def _is_fed(self, score: Score | None = None) -> bool:
        return self.target is not None and ((score or self._score).utilization or 0) >= self.target

    def _try(self, **changes: object) -> bool:
        """Whether the best setting with these changes is better, and now leads."""
        setting = self.best._replace(**changes)  # type: ignore[arg-type]
        if not setting.is_torch:
            setting = Setting(*setting[:3])
        if setting in self.scores or setting.workers < (not setting.is_torch):
            return False
        score = self.scores[setting] = self.measure(setting)
        if score is None or not self._beats(setting, score) or not self.is_sound(setting):
            return False
        self.leaders.append(self.best)
        self.best = setting
        return True

    def _beats(self, setting: Setting, score: Score) -> bool:
        if self._is_fed():
            return self._is_fed(score) and setting.cost < self.best.cost
        return self._is_fed(score) or score.rate > REAL_GAIN * self._score.rate

    def _workers(self) -> None:
        too_few = -1
        while not self._is_fed() and self.best.workers < _MOST_WORKERS:
            workers = self.best.workers
            more = min(self.cores if workers < self.cores else 2 * workers, _MOST_WORKERS)
            if self._score.is_saturated and workers >= self.cores:
                break
            if not self._try(workers=more):
                # A limit may lie between the two.
                if (
                    self.scores.get(self.best._replace(workers=more), True) is None
                    and more > workers + 1
                ):
                    self._try(workers=(workers + more) // 2)
                break
            too_few = workers
        if self._is_fed():
            self._fewest_workers(too_few)
        elif too_few < 0 and (self._score.is_idle or self.best.workers > self.cores):
            while self.best.workers and self._try(workers=self.best.workers // 2):
                pass
            if self._score.is_idle:
                self._try(workers=0)
        elif too_few < 0 and self.best.workers > 1:  # the rank's own thread may need a core
            self._try(workers=self.best.workers - max(1, self.best.workers // 8))

    def _fewest_workers(self, too_few: int) -> None:
        while self.best.workers - too_few > max(1, self.best.workers // 8):
            middle = (
                (too_few + self.best.workers + 1) // 2 if too_few >= 0 else self.best.workers // 2
            )
            too_few = too_few if self._try(workers=min(middle, self.best.workers - 1)) else middle

    def _other_knobs(self) -> None:
        best = self.best
        if self._is_fed():
            if best.workers and best.prefetch > 2:
                self._try(prefetch=2)
            return
        if best.is_torch and best.workers and not best.persistent:
            self._try(persistent=True)
        if best.is_torch and self.has_gpu:
            self._try(pin_memory=not best.pin_memory)
        if best.workers and not self._score.is_saturated:
            self._try(prefetch=2 * best.prefetch)
            if best.is_torch and best.workers <= self.cores and not self._is_fed():
                self._try(threads=max(2, self.cores // best.workers))
        elif best.threads > 1:
            self._try(threads=1)


ROUNDS = 3
_GAIN_IN_FEWER_ROUNDS = 1.25


def is_confirmed(
    winner: Sequence[Score], start: Sequence[Score], target: float | None, is_cheaper: bool
) -> bool:
    """From fresh trials that took turns. By chance, three beat three others once in 20."""

    def feeds(scores: Sequence[Score]) -> bool:
        return (
            target is not None and statistics.median(s.utilization or 0 for s in scores) >= target
        )

    if not winner or not start:
        return False
    if feeds(start):
        return feeds(winner) and is_cheaper
    if feeds(winner):
        return True
    ours, theirs = ([score.rate for score in scores] for scores in (winner, start))
    needed = REAL_GAIN if len(ours) >= ROUNDS else _GAIN_IN_FEWER_ROUNDS
    return min(ours) > max(theirs) and statistics.fmean(ours) > needed * statistics.fmean(theirs)
