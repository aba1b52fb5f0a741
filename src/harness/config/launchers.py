"""The settings of the files in launchers/."""

from dataclasses import dataclass

from harness.contracts.errors import require_at_least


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
