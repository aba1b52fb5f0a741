"""The geometry of tiles: how an image is cut, and which frames of a video are taken."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple


class Tiling(NamedTuple):
    """The image is scaled to height × width and centred on a black canvas of whole tiles."""

    rows: int
    columns: int
    height: int
    width: int

    @property
    def has_overview(self) -> bool:
        """Whether a view of the whole image comes before the grid."""
        return self.rows * self.columns > 1

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + self.has_overview

    def corner(self, size: int) -> tuple[int, int]:
        return (self.rows * size - self.height) // 2, (self.columns * size - self.width) // 2


def fit(height: int, width: int, rows: int, columns: int, size: int) -> Tiling:
    """As large as the grid allows at the same aspect ratio."""
    scale = min(Fraction(rows * size, height), Fraction(columns * size, width))
    return Tiling(rows, columns, math.ceil(height * scale), math.ceil(width * scale))


@lru_cache(4096)
def anyres(height: int, width: int, size: int, least: int, most: int) -> Tiling:
    """The grid that keeps most of the image's pixels, and of those the one that wastes least."""

    def merit(grid: tuple[int, int]) -> tuple[int, int]:
        rows, columns = grid
        if rows * width <= columns * height:
            kept = rows * size * (width * rows * size // height)
        else:
            kept = columns * size * (height * columns * size // width)
        return min(kept, height * width), -rows * columns

    sides = range(least, most + 1)
    return fit(height, width, *max(((r, c) for c in sides for r in sides), key=merit), size)


@lru_cache(4096)
def dynamic(height: int, width: int, size: int, least: int, most: int) -> Tiling:
    """The grid of the nearest aspect ratio, which the image is stretched to fill.

    Of grids with that ratio, the largest that the image's pixels would half fill.
    """
    sides = range(1, most + 1)
    grids = [(r, c) for r in sides for c in sides if least <= r * c <= most]

    def merit(grid: tuple[int, int]) -> tuple[float, bool, int]:
        tiles = grid[0] * grid[1]
        filled = 2 * height * width > tiles * size * size
        return -abs(grid[1] / grid[0] - width / height), filled, tiles if filled else -tiles

    rows, columns = max(grids, key=merit)
    return Tiling(rows, columns, rows * size, columns * size)


def sampled_frames(frames: int, fps: float, most: int, max_fps: float) -> list[int]:
    step = max(frames / (most + 1), fps / max_fps)
    return [number for i in range(most) if (number := math.floor(i * step)) < frames]
