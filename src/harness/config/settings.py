"""The settings of the files in launchers/."""

from dataclasses import dataclass
from typing import Any

from harness.system.errors import InputError, require_at_least, require_one_of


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


_MOST_RANKS = 65_536


@dataclass
class AuditConfig:
    budget_s: float
    strict: bool
    simulate_ranks: int | None
    against: str | None

    def __post_init__(self) -> None:
        require_at_least("audit.budget_s", self.budget_s, 0.001)
        if self.simulate_ranks is not None and not 1 <= self.simulate_ranks <= _MOST_RANKS:
            raise InputError(
                f"audit.simulate_ranks={self.simulate_ranks} is out of range: "
                f"use 1 to {_MOST_RANKS}."
            )
        if self.simulate_ranks and self.against:
            raise InputError("A simulation compares no batches. Leave audit.against out.")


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


@dataclass
class WandbConfig:
    mode: str
    project: str
    entity: str | None
    group: str | None

    def __post_init__(self) -> None:
        require_one_of("wandb.mode", self.mode, ("auto", "online", "offline", "disabled"))


@dataclass
class ReportConfig:
    runs: Any  # a path, or a list of them
    out: str | None


@dataclass
class SlurmConfig:
    """What a launcher file passes on to Hydra's launcher, whose own keys can't be swept."""

    partition: str | None
    account: str | None
    qos: str | None
    cpus_per_rank: int
    gpus_per_node: int | None
    memory_gb: int | None
    minutes: int

    def __post_init__(self) -> None:
        for key in ("cpus_per_rank", "gpus_per_node", "memory_gb", "minutes"):
            require_at_least(f"slurm.{key}", getattr(self, key), 1)


@dataclass
class ScanConfig:
    decode: bool
    out: str | None
