"""The settings that videos and images share, for training on them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from harness.loading.data.config import FileDataConfig, require_image_size
from harness.loading.plan import Ids
from harness.loading.shuffle import uniform
from harness.system.errors import InputError, UnsupportedError, require_one_of
from harness.system.user_code import check_reference

_FITS = ("stretch", "center_crop", "random_crop", "random_resized_crop")
_LEAST_AREA = 0.08  # of a random resized crop, as in torchvision


@dataclass
class VisualConfig(FileDataConfig):
    layouts: ClassVar[tuple[str, ...]] = ("source", "h264", "jpeg", "raw")

    size: int
    layout: str
    labels: str | None
    classes: Any  # a list of names, or a class file
    fit: str
    short_side: int | None
    flip: float
    transform: str | None

    is_for_training = False  # and not only for measuring, to which doubtful labels do no harm

    def __post_init__(self) -> None:
        super().__post_init__()
        require_image_size(self.size)
        require_one_of("data.layout", self.layout, self.layouts)
        require_one_of("data.fit", self.fit, _FITS)
        if not 0 <= self.flip <= 1:
            raise InputError(f"data.flip={self.flip} is out of range: it is a probability, 0 to 1.")
        if self.short_side is not None and self.fit not in ("center_crop", "random_crop"):
            raise InputError("data.short_side needs data.fit=center_crop or data.fit=random_crop.")
        if (self.short_side or self.size) < self.size or self.short_side == 0:
            raise InputError(
                f"data.short_side={self.short_side} leaves no room for a crop of data.size="
                f"{self.size}. Make it at least as large."
            )

    @property
    def reads_copy(self) -> bool:
        return self.layout != "source"

    @property
    def changes_view(self) -> bool:
        return self.fit != "stretch" or self.flip > 0

    @property
    def needs_plan(self) -> list[str]:
        """The keys in use that need to know a sample's id and epoch before it is read."""
        uses = {"fit": self.fit != "stretch", "flip": self.flip, "transform": self.transform}
        uses["layout"] = self.reads_copy
        return [f"data.{key}" for key, is_used in uses.items() if is_used]

    def check(self, sampler: str, bucketed: bool) -> None:
        if self.transform is not None:
            check_reference("data.transform", self.transform)
        if sampler == "native" and self.needs_plan:
            raise UnsupportedError(
                f"{self.needs_plan[0]} needs a sampler with a plan, which sampler=native has not. "
                "Use sampler=chunked."
            )
        if bucketed and (self.fit != "stretch" or self.transform or self.reads_copy):
            raise UnsupportedError(
                "sampler.buckets chooses each sample's shape. Leave data.fit, data.layout and "
                "data.transform out."
            )

    def check_for_training(self) -> None:
        super().check_for_training()
        self.is_for_training = True  # the labels can be judged only once the files are listed

    def views(self, ids: Ids, seed: int, epoch: int) -> Any:
        """Return a row for each sample with the fields of its `View`, as float32.

        They follow from the seed, the epoch and the id alone.
        """
        views = np.tile(np.array([0, 0, 0.5, 0.5, 0], np.float32), (len(ids), 1))

        def draws(what: str) -> Any:
            # Coarse fractions are exact in float32, in which DALI works the same crop out.
            return np.floor(uniform(ids, what, seed, epoch) * 4096) / 4096

        if self.fit == "random_resized_crop":
            views[:, 1] = _LEAST_AREA + (1 - _LEAST_AREA) * draws("area")
        elif self.fit != "stretch":
            views[:, 0] = self.size / (self.short_side or self.size)
        if self.fit.startswith("random"):
            views[:, 2], views[:, 3] = draws("down"), draws("across")
        if self.flip:
            views[:, 4] = uniform(ids, "flip", seed, epoch) < self.flip
        return views
