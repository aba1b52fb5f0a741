import codecs
import os
import re
from dataclasses import dataclass, replace
from typing import ClassVar

from harness.loading.data.config import DataConfig
from harness.storage.location import Location
from harness.system.errors import InputError, UnsupportedError, require_at_least

_HUB_NAME = re.compile(r"(hf://(?:datasets/)?)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_TEXT = (".jsonl", ".ndjson", ".json", ".txt", ".text")
EXTENSIONS = (*_TEXT, *(f"{name}.gz" for name in _TEXT), ".parquet")


@dataclass
class PinyinConfig(DataConfig):
    takes_several_paths: ClassVar[bool] = True

    hub_config: str | None
    text_field: str | None
    encoding: str | None
    max_samples: int | None
    vocabulary: str | None
    full_odds: float
    initials_odds: float
    mixed_odds: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("data.max_samples", self.max_samples, 1)
        for way in ("full", "initials", "mixed"):
            require_at_least(f"data.{way}_odds", getattr(self, f"{way}_odds"), 0)
        if not sum(self.odds):
            raise InputError("Set data.full_odds, data.initials_odds or data.mixed_odds above 0.")
        if self.encoding is not None:
            self.encoding = _canonical(self.encoding)

    @property
    def odds(self) -> tuple[float, float, float]:
        return self.full_odds, self.initials_odds, self.mixed_odds

    @property
    def hub_name(self) -> str | None:
        """`owner/name` means the hub, unless it looks like a path that starts here."""
        match = _HUB_NAME.fullmatch(self.path) if isinstance(self.path, str) else None
        if not match:
            return None
        is_path = os.path.exists(match[2].partition("/")[0]) or match[2].endswith(EXTENSIONS)
        return match[2] if match[1] or not is_path else None

    def locations(self) -> list[Location]:
        return [] if self.hub_name else super().locations()

    def for_scanning(self) -> DataConfig:
        return replace(self, on_error="skip", max_samples=None)

    def check(self, sampler: str, bucketed: bool) -> None:
        reasons = {
            "distributed": "a full permutation needs every sample listed",
            "flop_balance": "balancing and buckets need every sample's cost, and these are alike",
            "native": "DALI has no reader for text",
        }
        if sampler in reasons:
            raise UnsupportedError(
                f"sampler={sampler} can't order a stream of text: {reasons[sampler]}. "
                "Use sampler=chunked or sampler=sequential."
            )


def _canonical(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
        name = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)
        if "\n".encode(name).strip(b"\0") == b"\n":
            return name
    except (LookupError, ValueError):
        pass
    raise InputError(
        f"data.encoding={encoding} is no text encoding. Use one such as utf-8, gb18030 or big5."
    )
