from dataclasses import dataclass
from typing import Any

from harness.contracts.errors import require_one_of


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
