from dataclasses import dataclass

from harness.contracts.errors import InputError, require_at_least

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
