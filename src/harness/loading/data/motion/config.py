"""The settings of `data=motion`. conf/data/motion.yaml explains each one."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from harness.loading.data.config import FileDataConfig
from harness.system.errors import InputError, UnsupportedError, require_at_least, require_one_of

MAX_REPEATS = 100_000


@dataclass
class MotionConfig(FileDataConfig):
    takes_several_paths: ClassVar[bool] = True

    duplicate_meta: Any  # one count, or one for each file
    split: str
    min_frames: int
    max_frames: int
    mean_path: str | None
    std_path: str | None
    media_root: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of("data.split", self.split, ("train", "test"))
        require_at_least("data.min_frames", self.min_frames, 1)
        require_at_least("data.max_frames", self.max_frames, self.min_frames)
        files = len(self.path) if isinstance(self.path, list) else 1
        if not isinstance(self.duplicate_meta, list):
            self.duplicate_meta = [self.duplicate_meta] * files
        counts = self.duplicate_meta
        in_range = all(type(count) is int and 0 <= count <= MAX_REPEATS for count in counts)
        if len(counts) != files or not in_range:
            raise InputError(
                f"data.duplicate_meta must be a count from 0 to {MAX_REPEATS:,}, or a list of one "
                f"for each of the {files} files of data.path."
            )
        if self.split == "test" and set(counts) != {1}:
            raise InputError(
                "data.split=test reads each record once. Leave data.duplicate_meta out."
            )

    def check(self, sampler: str, bucketed: bool) -> None:
        if bucketed:
            raise UnsupportedError(
                "sampler.buckets needs images or videos. Leave it out to balance motions by frames."
            )
