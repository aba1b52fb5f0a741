"""What a workload tells a copy about its source files, and the size at which they are stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from harness.loading.data.copies.formats import Pixels
from harness.loading.data.visual_config import VisualConfig
from harness.loading.media.source import MediaError
from harness.storage.location import Location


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
