"""Making the missing shards of a copy on all cores, together with any other job that needs them.

Every job cuts the list of files into the same groups. A group becomes one shard, so a kill loses
only the groups in hand. A group's lock lets other jobs take the groups that are still free. Where
locks don't work, two jobs may each draft a shard, and the first to finish publishes it.
"""

import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.config import VisualConfig
from harness.loading.data.copy_shards import (
    FORMATS,
    SEGMENT_FRAMES,
    Pixels,
    Segment,
    ShardWriter,
    read_contents,
    shard_files,
)
from harness.loading.media.source import MediaError, open_source
from harness.loading.media.view import Box
from harness.loading.plan import Ids
from harness.storage.atomic import publish
from harness.storage.cache import digest, download, locked, require_room
from harness.storage.location import Location, fetched
from harness.storage.parallel import STALL_S, in_parallel
from harness.system.errors import HarnessError, InputError
from harness.system.progress import Progress, tracked
from harness.system.resources import usable_cores

_MOST_ROUNDS = 6  # a build needs up to three, unless its shards vanish or can't be read back
_GROUPS = 128  # unless they would be smaller or larger than these bounds, in source pixels
_LEAST_PIXELS, _MOST_PIXELS = 10**8, 2 * 10**10
_SLOWEST_PIXELS_PER_S = 10**6  # a group that goes slower than this has stalled
_SMALL_OBJECT_BYTES = 4 * 10**6  # such objects come from S3 many at a time, into memory
_FETCHED_TOGETHER = 32
_COMPARED_EVERY = 4  # segments, for the PSNR
_LONGEST_SIDE = 16384


class Original(NamedTuple):
    """One source file, opened."""

    height: int  # upright
    width: int
    # Its frames in order, with their numbers and at the stored size. Damage is yielded in the
    # place of the frames that it costs.
    frames: Iterator[tuple[int, Pixels] | MediaError]
    warning: str | None = None


@dataclass(frozen=True)
class Resolution:
    """The size of a copy's frames. Settings that agree on it share a copy."""

    side: int
    is_square: bool  # or else `side` is the short side, and smaller pictures keep their size

    @staticmethod
    def of(config: VisualConfig) -> "Resolution":
        if config.fit == "random_resized_crop":  # its crops may be far smaller than the picture
            return Resolution(2 * config.size, False)
        return Resolution(config.short_side or config.size, config.fit == "stretch")

    def stored_size(self, height: int, width: int) -> tuple[int, int]:
        if self.is_square:
            return self.side, self.side
        scale = min(1, self.side / min(height, width))
        return round(height * scale), round(width * scale)


class Originals(NamedTuple):
    """The source files of a copy."""

    root: Location
    # A row for each file: `name`, `size` and `mtime`, and `frames`, `height` and `width`, which
    # serve only to estimate the work.
    files: pa.Table
    # Takes a row's number and the place to read that file from. If this or the frames' iterator
    # raises a MediaError, the file is not stored, and the next run tries it again.
    open: Callable[[int, Location, Resolution], Original]


def missing_keys(keys: pa.Array, contents: pa.Table) -> Any:
    """Return a mask of the keys that no shard has."""
    return ~pc.is_in(keys, contents["key"].combine_chunks()).to_numpy(zero_copy_only=False)


