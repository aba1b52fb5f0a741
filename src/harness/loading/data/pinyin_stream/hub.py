"""Find the files of a Hugging Face hub dataset with `datasets`, and read them in ranges."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.saved_dataset import quiet_datasets
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.atomic import replacing
from harness.storage.cache import cached_folder, digest, is_complete, load_or_build, require_room
from harness.storage.ranged import RangedFile
from harness.system import usage
from harness.system.errors import HarnessError, InputError, StorageError
from harness.system.progress import Progress

SCHEME = "hf://"
# The hub limits the number of requests, so each should bring much.
STREAMED_BYTES = 1 << 20  # the shortest range of a file that is read forwards
_BLOCK_BYTES = 1 << 22  # of a file that is read in shuffled pieces
_DOWNLOADED_BYTES = 1 << 26


@dataclass(frozen=True)
class HubFile:
    """A file on the hub, which opens like a path.

    With a `cache_dir`, it is fetched in large blocks that are kept there. Shuffled pieces lie far
    apart, so the rest of a block is wanted only much later, and mostly by other workers.
    """

    url: str  # names the commit, so a kept block never goes stale
    size: int
    first_bytes: int = 1 << 15  # fetched after a seek
    cache_dir: Path | None = None

    def __str__(self) -> str:
        return self.url

    def open(self, mode: str = "rb") -> BinaryIO:
        return RangedFile(self._range, self.first_bytes).buffered()

    def fetch(self, offset: int, length: int) -> bytes:
        """Return these bytes of the file, in one request."""
        with _hub_errors_as(StorageError, f"Can't read {self.url}"):
            with _file_system().open(self.url, cache_type="none") as file:
                file.seek(offset)
                data: bytes = file.read(min(length, self.size - offset))
        usage.count("bytes_fetched", len(data))
        return data

    def _range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Return these bytes, or as many of them as lie in one block, and the file's size."""
        if offset >= self.size:
            return b"", self.size
        if self.cache_dir is None:
            return self.fetch(offset, length), self.size
        number, start = divmod(offset, _BLOCK_BYTES)
        with self._block(self.cache_dir, number).open("rb") as block:
            block.seek(start)
            return block.read(length), self.size

    def _block(self, cache_dir: Path, number: int) -> Path:
        """Return the file that holds this block, fetching it unless some process has."""
        block = cache_dir / "hub" / "blocks" / digest(self.url, self.size) / str(number)

        def fetch_block() -> Path:
            with replacing(block) as draft:
                draft.write_bytes(self.fetch(number * _BLOCK_BYTES, _BLOCK_BYTES))
            return block

        return load_or_build(
            block, lambda: block if block.exists() else None, fetch_block, Progress()
        )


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


def downloaded_folder(name: str, config: PinyinConfig, context: IndexContext) -> Path | None:
    """Return a folder in which `download_files` has left the files that this run needs, if any."""
    whole = _download_folder(name, config.hub_config, None, context)
    limited = _download_folder(name, config.hub_config, config.limit, context)
    return next(filter(is_complete, (whole, limited)), None)


def download_files(name: str, config: PinyinConfig, context: IndexContext) -> Path:
    """Download the files that `data.limit` selects into the cache, and return their folder."""

    def fill(folder: Path) -> None:
        files = hub_files(name, config.hub_config, context)
        paths = [folder / short_name for short_name in short_names(files)]
        chosen = subset(len(files), config.limit, context.seed).tolist()
        missing = [n for n in chosen if not _has_size(paths[n], files[n].size)]
        size = sum(files[n].size for n in missing)
        amount = f"{len(missing):,} of the {len(files):,} files of {name} ({size / 1e6:,.1f} MB)"
        require_room(folder, size, f"Downloading {amount}", "take fewer files with data.limit")
        context.progress.note(f"Downloading {amount} to {folder}. data.limit takes fewer files.")
        for done, n in enumerate(missing):
            context.progress.update(f"Downloading {name}", done, len(missing))
            _download(files[n], paths[n])

    folder = _download_folder(name, config.hub_config, config.limit, context)
    return cached_folder(folder, fill, context.progress)


def _download_folder(
    name: str, config: str | None, limit: int | None, context: IndexContext
) -> Path:
    selection = (limit, context.seed) if limit else ()
    return context.cache_dir / "hub" / digest(name, config, *selection)


def _has_size(path: Path, size: int) -> bool:
    """Return whether an interrupted download has already fetched this file whole."""
    return path.exists() and path.stat().st_size == size


def _download(file: HubFile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        for offset in range(0, file.size, _DOWNLOADED_BYTES):
            copy.write(file.fetch(offset, _DOWNLOADED_BYTES))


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
