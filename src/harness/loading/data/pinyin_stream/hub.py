"""Find the files of a Hugging Face hub dataset with `datasets`, and read them in ranges."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from harness.loading.data.saved_dataset import quiet_datasets
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest, download
from harness.storage.ranged import RangedFile
from harness.system.errors import HarnessError, InputError, StorageError

SCHEME = "hf://"


@dataclass(frozen=True)
class HubFile:
    """A file on the hub, which opens like a path."""

    url: str
    size: int

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str = "rb") -> BinaryIO:
        return RangedFile(self._range).buffered()

    def _range(self, offset: int, length: int) -> tuple[bytes, int]:
        if offset >= self.size:
            return b"", self.size
        with _hub_errors_as(StorageError, f"Can't read {self.url}"):
            with _file_system().open(self.url, cache_type="none") as file:
                file.seek(offset)
                return file.read(min(length, self.size - offset)), self.size


def hub_files(name: str, config: str | None, context: IndexContext) -> list[HubFile]:
    """List the files of a dataset's train split, or of its only split."""
    context.progress.update(f"Listing {name} on the hub", 0, None)
    failure = f"data.path={name} is no local path, and no hub dataset that can be read"
    with _hub_errors_as(InputError, failure), quiet_datasets() as datasets:
        builder = datasets.load_dataset_builder(
            name, config, cache_dir=str(context.cache_dir / "hub")
        )
        splits = builder.config.data_files
        if "train" not in splits and len(splits) != 1:
            raise InputError(f"{name} has no train split, only: {', '.join(splits)}.")
        urls = sorted(splits.get("train") or next(iter(splits.values())))
        return [HubFile(url, _file_system().size(url)) for url in urls]


def download_folder(name: str, config: str | None, context: IndexContext) -> Path:
    """Return the folder where `download_all` puts the dataset's files."""
    return context.cache_dir / "hub" / digest(name, config)


def download_all(name: str, config: str | None, context: IndexContext) -> Path:
    """Download the dataset's files into the cache, once, and return their folder."""

    def fill(folder: Path) -> None:
        files = hub_files(name, config, context)
        for done, (file, short_name) in enumerate(zip(files, short_names(files), strict=True)):
            context.progress.update(f"Downloading {name}", done, len(files))
            download(file.open(), folder / short_name)

    return cached_folder(download_folder(name, config, context), fill, context.progress)


def short_names(files: list[HubFile]) -> list[str]:
    """Return each file's path under the deepest folder that holds them all."""
    shared = posixpath.commonpath([posixpath.dirname(file.url) for file in files])
    return [posixpath.relpath(file.url, shared) for file in files]


def _file_system() -> Any:
    from huggingface_hub import HfFileSystem

    return HfFileSystem()


@contextmanager
def _hub_errors_as(kind: type[HarnessError], failure: str) -> Iterator[None]:
    """Turn any error of the hub's client into a `kind` whose message starts with `failure`."""
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        cause = " ".join(str(error).split())[:300]
        raise kind(f"{failure} ({cause}). Check the name, HF_TOKEN and data.hub_config.") from None
