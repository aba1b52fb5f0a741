"""Cropping and flipping in a DALI graph, as part of its resize."""

from typing import Any

import numpy as np

from harness.loading.media.view import Box


def per_sample(rows: Any) -> Any:
    """Return a graph node that gives each sample its row, in the order of the graph's reader."""
    from nvidia.dali import fn, types

    def row_of(sample: Any) -> Any:
        return rows[sample.idx_in_epoch % len(rows)]  # the reader also goes round, to read ahead

    return fn.external_source(row_of, batch=False, dtype=types.FLOAT, ndim=1)


def corners(box: Box, flip_down: bool, flip_across: bool) -> Any:
    """Return a box's first and last corner. DALI mirrors an axis whose end comes first."""
    down = [box.top, box.top + box.height][:: -1 if flip_down else 1]
    across = [box.left, box.left + box.width][:: -1 if flip_across else 1]
    return np.array([down[0], across[0], down[1], across[1]], np.float32)


def corners_in_graph(view: Any, shape: Any, crops: bool) -> Any:
    """Do as `View.box` and `corners` do, on graph nodes, since only DALI knows an image's size."""
    from nvidia.dali import fn, math, types

    height, width = (fn.cast(shape[axis], dtype=types.FLOAT) for axis in (0, 1))
    top, left, rows, columns = 0 * height, 0 * width, height, width
    if crops:
        short = math.min(height, width)
        wanted = view[0] * short + math.sqrt(view[1] * height * width)
        rows = columns = math.min(math.max(1.0, math.floor(wanted + 0.5)), short)
        top = math.floor(view[2] * (height - rows + 1))
        left = math.floor(view[3] * (width - columns + 1))
    flipped = view[4] * columns
    return fn.stack(top, left + flipped, top + rows, left + columns - flipped)


def resize_within(pictures: Any, region: Any, size: int) -> Any:
    """Resize to a square the part of each picture or clip that lies between its two corners."""
    from nvidia.dali import fn

    return fn.resize(
        pictures, size=[size, size], roi_start=region[:2], roi_end=region[2:], antialias=True
    )
