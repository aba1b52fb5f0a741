"""The settings of the samplers. Their defaults are in conf/sampler/."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from harness.loading.component import ComponentConfig
from harness.storage.cache import digest
from harness.storage.text import read_yaml
from harness.system.errors import InputError, require_at_least
from harness.system.user_code import check_reference

_LANDSCAPE = [(240, 360, 0.2), (360, 540, 0.5), (480, 720, 0.3)]
_SQUARE = [(256, 256, 0.2), (384, 384, 0.5), (512, 512, 0.3)]
DEFAULT_BUCKETS = [*_LANDSCAPE, *((w, h, weight) for h, w, weight in _LANDSCAPE), *_SQUARE]
MAX_BUCKETS = 60


class Bucket(NamedTuple):
    """An entry of `sampler.buckets`: a resolution, and how often it is chosen over others."""

    height: int
    width: int
    weight: float


@dataclass
class SamplerConfig(ComponentConfig):
    """The settings of any sampler. `build(catalog, sharding)` returns the sampler."""

    def order_settings(self) -> dict[str, object]:
        """Return the settings that shape the order, by config key. A checkpoint must match them."""
        inherited = len(fields(ComponentConfig))
        keys = [field.name for field in fields(self)[inherited:]]
        return {"sampler": self.name} | {f"sampler.{key}": getattr(self, key) for key in keys}

    def check(self) -> None:
        """Refuse settings that name something which is not there."""


@dataclass
class ChunkedConfig(SamplerConfig):
    """The settings of `sampler=chunked`."""

    interleave: int  # the number of chunks whose samples are mixed at a time

    def __post_init__(self) -> None:
        require_at_least("sampler.interleave", self.interleave, 1)


@dataclass
class NativeConfig(SamplerConfig):
    """The settings of `sampler=native`, which leaves sharding and shuffling to DALI.

    It makes no plan: its target is a `NativeReader`, which takes the backend's place.
    """

    shuffle: bool
    stick_to_shard: bool


@dataclass
class CustomSamplerConfig(SamplerConfig):
    """The settings of `sampler=custom`."""

    target: str | None
    args: dict[str, Any]

    def order_settings(self) -> dict[str, object]:
        # The file may move, and an argument may be a secret.
        name = str(self.target).rpartition(":")[2]
        return {"sampler": self.name, "sampler.target": name, "sampler.args": digest(self.args)}

    def check(self) -> None:
        if self.target is None:
            raise InputError("sampler=custom needs sampler.target=file.py:MySampler.")
        check_reference("sampler.target", self.target)


@dataclass
class FlopBalanceConfig(SamplerConfig):
    """The settings of `sampler=flop_balance`."""

    # `__post_init__` turns what the user typed into None, or a list of [height, width, weight].
    buckets: Any

    def __post_init__(self) -> None:
        table = self.buckets
        if table is None or table is False:
            self.buckets = None
            return
        if table is True or table == "default":
            table = DEFAULT_BUCKETS
        elif isinstance(table, str):
            table = read_yaml(Path(table).expanduser())
        if not isinstance(table, list) or not 0 < len(table) <= MAX_BUCKETS:
            raise InputError(
                f"sampler.buckets must be `default`, or a list of up to {MAX_BUCKETS} "
                "[height, width, weight] entries, or a YAML file that holds one."
            )
        self.buckets = [list(_parse_bucket(number, entry)) for number, entry in enumerate(table, 1)]


def _parse_bucket(number: int, entry: Any) -> Bucket:
    try:
        height, width, weight = entry
        bucket = Bucket(int(height), int(width), float(weight))
        sides_fit = 16 <= bucket.height <= 4096 and 16 <= bucket.width <= 4096
        if sides_fit and 0 < bucket.weight < float("inf"):
            return bucket
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"sampler.buckets: entry {number} must be [height, width, weight], with sides of 16 to "
        "4096 and a weight above 0."
    )
