"""The files of a hub dataset. `datasets` finds them, and they are read in ranges like any other."""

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
    url: str
    size: int

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str = "rb") -> BinaryIO:
        return RangedFile(self._range).buffered()

    def _range(self, offset: int, length: int) -> tuple[bytes, int]:
        if offset >= self.size:
            return b"", self.size
        with _explained(StorageError, f"Can't read {self.url}"):
            with _files().open(self.url, cache_type="none") as file:
                file.seek(offset)
                return file.read(min(length, self.size - offset)), self.size


def hub_files(name: str, config: str | None, context: IndexContext) -> list[HubFile]:
    """Those of its train split, or of its only one."""
    context.progress.update(f"Listing {name} on the hub", 0, None)
    failure = f"data.path={name} is no local path, and no hub dataset that can be read"
    with _explained(InputError, failure), quiet_datasets() as datasets:
        builder = datasets.load_dataset_builder(
            name, config, cache_dir=str(context.cache_dir / "hub")
        )
        splits = builder.config.data_files
        if "train" not in splits and len(splits) != 1:
            raise InputError(f"{name} has no train split, only: {', '.join(splits)}.")
        urls = sorted(splits.get("train") or next(iter(splits.values())))
        return [HubFile(url, _files().size(url)) for url in urls]


def copy_of(name: str, config: str | None, context: IndexContext) -> Path:
    """Where `download_all` puts the files."""
    return context.cache_dir / "hub" / digest(name, config)


def download_all(name: str, config: str | None, context: IndexContext) -> Path:
    def fill(folder: Path) -> None:
        files = hub_files(name, config, context)
        for done, (file, own) in enumerate(zip(files, short_names(files), strict=True)):
            context.progress.update(f"Downloading {name}", done, len(files))
            download(file.open(), folder / own)

    return cached_folder(copy_of(name, config, context), fill, context.progress)


def short_names(files: list[HubFile]) -> list[str]:
    shared = posixpath.commonpath([posixpath.dirname(file.url) for file in files])
    return [posixpath.relpath(file.url, shared) for file in files]


def _files() -> Any:
    from huggingface_hub import HfFileSystem

    return HfFileSystem()


@contextmanager
def _explained(kind: type[HarnessError], failure: str) -> Iterator[None]:
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        cause = " ".join(str(error).split())[:300]
        raise kind(f"{failure} ({cause}). Check the name, HF_TOKEN and data.hub_config.") from None
