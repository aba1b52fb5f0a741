"""The settings of `data=zoe_mix`. docs/reference/mixes.md explains each."""

from dataclasses import dataclass, fields, replace
from typing import Any

from harness.loading.data.config import FileDataConfig
from harness.system.errors import InputError, UnsupportedError, require_at_least, require_one_of

# The mean and the standard deviation of each channel, on a scale of 0 to 1.
NORMALISATIONS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "siglip": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}
_MAXIMUMS = {
    "image_size": 4096,
    "image_token_length": 2**20,
    "min_patch_grid": 64,
    "max_patch_grid": 64,
    "max_num_frame": 4096,
    "max_length": 2**22,
}
# Settings that only shape the batch, and so change no row's tokens.
_BATCH_SETTINGS = (
    "pack",
    "variable_length",
    "position_ids",
    "reset_position_ids",
    "loss_mask",
    "shift_token",
    "cu_seqlens",
    "causal_mask",
    "reset_attention_mask",
    "normalize_type",
)


@dataclass
class ZoeMixConfig(FileDataConfig):
    """How a conversation becomes tokens and tiles, and how rows are put into a batch."""

    media_root: str | None
    tokenizer: str | None
    image_size: int
    image_token_length: int
    process_type: str
    min_patch_grid: int
    max_patch_grid: int
    normalize_type: str
    max_num_frame: int
    max_fps: float
    audio_tokens_per_second: float
    text_audio_interval_ratio: Any  # as typed; from __post_init__ on, None or a list of counts
    pack: str
    max_length: int
    too_long: str
    variable_length: bool
    position_ids: bool
    reset_position_ids: bool
    loss_mask: bool
    shift_token: bool
    cu_seqlens: bool
    causal_mask: bool
    reset_attention_mask: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, maximum in _MAXIMUMS.items():
            if not 1 <= getattr(self, key) <= maximum:
                raise InputError(
                    f"data.{key}={getattr(self, key)} is out of range: use 1 to {maximum}."
                )
        require_at_least("data.max_patch_grid", self.max_patch_grid, self.min_patch_grid)
        require_at_least("data.max_fps", self.max_fps, 0.001)
        require_at_least("data.audio_tokens_per_second", self.audio_tokens_per_second, 0.001)
        require_one_of("data.process_type", self.process_type, ("anyres", "dynamic"))
        require_one_of("data.normalize_type", self.normalize_type, NORMALISATIONS)
        require_one_of("data.pack", self.pack, ("none", "source", "across"))
        require_one_of("data.too_long", self.too_long, ("fail", "skip", "truncate"))
        self.position_ids |= self.reset_position_ids
        self.causal_mask |= self.reset_attention_mask
        if self.text_audio_interval_ratio is not None:
            self.text_audio_interval_ratio = _parse_ratio(self.text_audio_interval_ratio)

    def for_scanning(self) -> FileDataConfig:
        too_long = "skip" if self.too_long == "fail" else self.too_long
        return replace(self, on_error="skip", too_long=too_long)

    def check(self, sampler: str, bucketed: bool) -> None:
        if bucketed and self.pack != "none":
            raise UnsupportedError(
                "sampler.buckets gives each batch one shape, so it can't pack. Use data.pack=none."
            )

    def check_for_training(self) -> None:
        super().check_for_training()
        if self.path is not None and not self.tokenizer:
            raise InputError(
                "Training on conversations needs your model's tokenizer. Pass data.tokenizer= with "
                "a tokenizer.json or a hub name, or data.tokenizer=bytes for a token for each byte."
            )

    def layout_settings(self) -> dict[str, Any]:
        """Return the settings that a row's tokens depend on, apart from the tokenizer.

        Their names and their order are part of the fingerprint in stored loader states.
        """
        common = [field.name for field in fields(FileDataConfig) if field.name != "name"]
        irrelevant = (*_BATCH_SETTINGS, *common, "tokenizer", "media_root")
        irrelevant += () if self.too_long == "truncate" else ("too_long",)
        keys = [field.name for field in fields(self) if field.name not in irrelevant]
        return {key: getattr(self, key) for key in keys}


def _parse_ratio(ratio: Any) -> list[int]:
    """Return the counts in `data.text_audio_interval_ratio`, a list or comma-separated text."""
    items = ratio if isinstance(ratio, list) else str(ratio).split(",")
    counts = [str(item).strip() for item in items]
    if not counts or len(counts) % 2 or not all(n.isdecimal() and int(n) for n in counts):
        raise InputError(
            "data.text_audio_interval_ratio must be pairs of counts above 0, text then "
            "audio, such as [1,10,4,10]."
        )
    return [int(count) for count in counts]
