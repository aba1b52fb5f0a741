"""What all formats share: reading a shard's bytes, the result of scanning it, and the limits."""

import errno
import io
import json
import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from harness.storage.s3_path import S3Path
from harness.system.errors import InputError

# What a shard declares is checked against these before any memory is allocated for it.
MOST_MEMBERS = 20_000_000  # in one shard
MOST_UNPACKED_BYTES = 2 << 30  # of a deflated member, or of a column in a row group
MOST_HEADER_BYTES = 1 << 20  # of a pax header, a long name, or a member that holds a label
MOST_DIRECTORY_BYTES = 512 << 20  # of a zip file's central directory

_MOST_OPEN_FILES = 64
_LONGEST_LABEL = 4096
_LABEL_KEYS = ("label", "cls", "class", "class_id", "class_name", "category", "target")
_LOCAL_BLOCK, _REMOTE_BLOCK = 1 << 14, 1 << 23


class Damaged(OSError):
    """A shard's content is wrong. Unlike other OSErrors, trying again won't help."""

    def __init__(self, reason: str) -> None:
        super().__init__(errno.EIO, reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return Damaged, (self.strerror,)


class Shard(NamedTuple):
    """One tar, zip or Parquet file, as it was when it was listed."""

    name: str  # relative to the data's folder
    location: Path | S3Path
    size: int
    mtime: int

    @property
    def is_remote(self) -> bool:
        return isinstance(self.location, S3Path)

    def read(self, offset: int, length: int) -> bytes:
        """Return these bytes, in one request. There are fewer only if the shard ends earlier."""
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        if isinstance(self.location, S3Path):
            try:
                data, size = self.location.read_range(offset, length)
            except EOFError:
                raise _changed() from None
            if size != self.size:
                raise _changed()
            return data[:length]
        file = _open(self.location, self.size, self.mtime)
        data = b""
        while len(data) < length:  # one call reads at most 2 GB
            part = os.pread(file.number, length - len(data), offset + len(data))
            if not part:
                raise _changed()
            data += part
        return data


def is_format(shard: Shard, extension: str) -> bool:
    return shard.name.lower().endswith(extension)


def _changed() -> OSError:
    return OSError(errno.ESTALE, "its shard has changed since it was indexed; run again")


class _Descriptor:
    """An open file that closes once neither the cache nor a reading thread holds it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


@lru_cache(_MOST_OPEN_FILES)
def _open(path: Path, size: int, mtime: int) -> _Descriptor:
    """Open a shard. `pread` uses no file position, so threads and forks can share the result."""
    file = _Descriptor(os.open(path, os.O_RDONLY))
    status = os.fstat(file.number)
    if (status.st_size, status.st_mtime_ns) != (size, mtime):
        raise _changed()
    return file


class ShardFile(io.RawIOBase):
    """A shard as a file for tarfile, zipfile and pyarrow, which refuses reads over `most` bytes.

    Those libraries read as much as a header declares, so this is where that is checked. With
    `reads_ahead`, one request to S3 covers the headers of many members.
    """

    def __init__(self, shard: Shard, most: int, reads_ahead: bool = False) -> None:
        self.shard, self.end = shard, shard.size
        self._most, self._position = most, 0
        self._ahead = (_REMOTE_BLOCK if shard.is_remote else _LOCAL_BLOCK) if reads_ahead else 0
        self._block_start, self._block = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self.end)[whence] + offset
        if position < 0:
            raise Damaged("it points to a place before its start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            size = max(0, self.end - self._position)
        if size > self._most:
            raise Damaged(f"it declares a header of {size:,} bytes; the limit is {self._most:,}")
        data = self.read_at(self._position, size)
        self._position += len(data)
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        """Return these bytes without moving the file's position."""
        size = min(size, self.end - offset)
        if size <= 0:
            return b""
        if not self._ahead:
            return self.shard.read(offset, size)
        if not 0 <= offset - self._block_start <= len(self._block) - size:
            self._block_start, self._block = offset, self.shard.read(offset, max(size, self._ahead))
        start = offset - self._block_start
        return self._block[start : start + size]


class Wanted(NamedTuple):
    """What to look for in shards. `list_files` explains the fields."""

    extensions: tuple[str, ...]
    label: str | None = None
    column: str | None = None


class Extent(NamedTuple):
    """Where a member lies in its shard."""

    offset: int  # of the data in a tar, of the local header in a zip, or a Parquet row's number
    size: int  # of the content
    span: int = 0  # how many bytes to read from `offset`
    method: int = 0  # a zip member's compression
    crc: int = 0  # a zip member's checksum
    group: int = 0  # a Parquet row's row group


@dataclass
class Scan:
    """What one shard holds, by the names inside it. In `bad`, "" stands for the whole shard."""

    members: dict[str, Extent] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    bad: dict[str, str] = field(default_factory=dict)
    column: str | None = None  # the path of the Parquet column that holds the media
    class_names: list[str] | None = None
    empty_folders: list[str] = field(default_factory=list)
    unused_label: str | None = None  # a field of the `.json` members that is named like a label

    def note_empty_folders(self, folders: Iterable[str], files: Iterable[str]) -> None:
        """Note the folders that hold no file. One may be a class that this split lacks."""
        filled = {name.rpartition("/")[0] for name in files}
        filled = {above for name in filled for above in accumulate(name.split("/"), "{}/{}".format)}
        self.empty_folders = sorted(set(folders) - filled)

    def label_members(self, labels: dict[str, str | Damaged], shard: Shard, wanted: Wanted) -> None:
        """Keep the wanted member of each WebDataset sample, and give it the sample's label."""
        if wanted.column:
            self.members = {
                name: at
                for name, at in self.members.items()
                if name == f"{sample_key(name)}.{wanted.column}"
            }
        first_of: dict[str, str] = {}
        for name in list(self.members) if labels else ():
            stem = posixpath.splitext(name)[0]
            sample = stem if stem in labels else sample_key(name)
            label = labels.get(sample)
            if label is not None and (first := first_of.setdefault(sample, name)) != name:
                raise InputError(
                    f"{first} and {name} in {shard.location} are parts of one sample. Choose "
                    f"the one to read, as in data.media_column={first[len(sample) + 1 :]}."
                )
            if isinstance(label, Damaged):
                del self.members[name]
                self.bad[name] = f"has a label that can't be read ({label.strerror})"
            elif label is not None:
                self.labels[name] = label


def member_name(stored: str) -> str | None:
    """Return a stored name as a plain relative path, or None if the member is hidden."""
    parts = [part for part in stored.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    if not parts or any(part[0] == "." or part == "__MACOSX" for part in parts):
        return None
    return "/".join(parts)


def sample_key(name: str) -> str:
    """Return the name up to the first dot of its last part, by which WebDataset groups members."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def holds_label(name: str, wanted: Wanted) -> bool:
    """Say whether this member is read for a label: `.cls`, or `.json` if a field is named."""
    return name.lower().endswith(".cls" if wanted.label in (None, "cls") else ".json")


def note_label(
    labels: dict[str, str | Damaged],
    name: str,
    size: int,
    read: Callable[[], bytes],
    key: str | None,
) -> None:
    """Add the label of a `.cls` member, or field `key` of a `.json` member, or why it is bad."""
    sample = posixpath.splitext(name)[0]
    try:
        if size > MOST_HEADER_BYTES:
            raise ValueError(f"it is over the limit of {MOST_HEADER_BYTES:,} bytes")
        data = read()
        if key is None or key == "cls":
            value = data.decode(json.detect_encoding(data)).strip() or None
        else:
            value = _field(json.loads(data), key)
        if (text := label_text(value)) is not None:
            labels[sample] = text
    except (ValueError, RecursionError, Damaged) as error:
        labels[sample] = Damaged(f"{name}: {getattr(error, 'strerror', error)}")


def label_key(data: bytes) -> str | None:
    """Return the field of a `.json` member that is named like a label, if it has one."""
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return next((key for key in _LABEL_KEYS if isinstance(_field(record, key), int | str)), None)


def _field(record: Any, key: str) -> Any:
    if not isinstance(record, dict):
        return None
    first, dot, rest = key.partition(".")
    return _field(record.get(first), rest) if dot and key not in record else record.get(key)


def label_text(value: Any) -> str | None:
    """Return a string as it is, and any other value as JSON."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if len(text) > _LONGEST_LABEL:
        raise ValueError(f"its label is longer than {_LONGEST_LABEL:,} characters")
    return text.encode(errors="backslashreplace").decode()
