"""An object or a prefix in S3, with the members of `Path` that workloads use."""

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

held: dict[S3Path, bytes | OSError] = {}  # objects that were fetched ahead of their use


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True)
class S3Path:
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
        return bool(self._page(MaxKeys=1).get("Contents")) or not self.key

    def walk(self) -> Iterator[tuple[str, Status]]:
        """Every object below this prefix, by its name from there on. Folder markers are none."""
        following: dict[str, str] = {}
        while True:
            page = self._page(**following)
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    yield entry["Key"][len(self._prefix) :], _status(entry["Size"], entry)
            if not page.get("IsTruncated"):
                return
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def open(self, mode: str = "rb") -> BinaryIO:
        if self in held:
            return io.BytesIO(self.read_bytes())
        return RangedFile(self._range).buffered()

    def read_bytes(self) -> bytes:
        if isinstance(data := held.get(self), OSError):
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

    def _page(self, **options: Any) -> Any:
        options |= {"Bucket": self.bucket, "Prefix": self._prefix}
        return request(str(self), self.access, lambda s3: s3.list_objects_v2(**options))

    def _range(self, offset: int, length: int) -> tuple[bytes, int]:
        data, content_range = self._get(Range=f"bytes={offset}-{offset + length - 1}")
        if content_range is None:  # a server may ignore the range
            return data[offset:], len(data)
        return data, int(content_range.rpartition("/")[2])

    def _get(self, **options: str) -> tuple[bytes, str | None]:
        def get(s3: Any) -> tuple[bytes, str | None]:
            answer = s3.get_object(**self._address, **options)
            return answer["Body"].read(), answer.get("ContentRange")

        with usage.stage("read"):
            return request(str(self), self.access, get)


def _status(size: int, entry: dict[str, Any]) -> Status:
    # Whole seconds: a HEAD request tells no more.
    return Status(size, int(entry["LastModified"].timestamp()) * 10**9)
