"""The `data.*` settings that every workload has."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from harness.loading.component import ComponentConfig
from harness.storage.exclusions import Exclusions, read_exclusions
from harness.storage.location import Location, locate, require_path
from harness.storage.s3_client import Access
from harness.system.errors import InputError, bad_place, require_at_least, require_one_of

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
