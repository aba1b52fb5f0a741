"""Predicts how fast a loop would be if its loader did less work, or had more workers or cores.

Without workers, loading and the step take turns. With them, the pace is that of the slowest of
three things: the training process, the workers, and the cores. What this leaves unexplained of the
measured pace stays, unless a cure removes it or the work that it comes with.
"""

from dataclasses import dataclass, replace

_MOST_GROWTH = 4  # times the workers or the cores; how storage behaves beyond that is a guess
_GOOD_ENOUGH = 1.03  # times the best pace; more workers than reach this only cost memory


@dataclass(frozen=True)
class Loop:
    """One rank's loop. Times are milliseconds for each sample."""

    measured_ms: float
    step_ms: float  # the pace with a perfect loader; 0 for a benchmark without a step
    step_cpu_ms: float
    cpu_ms: float  # of the loader's work
    blocked_ms: float  # of that work, which takes no core
    receiving_ms: float  # in the training process
    workers: int
    cores: int
    fixed_ms: float = 0  # of the measured pace, lost to restarts and stalls
    epoch_batches: float = float("inf")  # the wait for an epoch's first batch is never hidden

    @property
    def work_ms(self) -> float:
        return self.cpu_ms + self.blocked_ms

    @property
    def modelled_ms(self) -> float:
        if not self.workers:
            return self.step_ms + self.work_ms + self.receiving_ms
        return max(
            self.step_ms + self.receiving_ms + self.work_ms / self.epoch_batches,
            self.work_ms / self.workers,
            (self.cpu_ms + self.step_cpu_ms + self.receiving_ms) / self.cores,
        )

    @property
    def unexplained_ms(self) -> float:
        return self.measured_ms - self.modelled_ms

    def gain(self, changed: "Loop | None" = None, saved_ms: float = 0) -> float:
        """Return the speed-up from a change, and from saving some of the unexplained time."""
        changed, unexplained_ms = changed or self, self.unexplained_ms
        # Time that the model overstates was hidden behind a GPU's work, which workers can't repeat.
        if changed.workers or self.workers:
            unexplained_ms = max(0, unexplained_ms)
        modelled_ms = changed.modelled_ms
        if self.workers and self.unexplained_ms < 0:
            modelled_ms *= self.measured_ms / self.modelled_ms
        # Most of the rest comes from uneven samples and late handovers, and shrinks with the work.
        varying_ms = max(0, unexplained_ms - saved_ms - self.fixed_ms)
        if less_ms := self.work_ms - changed.work_ms:
            saved_ms += less_ms * min(1, varying_ms / self.work_ms)
        after_ms = modelled_ms + unexplained_ms - saved_ms
        return max(1, self.measured_ms / max(after_ms, self.step_ms, self.measured_ms / 1000))

    def without(self, cpu_ms: float = 0, blocked_ms: float = 0) -> "Loop":
        return replace(
            self,
            cpu_ms=max(0, self.cpu_ms - cpu_ms),
            blocked_ms=max(0, self.blocked_ms - blocked_ms),
        )

    def with_enough_workers(self) -> "Loop":
        """Return the loop with the fewest workers that do about as well as any number."""
        counts = range(self.workers, _MOST_GROWTH * max(self.workers, self.cores) + 1)
        loops = [replace(self, workers=workers) for workers in counts]
        best_ms = min(loop.modelled_ms for loop in loops)
        enough = next(loop for loop in loops if loop.modelled_ms <= _GOOD_ENOUGH * best_ms)
        # Samples vary, so workers that only just keep up on average would often fall behind.
        is_tight = enough.workers and enough.work_ms / enough.workers > 0.8 * self.step_ms > 0
        if is_tight and enough.workers > self.workers:
            has_room = enough.workers < self.cores or self.blocked_ms > self.cpu_ms
            return replace(enough, workers=min(counts[-1], enough.workers + has_room))
        return enough
