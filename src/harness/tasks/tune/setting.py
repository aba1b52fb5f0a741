"""One point of the search, and what a trial showed of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """Nothing here changes the work."""

    backend: str
    workers: int
    prefetch: int
    persistent: bool = True
    pin_memory: bool = True
    threads: int = 1

    @property
    def is_torch(self) -> bool:
        return self.backend == "torch_loader"

    @property
    def cost(self) -> tuple[int, int]:
        return self.workers * self.threads, self.workers * self.prefetch

    def backend_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._fields[1 : None if self.is_torch else 3]}

    def overrides(self, rebuilds: bool) -> dict[str, Any]:
        """By config key. `rebuilds` is for a ready DataLoader of the user's."""
        keys = {f"backend.{key}": value for key, value in self.backend_keys().items()}
        return {"backend": self.backend} | keys | ({"data.rebuild": True} if rebuilds else {})

    def loader_arguments(self) -> dict[str, Any]:
        """Of torch's DataLoader."""
        pool = {"prefetch_factor": self.prefetch, "persistent_workers": self.persistent}
        return {
            "num_workers": self.workers,
            **(pool if self.workers else {}),
            "pin_memory": self.pin_memory,
        }


@dataclass(frozen=True)
class Score:
    rate: float
    utilization: float | None
    is_saturated: bool  # it used all the cores, so more of anything won't help
    is_idle: bool  # its workers mostly waited for the rank
