from dataclasses import dataclass

from harness.contracts.errors import InputError, require_at_least, require_one_of


@dataclass
class MeasureConfig:
    seconds: float
    epochs: int | None
    repeats: int
    timeout_s: float | None
    step_ms: float
    cache: str
    step: str | None = None

    def __post_init__(self) -> None:
        require_at_least("measure.seconds", self.seconds, 0.001)
        require_at_least("measure.epochs", self.epochs, 1)
        require_at_least("measure.repeats", self.repeats, 1)
        require_at_least("measure.timeout_s", self.timeout_s, 0.001)
        require_at_least("measure.step_ms", self.step_ms, 0)
        require_one_of("measure.cache", self.cache, ("warm", "cold"))
        if self.step and self.step_ms:
            raise InputError("measure.step takes the place of measure.step_ms. Leave one out.")

    @property
    def is_paced(self) -> bool:
        return bool(self.step or self.step_ms)
