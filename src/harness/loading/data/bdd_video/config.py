"""The settings of `data=bdd_video`. conf/data/bdd_video.yaml explains each one."""

from dataclasses import dataclass

from harness.loading.data.config import VisualConfig
from harness.system.errors import InputError, require_at_least, require_one_of

_MOST_FPS = 1000
_MOST_CLIPS = 100_000


@dataclass
class BddVideoConfig(VisualConfig):
    sequence_length: int
    stride: int
    step: int | None
    clips_per_video: int | None
    fps: float | None
    dtype: str
    dali_reader: str

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("sequence_length", "stride", "step", "clips_per_video"):
            require_at_least(f"data.{key}", getattr(self, key), 1)
        if self.fps is not None and not 0 < self.fps <= _MOST_FPS:
            raise InputError(f"data.fps={self.fps} is out of range: use up to {_MOST_FPS}.")
        if (self.clips_per_video or 0) > _MOST_CLIPS:
            raise InputError(f"data.clips_per_video is past the limit of {_MOST_CLIPS:,}.")
        if self.clips_per_video and self.step:
            raise InputError(
                "data.clips_per_video starts its clips at random. Leave data.step out."
            )
        require_one_of("data.dtype", self.dtype, ("uint8", "float32"))
        require_one_of("data.dali_reader", self.dali_reader, ("experimental", "video_resize"))

    @property
    def needs_plan(self) -> list[str]:
        keys = [key for key in ("clips_per_video", "fps") if getattr(self, key)]
        return [*super().needs_plan, *(f"data.{key}" for key in keys)]

    @property
    def least_frames(self) -> int:
        """The frames that a video needs for a clip. Some settings repeat its last frame instead."""
        return 1 if self.clips_per_video or self.fps else self.span

    @property
    def span(self) -> int:
        """The number of consecutive frames that a clip is taken from."""
        return self.sequence_length * self.stride

    @property
    def clip_step(self) -> int:
        """The number of frames from the start of one clip to the start of the next."""
        return self.step or self.span

    @property
    def clip_shape(self) -> tuple[int, int, int, int]:
        return self.sequence_length, self.size, self.size, 3
