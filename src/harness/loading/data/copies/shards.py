"""A shard: one Arrow file of a copy, which holds the frames of several source files.

Each record batch is a segment, with a row for each frame. A source file's segments follow one
another. The last batch has one row, whose `data` is the table of contents as an Arrow stream. A
shard gets its name only once it is whole, so one that can be opened is complete.
"""

import os
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from harness.loading.data.copies.formats import Segment

_SEGMENT = pa.schema({"frame": pa.int64(), "data": pa.large_binary()})
CONTENTS = pa.schema(
    {
        "name": pa.binary(),
        "key": pa.binary(),  # the name, size and modification time of the source file
        "first_segment": pa.int64(),
        "segments": pa.int64(),
        "height": pa.int64(),  # of the source, upright
        "width": pa.int64(),
        "bytes": pa.int64(),
        "seconds": pa.float64(),  # its share of the time that the build took
        "squared_error": pa.float64(),  # summed over `compared` values
        "compared": pa.int64(),
        "damage": pa.string(),  # why some frames are missing
        "warning": pa.string(),
    }
)
# The pages of a mapped file count as the process's memory, so maps are dropped now and then.
_MOST_MAPPED_BYTES = 32 * 10**6
_LEAST_MAPPED_BYTES = 1 << 17  # for each segment read: the system maps neighbouring pages too


class ShardWriter:
    def __init__(self, sink: Any) -> None:
        self._sink, self._writer = sink, pa.ipc.new_file(sink, _SEGMENT)
        self.segments = 0
        self.contents: list[dict[str, Any]] = []

    @property
    def bytes(self) -> int:
        return int(self._sink.tell())

    def add(self, segment: Segment) -> None:
        self._writer.write_batch(
            pa.record_batch([[*segment], [*segment.values()]], schema=_SEGMENT)
        )
        self.segments += 1

    def finish(self) -> None:
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, CONTENTS) as writer:
            writer.write_table(pa.Table.from_pylist(self.contents, CONTENTS))
        self.add({-1: stream.getvalue().to_pybytes()})
        self._writer.close()


@contextmanager
def writing_shard(draft: Path, path: Path) -> Iterator[ShardWriter]:
    """Yield a writer on `draft`, which becomes the shard `path` unless it was given no contents."""
    try:
        with pa.OSFile(str(draft), "wb") as sink:
            yield (writer := ShardWriter(sink))
            writer.finish()
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if writer.contents:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_contents(folder: Path) -> tuple[list[Path], pa.Table]:
    """Return the folder's shards, and their contents with a `shard` column that numbers them.

    A damaged shard is passed over, so what it held is made again.
    """
    paths: list[Path] = []
    tables = [CONTENTS.append(pa.field("shard", pa.int64())).empty_table()]
    for path in sorted(folder.glob("*.arrow")):
        with suppress(OSError, pa.ArrowException, KeyError), pa.OSFile(str(path)) as file:
            shard = pa.ipc.open_file(file)
            data = _segment(shard, shard.num_record_batches - 1)[-1]
            table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
            tables.append(table.append_column("shard", pa.array(np.full(len(table), len(paths)))))
            paths.append(path)
    return paths, pa.concat_tables(tables)


class ShardReader:
    """Reads segments from memory-mapped shards, without copying them."""

    def __init__(self) -> None:
        self._mapped: dict[Path, Any] = {}
        self._mapped_bytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ShardReader, ()

    def segment(self, path: Path, number: int, wanted: Set[int]) -> Segment:
        """Return a segment, of which the caller will read the `wanted` frames."""
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._mapped, self._mapped_bytes = {}, 0
        shard = self._mapped.get(path)
        if shard is None:
            shard = self._mapped[path] = pa.ipc.open_file(pa.memory_map(str(path)))
        segment = _segment(shard, number)
        touched = sum(len(segment[frame]) for frame in segment.keys() & wanted)
        self._mapped_bytes += max(_LEAST_MAPPED_BYTES, touched)
        return segment


def _segment(shard: Any, number: int) -> Segment:
    frames, blobs = shard.get_batch(number).columns
    if not len(frames):
        return {}
    _, offsets, buffer = blobs.buffers()
    data = np.frombuffer(buffer, np.uint8)
    ends = np.frombuffer(offsets, np.int64, len(frames) + 1).tolist()
    parts = (data[start:end] for start, end in pairwise(ends))
    return dict(zip(frames.to_pylist(), parts, strict=True))
