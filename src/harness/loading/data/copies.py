"""`data.layout`: a copy of videos or images in the cache, made once at the training resolution.

A workload describes its source files as `Originals`, and reads frames from a `Copy`.
"""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.config import VisualConfig
from harness.loading.data.copy_builder import Builder, Originals, Resolution, missing_keys
from harness.loading.data.copy_shards import (
    FORMATS,
    SEGMENT_FRAMES,
    DamagedShard,
    Pixels,
    ShardReader,
    mark_damaged,
    read_contents,
    shard_files,
)
from harness.loading.media.image import resize_image
from harness.loading.media.source import MediaError
from harness.loading.media.video_decode import slots_by_frame
from harness.loading.media.view import Box, View
from harness.loading.plan import Ids
from harness.storage.cache import digest
from harness.storage.leases import hold, remove_unused
from harness.storage.tables import values_by_row
from harness.system import usage
from harness.system.errors import HarnessError
from harness.system.progress import Progress

_VERSION = 3  # raise it when stored frames would come out differently
_PLACE = ("shard", "first_segment", "segments", "height", "width")


class Copy:
    """The stored frames of a list of source files. Creating it builds whatever is missing."""

    def __init__(
        self, config: VisualConfig, originals: Originals, cache_dir: Path, progress: Progress
    ) -> None:
        self._layout, self._size = config.layout, config.size
        self._format, self._resolution = FORMATS[config.layout], Resolution.of(config)
        self.decoder = self._format.decoder
        name = digest(str(originals.root.resolve()), self._resolution)
        self.folder = cache_dir / config.name / f"{config.layout}-v{_VERSION}-{name}"

        files = originals.files
        self._root, self._names = originals.root, files["name"]
        versions = (files[key].cast(pa.string()).cast(pa.binary()) for key in ("size", "mtime"))
        keys = pc.binary_join_element_wise(files["name"], *versions, b"\0").combine_chunks()
        self._keys = keys
        listed = shard_files(self.folder)
        self._shards, contents = read_contents(listed)
        self._unreadable: dict[int, str] = {}
        if missing_keys(keys, contents).any():
            remove_unused(self.folder, self._outdated(listed, contents))  # to make room
            builder = Builder(self.folder, config.layout, self._resolution, originals, keys)
            self._unreadable = builder.build(progress)
            listed = shard_files(self.folder)
            self._shards, contents = read_contents(listed)
        rows = pc.index_in(keys, contents["key"].combine_chunks())
        self._rows = contents.drop_columns(["name", "key"]).take(rows)  # null where unreadable
        hold(self.folder, self.shards())
        remove_unused(self.folder, self._outdated(listed, contents))
        self._places = np.column_stack([self._rows[key].fill_null(0).to_numpy() for key in _PLACE])
        self._warnings = values_by_row(self._rows["warning"])
        self._reader = ShardReader()

    def _outdated(self, listed: list[Path], contents: pa.Table) -> list[Path]:
        """Return the damaged shards, and those whose every file has changed or is in another."""
        keys = contents["key"].combine_chunks()
        is_ours = pc.is_in(contents["name"], self._names.combine_chunks())
        is_changed = pc.and_not(is_ours, pc.is_in(keys, self._keys)).to_numpy()
        is_first = pc.index_in(keys, keys).to_numpy() == np.arange(len(keys))
        numbers = np.unique(contents["shard"].to_numpy()[is_first & ~is_changed])
        useful = {self._shards[number] for number in numbers}
        present = set(listed)
        # A mark of damage stays as long as its shard does.
        return [
            path
            for path in listed
            if path not in useful
            and (path.suffix == ".arrow" or path.with_suffix(".arrow") not in present)
        ]

    def shards(self) -> list[Path]:
        """Return the files that samples are read from."""
        return [self._shards[n] for n in pc.unique(self._rows["shard"].drop_null()).to_pylist()]

    def sizes(self) -> pa.Array:
        """Return the bytes that each source file takes in the copy."""
        return self._rows["bytes"].fill_null(0)

    def damage(self) -> dict[int, str]:
        """Return the files of which some frames or all are missing, and why."""
        return values_by_row(self._rows["damage"]) | self._unreadable

    def figures(self) -> dict[str, Any]:
        """Return the copy's part of `details.layout`."""
        size, seconds, error, compared = (
            pc.sum(self._rows[key]).as_py() or 0
            for key in ("bytes", "seconds", "squared_error", "compared")
        )
        psnr_db = 10 * math.log10(255**2 * compared / error) if error else None
        return {"bytes": size, "build_s": seconds, "psnr_db": psnr_db, "folder": str(self.folder)}

    def read(
        self,
        file: int,
        numbers: Ids,
        views: Sequence[View],
        rounding: Callable[[int, int], int],
        out: Pixels,
    ) -> None:
        """Write a file's frames into `out`, [*numbers.shape, H, W, 3], or raise a MediaError.

        `views` has one for each row of `numbers`. `rounding` gives the multiple to which boxes
        are rounded in a source of some height and width, so that a copy shows the same part.
        """
        shard, first, segments, height, width = self._places[file].tolist()
        slots = slots_by_frame(numbers)
        if warning := self._warnings.get(file):
            usage.warn(self._root / os.fsdecode(self._names[file].as_py()), warning)
        if segments:
            size = self._resolution.stored_size(height, width)
            boxes = [
                self._box(view, height, width, rounding(height, width), size) for view in views
            ]
            needed = sorted({number // SEGMENT_FRAMES for number in slots})
            path, key = self._shards[shard], self._keys[file].as_py()
            try:
                stored = [
                    self._reader.segment(path, first + n, key, slots.keys())
                    for n in needed
                    if n < segments
                ]
                with suppress(av.FFmpegError):
                    for number, picture in self._format.decode(stored, set(slots), size):
                        for row, column in slots.pop(number):
                            self._show(picture(boxes[row]), views[row].flip, out[row, column])
                if slots:  # blame the source only if the stored frames pass their checksums
                    for segment in stored:
                        list(segment.values())
            except DamagedShard as error:
                raise self._damaged(path, error) from None
            except OSError as error:
                raise self._lost(error) from None
        if slots:
            if why := self._unreadable.get(file) or self._rows["damage"][file].as_py():
                raise MediaError(why)
            cause = f"frame {min(slots)} can't be decoded"
            raise self._damaged(self._shards[shard], cause) if segments else self._lost(cause)

    def _damaged(self, shard: Path, cause: object) -> HarnessError:
        remedy = "Run again" if mark_damaged(shard) else "Delete that file and run again"
        return HarnessError(
            f"The {self._layout} copy is damaged in {shard} ({cause}). {remedy}, and that part is "
            "made anew."
        )

    def _lost(self, cause: object) -> HarnessError:
        return HarnessError(
            f"Part of the {self._layout} copy in {self.folder} is gone or can't be read ({cause}). "
            "Run again, and what is missing is made anew."
        )

    def _box(self, view: View, height: int, width: int, multiple: int, size: Sequence[int]) -> Box:
        """Return the box of a stored frame that shows what the view shows of the source."""
        if not view.crops:
            return Box(0, 0, *size)
        box, scale = view.box(height, width, multiple), min(size) / min(height, width)
        is_to_scale = view.side and min(size) == self._resolution.side
        side = self._size if is_to_scale else min(max(1, round(box.height * scale)), *size)
        top, left = (
            min(max(0, round((start + box.height / 2) * scale - side / 2)), length - side)
            for start, length in zip(box[:2], size, strict=True)
        )
        return Box(top, left, side, side)

    def _show(self, part: Any, flips: bool, out: Pixels) -> None:
        """Write a crop into `out` as RGB, mirrored if it `flips`."""
        if part.shape != out.shape:
            part = resize_image(part.copy(), *out.shape[:2])
        if self._format.to_rgb is not None:
            part = cv2.cvtColor(part, self._format.to_rgb, None if flips else out)
        if flips:
            cv2.flip(part, 1, out)
        elif self._format.to_rgb is None:
            out[:] = part
