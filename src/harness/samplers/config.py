from dataclasses import dataclass, fields

from harness.contracts.errors import require_at_least
from harness.contracts.part import PartConfig


@dataclass
class SamplerConfig(PartConfig):
    def order_settings(self) -> dict[str, object]:
        """The settings that shape the order, by config key: a checkpoint must match them."""
        own = [field.name for field in fields(self)[len(fields(PartConfig)) :]]
        return {"sampler": self.name} | {f"sampler.{key}": getattr(self, key) for key in own}


@dataclass
class ChunkedConfig(SamplerConfig):
    interleave: int

    def __post_init__(self) -> None:
        require_at_least("sampler.interleave", self.interleave, 1)


@dataclass
class NativeConfig(SamplerConfig):
    """Makes no plan: its target is the backend's own reader."""

    shuffle: bool
    stick_to_shard: bool
