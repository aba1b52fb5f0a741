from dataclasses import dataclass

from harness.contracts.errors import InputError, require_at_least


@dataclass
class TuneConfig:
    budget_s: float
    utilization: float
    seconds: float | None
    memory_mb: int | None

    def __post_init__(self) -> None:
        require_at_least("tune.budget_s", self.budget_s, 1)
        require_at_least("tune.seconds", self.seconds, 0.001)
        require_at_least("tune.memory_mb", self.memory_mb, 1)
        if self.seconds and 3 * self.seconds > self.budget_s:
            raise InputError(
                f"tune.budget_s={self.budget_s:g} has no room for trials of tune.seconds="
                f"{self.seconds:g}. Give it at least thirty times that."
            )
        if not 0 < self.utilization < 1:
            raise InputError(
                f"tune.utilization={self.utilization} is out of range: it is a share below "
                "1, such as 0.95."
            )

    @property
    def window_s(self) -> float:
        return self.seconds or min(max(self.budget_s / 100, 1), 5)
