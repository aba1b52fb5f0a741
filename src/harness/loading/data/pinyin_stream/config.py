"""The settings of `data=pinyin_stream`. docs/reference/pinyin.md explains each."""

import codecs
import os
import re
from dataclasses import dataclass, replace
from typing import ClassVar

from harness.loading.data.config import FileDataConfig
from harness.storage.location import Location
from harness.system.errors import InputError, UnsupportedError, require_at_least

_HUB_NAME = re.compile(r"(hf://(?:datasets/)?)?(\w[\w.-]*/\w[\w.-]*)/?", re.ASCII)
_TEXT_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".txt", ".text")
EXTENSIONS = (*_TEXT_EXTENSIONS, *(f"{name}.gz" for name in _TEXT_EXTENSIONS), ".parquet")
# These are unpacked into the cache before they are read.
UNPACKED_EXTENSIONS = (
    *(f"{name}.zst" for name in _TEXT_EXTENSIONS),
    *(f"{name}{packing}" for name in (".csv", ".tsv") for packing in ("", ".gz", ".zst")),
)


@dataclass
class PinyinConfig(FileDataConfig):
    """Where a corpus's text is, and how its spans are typed and turned into token ids."""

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
            self.encoding = _codec_name(self.encoding)

    @property
    def odds(self) -> tuple[float, float, float]:
        return self.full_odds, self.initials_odds, self.mixed_odds

    @property
    def hub_name(self) -> str | None:
        """The hub dataset that `data.path` names, or None if it names files.

        Without `hf://`, `owner/name` is a path if `owner` exists here or `name` is a corpus file's.
        """
        match = _HUB_NAME.fullmatch(self.path) if isinstance(self.path, str) else None
        if not match:
            return None
        scheme, name = match.groups()
        is_path = os.path.exists(name.partition("/")[0]) or name.endswith(
            EXTENSIONS + UNPACKED_EXTENSIONS
        )
        return name if scheme or not is_path else None

    def locations(self) -> list[Location]:
        return [] if self.hub_name else super().locations()

    def for_scanning(self) -> FileDataConfig:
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


def _codec_name(encoding: str) -> str:
    """Return the codec that decodes a line from anywhere in a file of this encoding.

    Lines are found by their bytes, so an encoding whose line break is not ASCII's is refused.
    """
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
