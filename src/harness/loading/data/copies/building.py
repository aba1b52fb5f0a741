"""Building the shards that a copy lacks, on all cores, together with any other job that needs them.

Every job cuts the list of files into the same groups. A group has a lock and becomes one shard, so
a kill loses only the groups in hand, and jobs on other nodes take the groups that are still free.
"""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import filelock
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.copies.formats import FORMATS, SEGMENT_FRAMES, Pixels, Segment
from harness.loading.data.copies.originals import Original, Originals, Resolution
from harness.loading.data.copies.shards import ShardWriter, read_contents, writing_shard
from harness.loading.data.parallel import STALL_S, in_parallel
from harness.loading.media.source import MediaError, open_source
from harness.loading.media.view import Box
from harness.loading.plan import Ids
from harness.storage.cache import digest, download, locked, require_room
from harness.storage.location import Location, fetched
from harness.system.cores import usable_cores
from harness.system.errors import InputError
from harness.system.progress import Progress, tracked

_GROUPS = 128  # unless they would be smaller or larger than these bounds, in source pixels
_LEAST_PIXELS, _MOST_PIXELS = 10**8, 2 * 10**10
_SLOWEST_PIXELS_PER_S = 10**6  # a group that goes slower than this has stalled
_SMALL_OBJECT_BYTES = 4 * 10**6  # such objects come from S3 many at a time, into memory
_FETCHED_TOGETHER = 32
_COMPARED_EVERY = 4  # segments, for the PSNR
_LONGEST_SIDE = 16384


class _Group(NamedTuple):
    name: str
    files: Ids


class _Outcome(NamedTuple):
    bytes: int
    unreadable: dict[int, str]  # why each of these files was not stored


