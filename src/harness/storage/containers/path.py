"""`ContainerPath`, which lets a workload read the members of shards as it does loose files."""

from __future__ import annotations

import errno
import io
import os
import threading
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple
from weakref import WeakValueDictionary

from harness.storage.containers.shard import Extent, Shard, is_format
from harness.storage.containers.zip import LOCAL_HEADER, header_length, unpack
from harness.storage.ranged import RangedFile
from harness.storage.s3_client import request_pool
from harness.storage.s3_path import S3Path, Status, prefetched
from harness.system import usage

if TYPE_CHECKING:  # it imports pyarrow, which a user's processes must not get from us
    from harness.storage.containers.index import ShardIndex

_LONGEST_RUN = 16 << 20
_LONGEST_GAP = 16 << 10  # between neighbours: headers, a label and a caption
_KEPT_BYTES = 256 << 20  # of row groups and unpacked members, in each process


class _Place(NamedTuple):
    shard: Shard
    at: Extent
    column: str | None  # only in Parquet


@dataclass(frozen=True)
class ContainerPath:
    """A member, or the folder that the shards seem to form, in which each shard is a subfolder."""

    index: ShardIndex = field(repr=False)
    key: str = ""  # such as "train-0001.tar/cat/1.jpg"
    row: int | None = field(default=None, compare=False)  # saves looking up the key

    def __str__(self) -> str:
        return str(self.base / self.key if self.key else self.base)

    def __truediv__(self, name: str) -> ContainerPath:
        return ContainerPath(self.index, f"{self.key}/{name}" if self.key else name)

    def member(self, row: int) -> ContainerPath:
        """Return the member in this row of the index."""
        return ContainerPath(self.index, self.index[row], int(row))

    @property
    def base(self) -> Path | S3Path:
        """The real folder that holds the shards."""
        return self.index.base

    @property
    def shard(self) -> Path | S3Path:
        """The real file that holds this member, or `base` if it lies in none."""
        number = self.index.shard_of(self.key)
        return self.base if number is None else self.index.shards[number].location

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.base.name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> ContainerPath:
        return ContainerPath(self.index, self.key.rpartition("/")[0])

    def resolve(self) -> Path | S3Path:
        """Return the full name with links resolved. It identifies a member, but can't be read."""
        return self.base.resolve() / self.key if self.key else self.base.resolve()

    def is_file(self) -> bool:
        return self.index.find(self.key) is not None

    def is_dir(self) -> bool:
        return not self.key or self.index.has_folder(self.key)

    def stat(self) -> Status:
        shard, at, _ = self._place()
        return Status(at.size, shard.mtime)

    def read_bytes(self) -> bytes:
        data = prefetched[self] if self in prefetched else next(fetch_members([self]))
        if isinstance(data, OSError):
            raise data
        return data

    def open(self, mode: str = "rb") -> BinaryIO:
        """Return a seekable file. A stored member is read in ranges, and any other whole."""
        shard, at, column = self._place()
        if column or self in prefetched:
            return io.BytesIO(self.read_bytes())
        if at.method != zipfile.ZIP_STORED:  # a video is opened again for each clip
            return io.BytesIO(_kept.get((shard, at), self.read_bytes, len))
        start = at.offset
        if is_format(shard, ".zip"):
            start += _zip_header_length(shard, at.offset)

        def fetch(offset: int, length: int) -> tuple[bytes, int]:
            return _read(shard, start + offset, min(length, at.size - offset)), at.size

        return RangedFile(fetch, size=at.size, is_remote=shard.is_remote).buffered()

    def _place(self) -> _Place:
        row = self.index.find(self.key) if self.row is None else self.row
        if row is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        number, at = self.index.extent(row)
        return _Place(self.index.shards[number], at, self.index.columns[number])


def _read(shard: Shard, offset: int, length: int) -> bytes:
    if shard.is_remote:  # S3Path times its own requests
        return shard.read(offset, length)
    with usage.stage("read"):
        return shard.read(offset, length)


