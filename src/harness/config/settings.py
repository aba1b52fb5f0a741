"""The dataclasses for the sections of conf/config.yaml, in its order, and for `slurm`.

The YAML files hold the defaults and explain each key. These classes check the values.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from harness.results.result import FINDING_KINDS
from harness.system.errors import InputError, require_at_least, require_one_of

SHOWING_TASKS = ("report", "workspace", "preview")  # they measure nothing, so they leave no result
_MOST_SIMULATED_RANKS = 65_536


@dataclass
class MeasureConfig:
    """How trials are timed, and the training step that they feed."""

    seconds: float
    epochs: int | None
    repeats: int
    timeout_s: float | None
    step_ms: float
    cache: str
    step: str | None = None
    max_repeats: int = 8

    def __post_init__(self) -> None:
        require_at_least("measure.seconds", self.seconds, 0.001)
        require_at_least("measure.epochs", self.epochs, 1)
        require_at_least("measure.repeats", self.repeats, 1)
        require_at_least("measure.max_repeats", self.max_repeats, 1)
        require_at_least("measure.timeout_s", self.timeout_s, 0.001)
        require_at_least("measure.step_ms", self.step_ms, 0)
        require_one_of("measure.cache", self.cache, ("warm", "cold"))
        if self.step and self.step_ms:
            raise InputError("measure.step takes the place of measure.step_ms. Leave one out.")

    @property
    def is_paced(self) -> bool:
        """Whether a training step, real or simulated, takes each batch."""
        return bool(self.step or self.step_ms)


@dataclass
class AuditConfig:
    """The settings of `task=audit`."""

    budget_s: float
    strict: bool
    simulate_ranks: int | None
    against: str | None
    accept: Any  # a kind of finding, or a list of them

    def __post_init__(self) -> None:
        given = [self.accept] if isinstance(self.accept, str) else self.accept or []
        self.accept = (
            [str(kind).strip().lower() for kind in given]
            if isinstance(given, Iterable)
            else [given]
        )
        if unknown := [kind for kind in self.accept if kind not in (*FINDING_KINDS, "unchecked")]:
            raise InputError(
                f"audit.accept: {unknown[0]} is no kind of finding. Choose from "
                f"{', '.join(sorted(FINDING_KINDS))} and unchecked."
            )
        require_at_least("audit.budget_s", self.budget_s, 0.001)
        if (
            self.simulate_ranks is not None
            and not 1 <= self.simulate_ranks <= _MOST_SIMULATED_RANKS
        ):
            raise InputError(
                f"audit.simulate_ranks={self.simulate_ranks} is out of range: "
                f"use 1 to {_MOST_SIMULATED_RANKS}."
            )
        if self.simulate_ranks and self.against:
            raise InputError("A simulation compares no batches. Leave audit.against out.")


@dataclass
class WatchConfig:
    """When `task=watch` reports on the running job, and when it ends it, if it does."""

    steps: int | None
    seconds: float | None
    function: str | None
    every_s: float | None = None
    stall_s: float | None = None

    def __post_init__(self) -> None:
        require_at_least("watch.every_s", self.every_s, 0.1)
        require_at_least("watch.stall_s", self.stall_s, 0.1)
        require_at_least("watch.steps", self.steps, 1)
        require_at_least("watch.seconds", self.seconds, 0.001)


@dataclass
class ScanConfig:
    """The settings of `task=scan`."""

    decode: bool
    out: str | None


@dataclass
class TuneConfig:
    """The settings of `task=tune`."""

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
        """The length of a trial's timed window."""
        return self.seconds or min(max(self.budget_s / 100, 1), 5)


@dataclass
class WandbConfig:
    """Whether and where results are logged to Weights & Biases."""

    mode: str
    project: str
    entity: str | None
    group: str | None

    def __post_init__(self) -> None:
        require_one_of("wandb.mode", self.mode, ("auto", "online", "offline", "disabled"))


@dataclass
class ReportConfig:
    """What `task=report` reads, and where it and `task=preview` write."""

    runs: Any  # a path, a list of them, or None for the default output folders
    out: str | None


@dataclass
class SlurmConfig:
    """The resources that a file in launchers/ asks Slurm for.

    The file passes them on to Hydra's launcher, whose own keys can't be swept.
    """

    partition: str | None
    account: str | None
    qos: str | None
    cpus_per_rank: int
    gpus_per_node: int | None
    memory_gb: int | None
    minutes: int
    wait: bool = True

    def __post_init__(self) -> None:
        for key in ("cpus_per_rank", "gpus_per_node", "memory_gb", "minutes"):
            require_at_least(f"slurm.{key}", getattr(self, key), 1)
        for key, value in vars(self).items():
            require_one_line(f"slurm.{key}", value)


def require_one_line(key: str, value: object) -> None:
    """Refuse text with a control character. In a batch script, a new line would be a command."""
    if isinstance(value, str) and re.search(r"[\x00-\x1f\x7f]", value):
        raise InputError(
            f"{key} holds a line break or another control character, which can't go into a batch "
            f"script. Remove it from {value!r}."
        )
