"""The settings of `data=bdd_video`. conf/data/bdd_video.yaml explains each one."""

from dataclasses import dataclass

from harness.loading.data.config import DataConfig, require_image_size
from harness.system.errors import require_at_least, require_one_of


@dataclass
class BddVideoConfig(DataConfig):
    sequence_length: int
    stride: int
    step: int | None
    size: int
    dtype: str
    dali_reader: str

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("sequence_length", "stride", "step"):
            require_at_least(f"data.{key}", getattr(self, key), 1)
        require_image_size(self.size)
        require_one_of("data.dtype", self.dtype, ("uint8", "float32"))
        require_one_of("data.dali_reader", self.dali_reader, ("experimental", "video_resize"))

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
