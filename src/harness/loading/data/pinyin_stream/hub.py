"""Find the files of a Hugging Face hub dataset with `datasets`, and read them in ranges."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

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
_URL = re.compile(r"hf://datasets/([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?/(.+)", re.DOTALL)
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_TIMEOUT_S = 60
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
        """Return these bytes of the file, in one request.

        It goes straight to the file's address. The hub's file system would first make two API calls
        in each worker, and a large job has more workers than the quota has calls.
        """
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            get_token_to_send,
            hf_raise_for_status,
            http_backoff,
        )

        end = min(offset + length, self.size)
        headers = {"Range": f"bytes={offset}-{end - 1}"}
        if token := get_token_to_send(None):  # `build_hf_headers` may itself call the API
            headers["Authorization"] = f"Bearer {token}"
        with _hub_errors_as(StorageError, f"Can't read {self.url}"):
            response = http_backoff(
                "GET",
                self._address(),
                headers=headers,
                retry_on_status_codes=_RETRIED_STATUSES,
                timeout=_TIMEOUT_S,
            )
            hf_raise_for_status(response)
        data: bytes = response.content
        usage.count("bytes_fetched", len(data))
        if len(data) == self.size:  # a mirror may ignore the range
            data = data[offset:end]
        if len(data) != end - offset:
            raise StorageError(
                f"Can't read {self.url}: the hub sent {len(data):,} bytes in place of "
                f"{end - offset:,}. Check HF_ENDPOINT and any proxy, and try again."
            )
        return data

    def _address(self) -> str:
        """Return the file's HTTP address."""
        from huggingface_hub import hf_hub_url

        if not (match := _URL.fullmatch(self.url)):
            raise StorageError(f"{self.url} is in no hub dataset. Download it, and set data.path.")
        repo, revision, path = match.groups()
        return hf_hub_url(repo, path, repo_type="dataset", revision=revision and unquote(revision))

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
        context.progress.note(f"Downloading {amount} to {final}. data.limit takes fewer files.")
        for done, n in enumerate(missing):
            context.progress.update(f"Downloading {name}", done, len(missing))
            _download(files[n], paths[n])

    final = _download_folder(name, config.hub_config, config.limit, context)
    return cached_folder(final, fill, context.progress)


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
