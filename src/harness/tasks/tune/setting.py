"""One point of the search, and what a trial showed of it."""

from dataclasses import dataclass
from typing import Any, Final, NamedTuple

# In place of a Setting: run the user's loader untouched. That differs from a Setting with the
# same values, for which a ready DataLoader has to be rebuilt.
AS_GIVEN: Final = None


class Setting(NamedTuple):
    """A backend and the values of its knobs. None of them changes which batches are made."""

    backend: str
    workers: int
    prefetch: int
    # Only torch_loader has these.
    persistent: bool = True
    pin_memory: bool = True
    threads: int = 1

    @property
    def is_torch(self) -> bool:
        return self.backend == "torch_loader"

    @property
    def cost(self) -> tuple[int, int]:
        """The threads that it takes and, to break a tie, the batches that it holds in flight."""
        return self.workers * self.threads, self.workers * self.prefetch

    def knobs(self) -> dict[str, Any]:
        """Return the knobs that its backend has, by their names in the backend's config."""
        names = ["workers", "prefetch"]
        if self.is_torch:
            names += ["persistent", "pin_memory", "threads"]
        return {name: getattr(self, name) for name in names}

    def overrides(self, rebuilds: bool) -> dict[str, Any]:
        """Return the setting by config key. `rebuilds` is for a ready DataLoader of the user's."""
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
        return arguments | {"pin_memory": self.pin_memory}


@dataclass(frozen=True)
class Score:
    """The figures of one trial that the tuner decides by."""

    rate: float  # samples per second
    utilization: float | None  # None without a training step
    is_saturated: bool  # it used all the cores, so more of anything won't help
    is_idle: bool  # its workers mostly waited for the rank