@lru_cache(4096)
def _zip_header_length(shard: Shard, offset: int) -> int:
    return header_length(_read(shard, offset, LOCAL_HEADER.size))


def fetch_members(members: Sequence[ContainerPath]) -> Iterator[bytes | OSError]:
    """Yield each member's bytes or error, in order. Neighbours share one read or request."""
    done: dict[int, bytes | OSError] = {}
    places = {}
    for number, member in enumerate(members):
        try:
            places[number] = member._place()
        except OSError as error:
            done[number] = error
    runs = sorted(_runs(places), key=min)

    def read(run: list[int]) -> dict[int, bytes | OSError]:
        return dict(zip(run, _read_run([places[number] for number in run]), strict=True))

    # A single run stays in this thread, which may itself be one of the pool's.
    if len(runs) > 1 and isinstance(base := members[0].base, S3Path):
        results = request_pool(base.access).map(read, runs)
    else:
        results = map(read, runs)
    for number in range(len(members)):
        while number not in done:
            done |= next(results)
        yield done.pop(number)


def _runs(places: dict[int, _Place]) -> Iterator[list[int]]:
    """Group the keys of members that lie close together, or in one row group."""
    by_part = defaultdict(list)
    for number, (shard, at, _) in places.items():
        by_part[shard, at.group].append(number)
    for numbers in by_part.values():
        numbers.sort(key=lambda number: places[number].at.offset)
        run: list[int] = []
        start = end = 0
        for number in numbers:
            _, at, column = places[number]
            is_near = at.offset - end <= max(_LONGEST_GAP, at.span // 8)
            if run and not column and not (is_near and at.offset + at.span - start <= _LONGEST_RUN):
                yield run
                run = []
            if not run:
                start = at.offset
            run.append(number)
            end = max(end, at.offset + at.span)
        yield run


def _read_run(places: list[_Place]) -> list[bytes | OSError]:
    shard, first, column = places[0]
    extents = [place.at for place in places]
    contents: list[bytes | OSError]
    try:
        if column:
            contents = [*_read_rows(shard, column, extents)]
        else:
            end = max(at.offset + at.span for at in extents)
            data = _read(shard, first.offset, end - first.offset)
            spans = [
                data[at.offset - first.offset : at.offset - first.offset + at.span]
                for at in extents
            ]
            contents = [*map(_unzip, spans, extents)] if is_format(shard, ".zip") else [*spans]
    except OSError as error:
        return [error] * len(places)
    if shard.is_remote:
        usage.count("bytes_used", sum(at.size for at in extents))
    return contents


def _unzip(raw: bytes, at: Extent) -> bytes | OSError:
    try:
        return unpack(raw, at)
    except OSError as error:
        return error


def _read_rows(shard: Shard, column: str, extents: list[Extent]) -> list[bytes]:
    from harness.storage.containers.parquet import read_group  # slow to import

    key = shard, extents[0].group, column
    with nullcontext() if shard.is_remote else usage.stage("read"):
        first, values = _kept.get(key, lambda: read_group(*key), lambda group: group[1].nbytes)
    return [values[at.offset - first].as_py() for at in extents]


class _Kept:
    """The values that were used last, up to `_KEPT_BYTES`. The newest stays whatever its size."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._loading: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self._values: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: object, load: Callable[[], Any], size: Callable[[Any], int]) -> Any:
        with self._lock:
            loading = self._loading.setdefault(key, threading.Lock())
        with loading:  # threads that want the same value wait for the first
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return self._values[key][0]
            value = load()
            with self._lock:
                self._values[key] = value, size(value)
                self._bytes += self._values[key][1]
                while self._bytes > _KEPT_BYTES and len(self._values) > 1:
                    self._bytes -= self._values.popitem(last=False)[1][1]
            return value


_kept = _Kept()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_kept.reset)  # another thread may have held a lock
