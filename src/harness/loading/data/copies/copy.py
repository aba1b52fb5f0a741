"""Opening a copy, and reading samples' frames from it."""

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

from harness.loading.data.copies.building import Builder
from harness.loading.data.copies.formats import FORMATS, SEGMENT_FRAMES, Pixels
from harness.loading.data.copies.originals import Originals, Resolution
from harness.loading.data.copies.shards import ShardReader, read_contents
from harness.loading.data.visual_config import VisualConfig
from harness.loading.media.image import resize_image
from harness.loading.media.source import MediaError
from harness.loading.media.video_decode import slots_by_frame
from harness.loading.media.view import Box, View
from harness.loading.plan import Ids
from harness.storage.cache import digest
from harness.storage.tables import values_by_row
from harness.system import usage
from harness.system.errors import HarnessError
from harness.system.notes import Notes
from harness.system.progress import Progress

_VERSION = 2  # raise it when stored frames would come out differently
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
        self._shards, contents = read_contents(self.folder)
        self._unreadable: dict[int, str] = {}
        if not pc.all(pc.is_in(keys, contents["key"].combine_chunks())).as_py():
            builder = Builder(self.folder, config.layout, self._resolution, originals, keys)
            self._unreadable = builder.build(progress)
            self._shards, contents = read_contents(self.folder)
            self._remove_outdated(contents, files["name"].combine_chunks(), keys)
        rows = pc.index_in(keys, contents["key"].combine_chunks())
        self._rows = contents.drop_columns(["name", "key"]).take(rows)  # null where unreadable
        self._places = np.column_stack([self._rows[key].fill_null(0).to_numpy() for key in _PLACE])
        self._warnings = values_by_row(self._rows["warning"])
        self._reader = ShardReader()

    def _remove_outdated(self, contents: pa.Table, names: pa.Array, keys: pa.Array) -> None:
        """Remove the shards in which every file has since changed."""
        changed = pc.and_not(pc.is_in(contents["name"], names), pc.is_in(contents["key"], keys))
        useful = set(pc.unique(contents["shard"].filter(pc.invert(changed))).to_pylist())
        for number, path in enumerate(self._shards):
            if number not in useful:
                path.unlink(missing_ok=True)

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
            try:
                path = self._shards[shard]
                stored = [
                    self._reader.segment(path, first + n, slots.keys())
                    for n in needed
                    if n < segments
                ]
            except (OSError, pa.ArrowException) as error:
                raise self._lost(error) from None
            with suppress(av.FFmpegError):
                for number, picture in self._format.decode(stored, set(slots), size):
                    for row, column in slots.pop(number):
                        self._show(picture(boxes[row]), views[row].flip, out[row, column])
        if slots:
            why = self._unreadable.get(file) or self._rows["damage"][file].as_py()
            raise MediaError(why) if why else self._lost(f"frame {min(slots)} can't be decoded")

    def _lost(self, cause: object) -> HarnessError:
        return HarnessError(
            f"The {self._layout} copy was damaged or removed ({cause}). Delete {self.folder}, and "
            "the next run makes it again."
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


def layout_notes(config: VisualConfig, copy: Copy | None, source_bytes: int, share: float) -> Notes:
    """Return `details.layout`. `share` is the part of the files that `data.limit` keeps."""
    figures: dict[str, Any] = {"bytes": source_bytes, "build_s": 0, "psnr_db": None}
    figures |= copy.figures() if copy else {}
    layout = {"name": config.layout, "source_bytes": source_bytes, **figures}
    if share < 1:
        layout["whole_bytes"] = round(figures["bytes"] / share)
        layout["whole_build_s"] = figures["build_s"] / share
    return Notes({"layout": layout, "data_bytes": figures["bytes"]})
