"""A loader's settings, and the search that chooses which to try next. It runs nothing itself.

Workers matter most, so they are searched first, by doubling and then halving the step. Each other
backend has its own best number of them, and so gets a search of its own. Each other knob is then
tried once, unless the last trial shows that it can't help. Two are tried only where a trial's
causes point to them: a limit on the workers' threads, and delivering batches out of order.

A faster setting always wins, and a slower one never does. A training step is "fed" when its
utilization reaches the target. Of settings that are as fast, the cheapest that feeds it wins.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from harness.results.ratios import SAME_WITHIN

REAL_GAIN = 1.05  # less is taken for noise
_MOST_WORKERS = 256

# In place of a Setting: run the user's loader untouched. That differs from a Setting with the
# same values, for which a ready DataLoader has to be rebuilt.
AS_GIVEN: Final = None


class Setting(NamedTuple):
    """A backend and the values of its knobs. None of them changes what a batch holds."""

    backend: str
    workers: int
    prefetch: int
    # Only torch_loader has these.
    persistent: bool = True
    pin_memory: bool = True
    # For these two, None leaves a user's loader as it is.
    threads: int | None = None
    in_order: bool | None = None

    @property
    def is_torch(self) -> bool:
        return self.backend == "torch_loader"

    @property
    def cost(self) -> tuple[int, int]:
        """The threads that it takes and, to break a tie, the batches that it holds in flight."""
        return self.workers * (self.threads or 1), self.workers * self.prefetch

    def knobs(self) -> dict[str, Any]:
        """Return the knobs that its backend has, by their names in the backend's config."""
        names = ["workers", "prefetch"]
        if self.is_torch:
            names += ["persistent", "pin_memory", "threads", "in_order"]
        return {name: getattr(self, name) for name in names}

    def overrides(self, rebuilds: bool) -> dict[str, Any]:
        """Return the setting by config key, with None for a knob that is left alone.

        `rebuilds` is for a ready DataLoader of the user's.
        """
        overrides: dict[str, Any] = {"backend": self.backend}
        overrides |= {f"backend.{name}": value for name, value in self.knobs().items()}
        if rebuilds:
            overrides["data.rebuild"] = True
        return overrides

    def dataloader_arguments(self) -> dict[str, Any]:
        """Return the setting as arguments of torch's DataLoader."""
        arguments: dict[str, Any] = {"num_workers": self.workers}
        if self.workers:  # DataLoader refuses these without workers
            arguments |= {"prefetch_factor": self.prefetch, "persistent_workers": self.persistent}
        arguments["pin_memory"] = self.pin_memory
        if self.in_order is False:
            arguments["in_order"] = False
        return arguments


