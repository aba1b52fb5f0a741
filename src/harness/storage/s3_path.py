"""`S3Path`, which lets a workload list and read S3 objects as it does local files."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from harness.storage.ranged import RangedFile
from harness.storage.s3_client import Access, refusal, request, request_pool
from harness.system import usage

Entry = dict[str, Any]  # one object, as ListObjectsV2 describes it

_RANGES_PER_THREAD = 2  # ranges differ in length, and some are empty


def list_objects(list_page: Callable[..., Any], access: Access, is_sorted: bool) -> Iterator[Entry]:
    """Yield every object once. `list_page` takes ListObjectsV2's options, and returns one page.

    Each page names the next, so a listing is serial. If the server's keys are sorted, a long one
    is therefore cut into ranges of keys, which are listed at the same time. Where the cuts lie
    changes only the speed.
    """
    pages = _pages(list_page)
    first = next(pages)
    entries = first.get("Contents", [])
    yield from entries
    cuts = []
    if first.get("IsTruncated") and entries and is_sorted:
        keys = [entry["Key"] for entry in entries]
        cuts = _cuts(list_page, keys, first.get("Prefix", ""), access.concurrency)
    if not cuts:
        yield from (entry for page in pages for entry in page.get("Contents", ()))
        return
    ranges = pairwise([entries[-1]["Key"], *cuts, None])
    listed = request_pool(access).map(lambda ends: _list_range(list_page, *ends), ranges)
    yield from chain.from_iterable(listed)


def _cuts(list_page: Callable[..., Any], keys: list[str], prefix: str, threads: int) -> list[str]:
    """Return sorted names that divide what follows `keys`, the first page under `prefix`.

    They are the later folders on the way down to the last key, and guesses if those are too few.
    """
    last = keys[-1]
    cuts: set[str] = set()
    parents = [prefix, *(last[: n + 1] for n in range(len(prefix), len(last)) if last[n] == "/")]
    for parent in parents:
        folders = list_page(Prefix=parent, Delimiter="/").get("CommonPrefixes", ())
        cuts.update(row["Prefix"] for row in folders if row["Prefix"] > last)
        if len(cuts) >= threads:
            break
    else:
        cuts.update(_likely_later_names(keys, len(prefix)))
    return sorted(cuts)[:: len(cuts) // (_RANGES_PER_THREAD * threads) + 1]


def _likely_later_names(keys: list[str], prefix_length: int) -> list[str]:
    """Return how later keys probably start, if they count on as these sorted ones do.

    After img_0000 to img_0999, that is img_1 to img_9.
    """
    last = keys[-1]
    shared = next((n for n in range(len(last)) if keys[0][n : n + 1] != last[n]), len(last))
    digits = {digit for key in keys for digit in key[shared : shared + 2] if digit.isalnum()}
    places = [n for n in range(prefix_length, len(last[: shared + 1])) if last[n] in digits]
    return sorted(last[:n] + digit for n in places for digit in digits if digit > last[n])


def _list_range(list_page: Callable[..., Any], after: str, last: str | None) -> list[Entry]:
    """Return the objects whose keys come after `after`, up to and including `last`."""
    entries: list[Entry] = []
    for page in _pages(list_page, StartAfter=after):
        for entry in page.get("Contents", ()):
            if last is not None and entry["Key"] > last:
                return entries
            # The other fields would double the memory that millions of entries take.
            entries.append({name: entry[name] for name in ("Key", "Size", "LastModified")})
    return entries


def _pages(list_page: Callable[..., Any], **options: str) -> Iterator[Any]:
    while True:
        page = list_page(**options)
        yield page
        if not page.get("IsTruncated"):
            return
        options = {"ContinuationToken": page["NextContinuationToken"]}


SCHEME = "s3://"
_PART_BYTES = 1 << 20  # a longer range is fetched in parts, since one connection is slow
_NEIGHBOURS_TRIED = 8

_last_read: dict[str, S3Path] = {}  # by bucket
prefetched: dict[object, bytes | OSError] = {}  # filled by `location.fetched`


class Status(NamedTuple):
    """The fields of `os.stat_result` that S3 can fill."""

    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True)
class S3Path:
    """An object or a prefix in S3, with the members of `Path` that workloads use."""

    bucket: str
    key: str
    access: Access

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> S3Path:
        return replace(self, key=f"{self.key}/{name}" if self.key else name)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key) or self.bucket

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> S3Path:
        return replace(self, key=self.key.rpartition("/")[0])

    def resolve(self) -> S3Path:
        return self

    def stat(self) -> Status:
        head = request(str(self), self.access, lambda s3: s3.head_object(**self._address))
        return _status(head["ContentLength"], head)

    def is_file(self) -> bool:
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return bool(self._list_page(MaxKeys=1).get("Contents")) or not self.key

    def walk(self) -> Iterator[tuple[str, Status]]:
        """Yield each object below this prefix, with its relative name. Skip folder markers."""
        is_sorted = not self.bucket.endswith("--x-s3")  # AWS's directory buckets are not
        for entry in list_objects(self._list_page, self.access, is_sorted):
            if not entry["Key"].endswith("/"):
                yield entry["Key"][len(self._prefix) :], _status(entry["Size"], entry)

    def folders(self) -> Iterator[str]:
        """Yield the names of the folders directly below this prefix, even if only a marker."""
        page = self._list_page(Delimiter="/")
        while True:
            for entry in page.get("CommonPrefixes", ()):
                yield entry["Prefix"][len(self._prefix) : -1]
            if not page.get("IsTruncated"):
                return
            page = self._list_page(Delimiter="/", ContinuationToken=page["NextContinuationToken"])

    def open(self, mode: str = "rb") -> BinaryIO:
        if self in prefetched:
            return io.BytesIO(self.read_bytes())
        return RangedFile(self._get_range).buffered()

    def read_bytes(self) -> bytes:
        data = prefetched.get(self)
        if isinstance(data, OSError):
            raise data
        if data is None:
            data = self._get()[0]
            usage.count("bytes_used", len(data))
        return data

    @property
    def _address(self) -> dict[str, str]:
        return self._bucket_options | {"Key": self.key}

    @property
    def _bucket_options(self) -> dict[str, str]:
        payer = {"RequestPayer": "requester"} if self.access.requester_pays else {}
        return {"Bucket": self.bucket} | payer

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _list_page(self, **options: Any) -> Any:
        options = self._bucket_options | {"Prefix": self._prefix} | options
        return request(str(self), self.access, lambda s3: s3.list_objects_v2(**options))

    def _get_range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Return these bytes of the object, and its whole size."""
        part_bytes = max(_PART_BYTES, -(-length // self.access.concurrency))
        if length <= part_bytes:
            return self.read_range(offset, length)
        end = offset + length
        pool = request_pool(self.access)
        first, *others = (
            pool.submit(self.read_range, start, min(part_bytes, end - start))
            for start in range(offset, end, part_bytes)
        )
        data, size = first.result()
        if offset + len(data) >= size:  # the object ends here, or the server sent all of it
            return data, size
        within = others[: (size - offset - 1) // part_bytes]
        return b"".join([data, *(part.result()[0] for part in within)]), size

    def read_range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Return these bytes of the object, and its whole size, from a single request."""
        data, content_range = self._get(Range=f"bytes={offset}-{offset + length - 1}")
        if content_range is None:  # a server may ignore the range
            return data[offset:], len(data)
        return data, int(content_range.rpartition("/")[2])

    def _get(self, **options: str) -> tuple[bytes, str | None]:
        """Return the body and the Content-Range header of a GET request.

        A forbidden object counts as one bad file only if others near it can be read. Otherwise
        `data.on_error=skip` would skip a whole bucket.
        """
        try:
            answer = self._send_get(**options)
        except PermissionError as error:
            if any(neighbour._is_readable() for neighbour in self._neighbours()):
                raise
            raise refusal(
                str(self),
                f"{error.strerror}. No object near it could be read either, so it is not skipped "
                "as a bad file.",
            ) from None
        _last_read[self.bucket] = self
        usage.count("bytes_fetched", len(answer[0]))
        return answer

    def _neighbours(self) -> list[S3Path]:
        """Return a few other objects from the nearest folder that has any.

        Without the right to list, the object that this process read last has to serve.
        """
        folder = self
        with suppress(PermissionError):
            while folder.key:
                folder = folder.parent
                entries = folder._list_page().get("Contents", ())
                keys = [row["Key"] for row in entries if row["Size"] and row["Key"] != self.key]
                if keys:
                    spread = keys[:: len(keys) // _NEIGHBOURS_TRIED + 1]
                    return [replace(self, key=key) for key in spread]
        return [_last_read[self.bucket]] if self.bucket in _last_read else []

    def _is_readable(self) -> bool:
        try:
            self._send_get(Range="bytes=0-0")
        except (OSError, EOFError):
            return False
        return True

    def _send_get(self, **options: str) -> tuple[bytes, str | None]:
        def get(s3: Any) -> tuple[bytes, str | None]:
            answer = s3.get_object(**self._address, **options)
            return answer["Body"].read(), answer.get("ContentRange")

        with usage.stage("read"):
            return request(str(self), self.access, get)


def _status(size: int, entry: dict[str, Any]) -> Status:
    # Whole seconds: a HEAD request tells no more.
    return Status(size, int(entry["LastModified"].timestamp()) * 10**9)
