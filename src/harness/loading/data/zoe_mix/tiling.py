"""The geometry of tiles: how an image is cut, and which frames of a video are taken."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from harness.loading.media.video_times import Timeline


class Tiling(NamedTuple):
    """A grid of square tiles, and the height and width of the image that is centred on it."""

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
        """Return the image's top and left offsets on a grid whose tiles have this side."""
        return (self.rows * size - self.height) // 2, (self.columns * size - self.width) // 2


def fit(height: int, width: int, rows: int, columns: int, size: int) -> Tiling:
    """Scale an image to be as large as the grid allows, keeping its aspect ratio."""
    scale = min(Fraction(rows * size, height), Fraction(columns * size, width))
    return Tiling(rows, columns, math.ceil(height * scale), math.ceil(width * scale))


@lru_cache(4096)
def anyres(height: int, width: int, size: int, min_grid: int, max_grid: int) -> Tiling:
    """Choose the grid that keeps the most pixels of an image, and of those the smallest.

    `min_grid` and `max_grid` bound the number of tiles on each side.
    """

    def merit(grid: tuple[int, int]) -> tuple[int, int]:
        rows, columns = grid
        if rows * width <= columns * height:
            kept = rows * size * (width * rows * size // height)
        else:
            kept = columns * size * (height * columns * size // width)
        return min(kept, height * width), -rows * columns

    sides = range(min_grid, max_grid + 1)
    grids = [(rows, columns) for columns in sides for rows in sides]
    return fit(height, width, *max(grids, key=merit), size)


@lru_cache(4096)
def dynamic(height: int, width: int, size: int, min_grid: int, max_grid: int) -> Tiling:
    """Choose the grid with the nearest aspect ratio, and stretch the image to fill it.

    Of grids with that ratio, it takes the largest that the image's pixels would half fill.
    `min_grid` and `max_grid` bound the number of tiles in all.
    """
    sides = range(1, max_grid + 1)
    grids = [(r, c) for r in sides for c in sides if min_grid <= r * c <= max_grid]

    def merit(grid: tuple[int, int]) -> tuple[float, bool, int]:
        rows, columns = grid
        tiles = rows * columns
        half_filled = 2 * height * width > tiles * size * size
        return -abs(columns / rows - width / height), half_filled, tiles if half_filled else -tiles

    rows, columns = max(grids, key=merit)
    return Tiling(rows, columns, rows * size, columns * size)


def sampled_frames(frames: int, fps: float, max_frames: int, max_fps: float) -> list[int]:
    """Return evenly spaced frame numbers: at most `max_frames`, and at most `max_fps` a second."""
    step = max(frames / (max_frames + 1), fps / max_fps)
    numbers = (math.floor(i * step) for i in range(max_frames))
    return [number for number in numbers if number < frames]


def timed_frames(timeline: Timeline, max_frames: int, max_fps: float) -> list[int]:
    """Return the frames on screen at evenly spaced times, for a video whose rate varies."""
    step = max(timeline.seconds / (max_frames + 1), 1 / max_fps)
    times = np.arange(max_frames) * step
    return [int(number) for number in timeline.frames_at(times[times < timeline.seconds])] or [0]