@dataclass(frozen=True)
class Score:
    """The figures of one trial that the tuner decides by."""

    rate: float  # samples per second
    utilization: float | None  # None without a training step
    is_saturated: bool  # it used all the cores, so more of anything won't help
    is_idle: bool  # its workers mostly waited for the rank
    causes: tuple[str, ...] = ()  # of its wait, as in `Cause.cause`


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
    may_reorder: bool = False  # the loader is the user's own DataLoader, and has `in_order`
    former_bests: list[Setting] = field(default_factory=list, init=False)  # the start comes first
    _tried: dict[Setting, Score | None] = field(default_factory=dict, init=False)
    _top_rate: float = field(default=0, init=False)  # of all that took the lead

    def run(self) -> list[Setting]:
        """Return every setting that took the lead, from the best back to the start."""
        self._tried[self.best], self._top_rate = self.best_score, self.best_score.rate
        self._try_one_thread(self.best)
        if self.best.is_torch and self.best.workers and self.best_score.is_idle:
            self._try(persistent=True)  # they may idle only because each epoch restarts them
        self._search_workers()
        for backend in self.backends:
            # Where the step is fed, only a GPU's decoder is likely to save cores.
            if backend != self.best.backend and (backend == "dali_gpu" or not self._is_fed):
                self._search_backend(backend)
        self._try_other_knobs()
        # Last, since it costs repeatability: it is used only for what nothing else could gain.
        if self.may_reorder and self.calls_for_reordering:
            self._try(in_order=False)
        return [self.best, *reversed(self.former_bests)]

    @property
    def calls_for_reordering(self) -> bool:
        """Whether the best setting falls short, and slow samples held up batches in some trial."""
        is_seen = any(score and "slow_samples" in score.causes for score in self._tried.values())
        is_possible = self.best.workers > 1 and self.best.in_order is not False
        return is_seen and is_possible and not self._is_fed

    def _try(self, **changes: Any) -> bool:
        """Measure the best setting with these changes, and return whether that took the lead."""
        setting = self._best_with(**changes)
        leads = self._compete(setting)
        return self._try_one_thread(setting) or leads

    def _try_one_thread(self, setting: Setting) -> bool:
        """Repeat a setting with one thread in each worker, if its trial showed too many.

        That holds for a setting that lost, too: its threads may be why more workers did not help.
        """
        score = self._tried.get(setting)
        if not (score and "too_many_threads" in score.causes and setting.is_torch):
            return False
        return setting.workers > 0 and self._compete(setting._replace(threads=1))

    def _compete(self, setting: Setting) -> bool:
        """Measure a setting that has not run yet, and return whether it took the lead."""
        if setting in self._tried or (not setting.is_torch and setting.workers < 1):
            return False
        score = self._tried[setting] = self.measure(setting)
        if score is None or not self._beats_best(setting, score) or not self.is_safe(setting):
            return False
        self.former_bests.append(self.best)
        self.best, self.best_score = setting, score
        self._top_rate = max(self._top_rate, score.rate)
        return True

    def _best_with(self, **changes: Any) -> Setting:
        setting = self.best._replace(**changes)
        if setting.is_torch:
            return setting
        # Reset the knobs that DALI lacks, so that equal settings compare as equal.
        return Setting(setting.backend, setting.workers, setting.prefetch)

    def _beats_best(self, setting: Setting, score: Score) -> bool:
        if score.rate > REAL_GAIN * self._top_rate:
            return True
        if setting.in_order != self.best.in_order:  # only a real gain is worth the order
            return False
        # Against the top rate, or else several small losses could add up to a large one.
        if score.rate < (1 - SAME_WITHIN) * self._top_rate or not self._feeds_step(score):
            return False
        return not self._is_fed or setting.cost < self.best.cost

    def _feeds_step(self, score: Score) -> bool:
        return self.target is not None and (score.utilization or 0) >= self.target

    @property
    def _is_fed(self) -> bool:
        return self._feeds_step(self.best_score)

    def _search_backend(self, backend: str) -> None:
        """Follow a backend's rate over the numbers of workers, even while it is behind the best."""

        def score_with(workers: int) -> Score | None:
            self._try(backend=backend, workers=workers)
            return self._tried.get(self._best_with(backend=backend, workers=workers))

        first_workers = peak_workers = workers = max(1, self.best.workers)
        peak = score_with(workers)
        if peak is None:
            return
        while workers > 1 and not self._is_fed:
            workers //= 2
            score = score_with(workers)
            # Go on over level ground: workers that only get in the way cost about the same.
            if score is None or REAL_GAIN * score.rate < peak.rate:
                break
            if score.rate > peak.rate:
                peak, peak_workers = score, workers
        while first_workers <= peak_workers <= _MOST_WORKERS // 2 and not self._is_fed:
            if peak.is_saturated and peak_workers >= self.cores:
                break
            score = score_with(2 * peak_workers)
            if score is None or score.rate <= REAL_GAIN * peak.rate:
                break
            peak, peak_workers = score, 2 * peak_workers
        if self.best.backend == backend:
            self._search_workers()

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
            # One worker reads no faster than the rank itself did, so start with two.
            more = min(max(2, self.cores if workers < self.cores else 2 * workers), _MOST_WORKERS)
            if not self._try(workers=more):
                # A limit may lie between the two, or a worker on every core may starve the step.
                has_failed = self._has_failed(self.best._replace(workers=more))
                if (has_failed or more == self.cores) and more > workers + 1:
                    self._try(workers=(workers + more) // 2)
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
        elif (best.threads or 1) > 1:
            self._try(threads=1)
