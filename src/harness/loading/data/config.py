"""The `data.*` settings that every workload has, and those that videos and images share."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from harness.loading.component import ComponentConfig
from harness.loading.plan import Ids
from harness.loading.shuffle import uniform
from harness.storage.exclusions import Exclusions, read_exclusions
from harness.storage.location import Location, locate, require_path
from harness.storage.s3_client import Access
from harness.system.errors import (
    InputError,
    UnsupportedError,
    bad_place,
    require_at_least,
    require_one_of,
)
from harness.system.user_code import check_reference

_NAMED_FILES = 20
_LONGEST_SIDE = 8192
_MOST_REQUESTS = 1024


@dataclass
class DataConfig(ComponentConfig):
    """The settings of any data, a user's included. The files in conf/data/ explain the fields."""

    limit: int | None
    on_error: str

    def __post_init__(self) -> None:
        require_at_least("data.limit", self.limit, 1)
        require_one_of("data.on_error", self.on_error, ("fail", "skip"))

    def for_scanning(self) -> "DataConfig":
        """Return settings under which an epoch reads everything, and no bad file stops it."""
        return replace(self, on_error="skip")

    def check(self, sampler: str, bucketed: bool) -> None:
        """Refuse settings that can't work with the sampler's."""

    def check_for_training(self) -> None:
        """Refuse defaults that are fine for measuring, but that nobody means to train on."""

    def locations(self) -> list[Location]:
        """Return the files and folders that the data is known to be in."""
        return []

    def tolerate(self, bad_files: dict[str, str]) -> dict[str, str]:
        """Return these bad files or rows if `data.on_error=skip`. Otherwise raise, naming them."""
        if bad_files and self.on_error == "fail":
            raise BadFilesError(bad_files)
        return bad_files


@dataclass
class FileDataConfig(DataConfig):
    """The base of the built-in workloads' settings, which read files from a disk or from S3."""

    takes_several_paths: ClassVar[bool] = False

    path: Any
    exclude: str | None
    concurrency: int
    anonymous: bool
    # With a default, so that the config file of a user's workload need not name it.
    requester_pays: bool = field(default=False, kw_only=True)
    generated: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.concurrency <= _MOST_REQUESTS:
            raise InputError(
                f"data.concurrency={self.concurrency} is out of range: use 1 to {_MOST_REQUESTS}."
            )
        if self.anonymous and self.requester_pays:
            raise InputError(
                "data.requester_pays=true needs keys that say who pays. Leave out data.anonymous."
            )
        if isinstance(self.path, dict | list) and not self.takes_several_paths:
            raise InputError(f"data={self.name} takes one data.path, not a list.")
        if self.path in ("", []):
            raise InputError("data.path is empty: give a path, or leave it out to use samples.")

    @property
    def access(self) -> Access:
        return Access(self.anonymous, self.concurrency, self.requester_pays)

    def locations(self) -> list[Location]:
        """Return the checked locations in `data.path`. No path means generated samples."""
        if self.path is None:
            return []
        names = self.path if isinstance(self.path, list) else [self.path]
        paths = [locate(str(name), self.access) for name in names]
        for path in paths:
            require_path(path)
        return paths

    def excluded(self) -> Exclusions:
        """Return the entries of the `data.exclude` file, which is read only once."""
        return self._exclusions

    @cached_property
    def _exclusions(self) -> Exclusions:
        if self.exclude is None:
            return Exclusions()
        return read_exclusions(locate(self.exclude, self.access))

    def check_for_training(self) -> None:
        """Refuse defaults that are fine for measuring, but that nobody means to train on."""
        if self.path is None and not self.generated:
            raise InputError(
                "open_loader needs data.path. To try it on generated samples instead, pass "
                "data.generated=true."
            )


def require_image_size(size: int) -> None:
    """Refuse a `data.size` that is out of range."""
    if not 1 <= size <= _LONGEST_SIDE:
        raise InputError(
            f"data.size={size} is out of range: use 1 to the limit of {_LONGEST_SIDE}."
        )


class BadFilesError(InputError):
    """Some files or rows can't be read. The message names the first few, and `details` all."""

    def __init__(self, files: dict[str, str]) -> None:
        super().__init__(files)
        self.files = files
        self.details = {"bad_files": files}

    def __str__(self) -> str:
        count = len(self.files)
        lines = [
            f"  {bad_place(path, why)}" for path, why in list(self.files.items())[:_NAMED_FILES]
        ]
        if count > _NAMED_FILES:
            lines.append(f"  and {count - _NAMED_FILES:,} more, which task=scan lists")
        head = f"{count:,} files or rows can't be read:" if count > 1 else "This can't be read:"
        remedy = "Repair or remove what is named, or pass data.on_error=skip to go on without it."
        return "\n".join([head, *lines, remedy])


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
    # With defaults, so that the config file of a user's workload need not name them.
    label_field: str | None = field(default=None, kw_only=True)
    media_column: str | None = field(default=None, kw_only=True)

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