class _Group(NamedTuple):
    shard: Path  # to be made
    files: Ids  # those that the copy lacks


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
                return self._build_in_rounds(progress)
            except OSError as error:
                raise InputError(
                    f"data.layout={self.layout}: can't write the copy in {self.folder}: "
                    f"{os.strerror(error.errno) if error.errno else error}. Free some space, or "
                    "set cache_dir to a larger disk. The next run goes on where this one stopped."
                ) from None

    def _build_in_rounds(self, progress: Progress) -> dict[int, str]:
        """Build the free groups, then wait for those of other jobs, and build what they left."""
        unreadable: dict[int, str] = {}
        drafts = f".{uuid.uuid4().hex}"  # how the names of this build's drafts begin
        try:
            for round_ in range(_MOST_ROUNDS):
                listed = shard_files(self.folder)
                is_missing = missing_keys(self.keys, read_contents(listed)[1])
                unreadable = {file: why for file, why in unreadable.items() if is_missing[file]}
                if is_missing.sum() == len(unreadable):
                    return unreadable
                groups = self._groups(is_missing, listed)
                unreadable |= self._build_groups(groups, drafts, progress, waits=round_ > 0)
        finally:
            for draft in self.folder.glob(f"{drafts}*"):  # of workers that were ended
                draft.unlink(missing_ok=True)
        raise HarnessError(
            f"data.layout={self.layout}: the files written to {self.folder} vanish or can't be "
            "read back. Set cache_dir to a folder on another disk."
        )

    def _build_groups(
        self, groups: list[_Group], drafts: str, progress: Progress, waits: bool
    ) -> dict[int, str]:
        estimates = self._estimated_bytes()
        expected = [estimates[group.files].sum() for group in groups]
        left = np.cumsum(expected[::-1])[::-1]  # from each group on
        self._require_room(left[0])
        work = partial(self._build_group, min(len(groups), usable_cores()), drafts, waits)
        pixels = self._source_pixels()
        stall_s = STALL_S + max(pixels[g.files].sum() for g in groups) / _SLOWEST_PIXELS_PER_S
        outcomes = in_parallel(
            work, groups, lambda g: str(self._path(g.files[0])), holds_gil=True, stall_s=stall_s
        )
        activity = f"Making the {self.layout} copy"
        progress.update(activity, 0, len(groups))
        unreadable: dict[int, str] = {}
        written = written_estimate = 0.0
        with closing(outcomes):  # which ends the workers
            for number, outcome in enumerate(
                tracked(outcomes, len(groups), activity, progress, " It can resume.")
            ):
                unreadable |= outcome.unreadable
                not_begun = number + 1 + usable_cores()
                if outcome.bytes and not_begun < len(groups):  # the estimate follows the data
                    written += outcome.bytes
                    written_estimate += expected[number]
                    self._require_room(left[not_begun] * written / written_estimate)
        return unreadable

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

    def _groups(self, is_missing: Any, listed: list[Path]) -> list[_Group]:
        """Return the groups that have missing files, each with a name that no `listed` file has."""
        pixels = self._source_pixels()
        each = np.clip(pixels.sum() / _GROUPS, _LEAST_PIXELS, _MOST_PIXELS)
        starts = np.flatnonzero(np.diff((np.cumsum(pixels) - pixels) // each)) + 1
        taken, groups = {path.stem for path in listed}, []
        for part in np.split(np.arange(len(pixels)), starts):
            if len(files := part[is_missing[part]]):
                version = digest(self.keys.take(files).to_pylist())
                attempt = next(n for n in count() if f"{version}-{n}" not in taken)
                groups.append(_Group(self.folder / f"{version}-{attempt}.arrow", files))
        # Each node starts elsewhere, so that nodes share the work even without common locks.
        first = int(digest(socket.gethostname()), 16) % len(groups)
        return groups[first:] + groups[:first]

    def _require_room(self, needed: float) -> None:
        remedy = "choose a smaller layout, or try a subset with data.limit=200"
        require_room(self.folder, needed, f"data.layout={self.layout}", remedy)

    def _path(self, file: int) -> Location:
        return self.originals.root / os.fsdecode(self.originals.files["name"][file].as_py())

    def _build_group(self, workers: int, drafts: str, waits: bool, group: _Group) -> _Outcome:
        """Make the group's shard, unless another job is at it or has made it meanwhile."""
        with locked(self.folder / "locks" / group.shard.stem, Progress(), waits) as is_free:
            if not is_free or group.shard.exists():
                return _Outcome(0, {})
            draft = self.folder / f"{drafts}.{group.shard.stem}.part"
            try:
                with pa.OSFile(str(draft), "wb") as sink:
                    shard = ShardWriter(sink)
                    unreadable = self._fill(shard, group.files.tolist(), draft, workers)
                    shard.finish()
                if shard.contents:
                    publish(draft, group.shard)
            finally:
                draft.unlink(missing_ok=True)
            return _Outcome(sum(row["bytes"] for row in shard.contents), unreadable)

    def _fill(
        self, shard: ShardWriter, files: list[int], draft: Path, workers: int
    ) -> dict[int, str]:
        """Store these files in the shard. Return those that can't be read, and why."""
        unreadable = {}
        began = time.perf_counter()
        for file in self._prefetching(files):
            name, key = self.originals.files["name"][file].as_py(), self.keys[file].as_py()
            try:
                with self._readable(file, draft) as source:
                    row = self._store(
                        self.originals.open(file, source, self.resolution), key, shard
                    )
            except MediaError as error:
                unreadable[file] = str(error)
                continue
            now = time.perf_counter()
            shard.contents.append(
                row | {"name": name, "key": key, "seconds": (now - began) / workers}
            )
            began = now
        return unreadable

    def _is_small(self, file: int) -> bool:
        return bool(self.originals.files["size"][file].as_py() <= _SMALL_OBJECT_BYTES)

    def _prefetching(self, files: list[int]) -> Iterator[int]:
        for start in range(0, len(files), _FETCHED_TOGETHER):
            part = files[start : start + _FETCHED_TOGETHER]
            with fetched(self._path(file) for file in part if self._is_small(file)):
                yield from part

    @contextmanager
    def _readable(self, file: int, draft: Path) -> Iterator[Location]:
        """Yield a place where the file can be read freely. A large object is downloaded first."""
        path = self._path(file)
        if isinstance(path, Path) or self._is_small(file):
            yield path
            return
        local = draft.with_suffix(".source.part")
        try:
            download(open_source(path), local)
            yield local
        finally:
            local.unlink(missing_ok=True)

    def _store(self, original: Original, key: bytes, shard: ShardWriter) -> dict[str, Any]:
        """Write one file's segments, and return most of its row of the contents."""
        first, bytes_before = shard.segments, shard.size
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
                shard.add(key, {})
            frames = dict(pairs)
            shard.add(key, segment := FORMATS[self.layout].encode(frames))
            if number % _COMPARED_EVERY == 0:
                row["squared_error"] += self._squared_error(frames, segment)
                row["compared"] += sum(frame.size for frame in frames.values())
        return row | {
            "first_segment": first,
            "segments": shard.segments - first,
            "height": original.height,
            "width": original.width,
            "bytes": shard.size - bytes_before,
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
