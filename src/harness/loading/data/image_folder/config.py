"""The settings of `data=image_folder`. conf/data/image_folder.yaml explains each one."""

from dataclasses import dataclass

from harness.loading.data.config import VisualConfig
from harness.system.errors import InputError, UnsupportedError, require_at_least, require_one_of


@dataclass
class ImageFolderConfig(VisualConfig):
    layouts = ("source", "jpeg", "raw")

    decode: bool
    dali_reader: str
    read_ahead: bool
    dont_use_mmap: bool
    prefetch_queue_depth: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.needs_plan and not self.decode:
            raise InputError(f"{self.needs_plan[0]} needs pixels. Leave data.decode=false out.")
        require_at_least("data.prefetch_queue_depth", self.prefetch_queue_depth, 1)
        require_one_of("data.dali_reader", self.dali_reader, ("auto", "file", "external"))

    def check(self, sampler: str, bucketed: bool) -> None:
        if bucketed:
            raise UnsupportedError(
                "sampler.buckets can't size an image_folder, whose images all come at data.size. "
                "Leave it out, or list the images in a zoe_mix."
            )
        super().check(sampler, bucketed)