@dataclass
class Builder:
    folder: Path
    layout: str
    resolution: Resolution
    originals: Originals
    keys: pa.Array  # of each file

    def build(self, progress: Progress) -> dict[int, str]:
        """Store every file that the copy lacks. Return those that can't be read, and why."""
        # Ranks that share their cores would only slow each other, so one of them does the work.
        cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None
        with locked(self.folder / "locks" / digest(socket.gethostname(), cores), progress):
            try:
                self._remove_drafts()
                self._build_free_groups(progress, waits=False)
                return self._build_free_groups(progress, waits=True)
            except OSError as error:
                raise InputError(
                    f"data.layout={self.layout}: can't write the copy in {self.folder}: "
                    f"{os.strerror(error.errno) if error.errno else error}. Free some space, or "
                    "set cache_dir to a larger disk. The next run goes on where this one stopped."
                ) from None

    def _build_free_groups(self, progress: Progress, waits: bool) -> dict[int, str]:
        is_missing = self._missing(np.arange(len(self.keys)))
        groups = [group for group in self._groups() if is_missing[group.files].any()]
        if not groups:
            return {}
        estimates = self._estimated_bytes() * is_missing
        expected = [estimates[group.files].sum() for group in groups]
        self._require_room(sum(expected))
        work = partial(self._build_group, min(len(groups), usable_cores()), waits)
        pixels = self._source_pixels()
        stall_s = STALL_S + max(pixels[g.files].sum() for g in groups) / _SLOWEST_PIXELS_PER_S
        outcomes = in_parallel(
            work, groups, lambda g: str(self._path(g.files[0])), holds_gil=True, stall_s=stall_s
        )
        activity = f"Making the {self.layout} copy"
        progress.update(activity, 0, len(groups))
        unreadable: dict[int, str] = {}
        written = written_estimate = 0.0
        for number, outcome in enumerate(
            tracked(outcomes, len(groups), activity, progress, " It can resume.")
        ):
            unreadable |= outcome.unreadable
            if outcome.bytes:  # from here on, the estimate follows the data
                written += outcome.bytes
                written_estimate += expected[number]
                not_begun = sum(expected[number + 1 + usable_cores() :])
                self._require_room(not_begun * written / written_estimate)
        return unreadable

    def _missing(self, files: Ids) -> Any:
        stored = read_contents(self.folder)[1]["key"].combine_chunks()
        return ~pc.is_in(self.keys.take(files), stored).to_numpy(zero_copy_only=False)

    def _columns(self) -> list[Any]:
        files = self.originals.files
        return [files[key].to_numpy().astype(float) for key in ("frames", "height", "width")]

    def _source_pixels(self) -> Any:
        return np.prod(self._columns(), axis=0)

    def _estimated_bytes(self) -> Any:
        frames, heights, widths = self._columns()
        side, short = self.resolution.side, np.minimum(heights, widths)
        scaled = heights * widths * np.minimum(1, side / short) ** 2
        pixels = side**2 if self.resolution.is_square else scaled
        return frames * pixels * FORMATS[self.layout].bytes_per_pixel

    def _groups(self) -> list[_Group]:
        pixels = self._source_pixels()
        each = np.clip(pixels.sum() / _GROUPS, _LEAST_PIXELS, _MOST_PIXELS)
        starts = np.flatnonzero(np.diff((np.cumsum(pixels) - pixels) // each)) + 1
        parts = np.split(np.arange(len(pixels)), starts)
        return [_Group(digest(self.keys.take(files).to_pylist()), files) for files in parts]

    def _require_room(self, needed: float) -> None:
        remedy = "choose a smaller layout, or try a subset with data.limit=200"
        require_room(self.folder, needed, f"data.layout={self.layout}", remedy)

    def _lock(self, group_name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / "locks" / f"{group_name}.lock")

    def _remove_drafts(self) -> None:
        """Remove what killed jobs left unfinished."""
        for draft in self.folder.glob("*.part"):
            with suppress(filelock.Timeout), self._lock(draft.name.partition(".")[0]).acquire(0):
                draft.unlink(missing_ok=True)

    def _path(self, file: int) -> Location:
        return self.originals.root / os.fsdecode(self.originals.files["name"][file].as_py())

    def _build_group(self, workers: int, waits: bool, group: _Group) -> _Outcome:
        """Make a shard of the group's missing files, unless another job is at it."""
        with suppress(filelock.Timeout), self._lock(group.name).acquire(-1 if waits else 0):
            files = group.files[self._missing(group.files)].tolist()
            if not files:  # another job has stored them meanwhile
                return _Outcome(0, {})
            path = self.folder / f"{digest(self.keys.take(files).to_pylist())}.arrow"
            unreadable = {}
            with writing_shard(self.folder / f"{group.name}.part", path) as shard:
                began = time.perf_counter()
                for file in self._prefetching(files):
                    try:
                        with self._readable(file, group) as source:
                            row = self._store(
                                self.originals.open(file, source, self.resolution), shard
                            )
                    except MediaError as error:
                        unreadable[file] = str(error)
                        continue
                    now = time.perf_counter()
                    name, key = self.originals.files["name"][file].as_py(), self.keys[file].as_py()
                    row |= {"name": name, "key": key, "seconds": (now - began) / workers}
                    shard.contents.append(row)
                    began = now
            return _Outcome(sum(row["bytes"] for row in shard.contents), unreadable)
        return _Outcome(0, {})

    def _is_small(self, file: int) -> bool:
        return bool(self.originals.files["size"][file].as_py() <= _SMALL_OBJECT_BYTES)

    def _prefetching(self, files: list[int]) -> Iterator[int]:
        for start in range(0, len(files), _FETCHED_TOGETHER):
            part = files[start : start + _FETCHED_TOGETHER]
            with fetched(self._path(file) for file in part if self._is_small(file)):
                yield from part

    @contextmanager
    def _readable(self, file: int, group: _Group) -> Iterator[Location]:
        """Yield a place where the file can be read freely. A large object is downloaded first."""
        path = self._path(file)
        if isinstance(path, Path) or self._is_small(file):
            yield path
            return
        local = self.folder / f"{group.name}.source.part"
        try:
            download(open_source(path), local)
            yield local
        finally:
            local.unlink(missing_ok=True)

    def _store(self, original: Original, shard: ShardWriter) -> dict[str, Any]:
        """Write one file's segments, and return most of its row of the contents."""
        first, bytes_before = shard.segments, shard.bytes
        row: dict[str, Any] = {"squared_error": 0, "compared": 0}

        def sound_frames() -> Iterator[tuple[int, Pixels]]:
            for item in original.frames:
                if isinstance(item, MediaError):
                    row.setdefault("damage", str(item))
                elif max(item[1].shape) > _LONGEST_SIDE:
                    raise MediaError(f"is too long for a copy, at over {_LONGEST_SIDE:,} pixels")
                else:
                    yield item

        for number, pairs in groupby(sound_frames(), lambda pair: pair[0] // SEGMENT_FRAMES):
            while shard.segments < first + number:  # all of whose frames are damaged
                shard.add({})
            frames = dict(pairs)
            shard.add(segment := FORMATS[self.layout].encode(frames))
            if number % _COMPARED_EVERY == 0:
                row["squared_error"] += self._squared_error(frames, segment)
                row["compared"] += sum(frame.size for frame in frames.values())
        return row | {
            "first_segment": first,
            "segments": shard.segments - first,
            "height": original.height,
            "width": original.width,
            "bytes": shard.bytes - bytes_before,
            "warning": original.warning,
        }

    def _squared_error(self, frames: dict[int, Pixels], segment: Segment) -> float:
        """Return how far the frames, when they are read back, are from those that went in."""
        format_, (height, width, _) = FORMATS[self.layout], next(iter(frames.values())).shape
        if format_.to_rgb is None:
            return 0
        whole = Box(0, 0, height, width)
        stored = {number: np.frombuffer(data, np.uint8) for number, data in segment.items()}
        return sum(
            cv2.norm(frames[number], cv2.cvtColor(picture(whole), format_.to_rgb), cv2.NORM_L2SQR)
            for number, picture in format_.decode([stored], frames.keys(), (height, width))
        )
