"""`S3Path`, which lets a workload read S3 as it reads local files."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from harness.storage.ranged import RangedFile
from harness.storage.s3_client import Access, request
from harness.system import usage

SCHEME = "s3://"

prefetched: dict[S3Path, bytes | OSError] = {}  # filled by `location.fetched`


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
        continuation: dict[str, str] = {}
        while True:
            page = self._list_page(**continuation)
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    yield entry["Key"][len(self._prefix) :], _status(entry["Size"], entry)
            if not page.get("IsTruncated"):
                return
            continuation = {"ContinuationToken": page["NextContinuationToken"]}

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
            usage.count("bytes_fetched", len(data))
            usage.count("bytes_used", len(data))
        return data

    @property
    def _address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _list_page(self, **options: Any) -> Any:
        options |= {"Bucket": self.bucket, "Prefix": self._prefix}
        return request(str(self), self.access, lambda s3: s3.list_objects_v2(**options))

    def _get_range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Return these bytes of the object, and its whole size."""
        data, content_range = self._get(Range=f"bytes={offset}-{offset + length - 1}")
        if content_range is None:  # a server may ignore the range
            return data[offset:], len(data)
        return data, int(content_range.rpartition("/")[2])

    def _get(self, **options: str) -> tuple[bytes, str | None]:
        """Return the body and the Content-Range header of a GET request."""

        def get(s3: Any) -> tuple[bytes, str | None]:
            answer = s3.get_object(**self._address, **options)
            return answer["Body"].read(), answer.get("ContentRange")

        with usage.stage("read"):
            return request(str(self), self.access, get)


def _status(size: int, entry: dict[str, Any]) -> Status:
    # Whole seconds: a HEAD request tells no more.
    return Status(size, int(entry["LastModified"].timestamp()) * 10**9)
