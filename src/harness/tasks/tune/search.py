"""Chooses which settings to try, one after another. It runs nothing itself.

Workers matter most, so they are searched first, by doubling and then halving the step. Each other
knob is then tried once, unless the last trial shows that it can't help.

A training step is "fed" when its utilization reaches the target. Until then, or without a step,
a faster setting wins. From then on, a cheaper one that still feeds it wins.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.tasks.tune.setting import Score, Setting

REAL_GAIN = 1.05  # less is taken for noise
_MOST_WORKERS = 256


@dataclass
class Search:
    """A greedy search that changes one knob of the best setting at a time."""

    # Runs a trial. It returns None if that failed, broke a limit, or found no time left.
    measure: Callable[[Setting], Score | None]
    is_safe: Callable[[Setting], bool]  # asked of each setting that is about to take the lead
    best: Setting  # at first, the start
    best_score: Score
    cores: int
    target: float | None  # the utilization to reach, if there is a step
    backends: Sequence[str] = ()
    has_gpu: bool = False
    former_bests: list[Setting] = field(default_factory=list, init=False)  # the start comes first
    _tried: dict[Setting, Score | None] = field(default_factory=dict, init=False)

    def run(self) -> list[Setting]:
        """Return every setting that took the lead, from the best back to the start."""
        self._tried[self.best] = self.best_score
        if self.best.is_torch and self.best.workers and self.best_score.is_idle:
            self._try(persistent=True)  # they may idle only because each epoch restarts them
        self._search_workers()
        for backend in self.backends:
            # Where the step is fed, only a GPU's decoder is likely to save cores.
            may_win = backend != self.best.backend and (backend == "dali_gpu" or not self._is_fed)
            if may_win and self._try(backend=backend, workers=max(1, self.best.workers)):
                self._search_workers()
        self._try_other_knobs()
        return [self.best, *reversed(self.former_bests)]

    def _try(self, **changes: Any) -> bool:
        """Measure the best setting with these changes, and return whether that took the lead."""
        setting = self.best._replace(**changes)
        if not setting.is_torch:
            if setting.workers < 1:
                return False
            # Reset the knobs that DALI lacks, so that equal settings compare as equal.
            setting = Setting(setting.backend, setting.workers, setting.prefetch)
        if setting in self._tried:
            return False
        score = self._tried[setting] = self.measure(setting)
        if score is None or not self._beats_best(setting, score) or not self.is_safe(setting):
            return False
        self.former_bests.append(self.best)
        self.best, self.best_score = setting, score
        return True

    def _beats_best(self, setting: Setting, score: Score) -> bool:
        if self._is_fed:
            return self._feeds_step(score) and setting.cost < self.best.cost
        return self._feeds_step(score) or score.rate > REAL_GAIN * self.best_score.rate

    def _feeds_step(self, score: Score) -> bool:
        return self.target is not None and (score.utilization or 0) >= self.target

    @property
    def _is_fed(self) -> bool:
        return self._feeds_step(self.best_score)

    def _search_workers(self) -> None:
        too_few = self._add_workers()
        if self._is_fed:
            self._find_fewest_workers(too_few)
        elif too_few is None:
            self._remove_workers()

    def _add_workers(self) -> int | None:
        """Go to one worker for each core, and then double them while that helps.

        Return the last count that such a step improved on, or None if the first did not help.
        """
        too_few = None
        while not self._is_fed and self.best.workers < _MOST_WORKERS:
            workers = self.best.workers
            if self.best_score.is_saturated and workers >= self.cores:
                break
            more = min(self.cores if workers < self.cores else 2 * workers, _MOST_WORKERS)
            if not self._try(workers=more):
                if self._has_failed(self.best._replace(workers=more)) and more > workers + 1:
                    self._try(workers=(workers + more) // 2)  # a limit may lie between the two
                break
            too_few = workers
        return too_few

    def _has_failed(self, setting: Setting) -> bool:
        return setting in self._tried and self._tried[setting] is None

    def _remove_workers(self) -> None:
        """See whether fewer workers are faster, given that more were not."""
        workers = self.best.workers
        if self.best_score.is_idle or workers > self.cores:
            while self.best.workers and self._try(workers=self.best.workers // 2):
                pass
            if self.best_score.is_idle:
                self._try(workers=0)
        elif workers > 1:  # the rank's thread may need a core
            self._try(workers=workers - max(1, workers // 8))

    def _find_fewest_workers(self, too_few: int | None) -> None:
        """Bisect for the fewest workers that feed the step, to within an eighth."""
        low = -1 if too_few is None else too_few  # even 0 workers may be enough
        while self.best.workers - low > max(1, self.best.workers // 8):
            high = self.best.workers
            middle = (low + high + 1) // 2 if low >= 0 else high // 2
            if not self._try(workers=min(middle, high - 1)):
                low = middle

    def _try_other_knobs(self) -> None:
        best = self.best  # as the search for workers left it
        if self._is_fed:
            if best.workers and best.prefetch > 2:
                self._try(prefetch=2)
            return
        if best.is_torch and best.workers and not best.persistent:
            self._try(persistent=True)
        if best.is_torch and self.has_gpu:
            self._try(pin_memory=not best.pin_memory)
        if best.workers and not self.best_score.is_saturated:
            self._try(prefetch=2 * best.prefetch)
            if best.is_torch and best.workers <= self.cores and not self._is_fed:
                self._try(threads=max(2, self.cores // best.workers))
        elif best.threads > 1:
            self._try(threads=1)
