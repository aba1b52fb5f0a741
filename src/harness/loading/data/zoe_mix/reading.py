"""Read a mix's rows in a worker: their tokens, their tiles as uint8, and their waveforms."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from harness.loading.data.zoe_mix.config import NORMALISATIONS
from harness.loading.data.zoe_mix.layout import (
    Image,
    Layout,
    LayoutBuilder,
    Tiling,
    Video,
    Visual,
    as_row_error,
    fit,
)
from harness.loading.data.zoe_mix.mix_file import Selection
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import why_bad
from harness.loading.media.audio import decode_audio
from harness.loading.media.image import decode_image, is_plain, resize_image
from harness.loading.media.source import Source, read_bytes
from harness.loading.media.video_decode import read_frames
from harness.loading.media.video_scale import Scaler
from harness.loading.plan import Chunk, Shape
from harness.loading.workload import LEFT_OUT, Block, Reader
from harness.storage.location import fetched
from harness.system import usage

Pixels = NDArray[np.uint8]


@dataclass
class RowReader(Reader):
    """A `Reader` that turns each selected row into arrays.

    With `defers_images`, plain images stay encoded, for DALI to decode. A sample's `visuals` then
    has a line for each visual: its number of bytes in `encoded` (0 if its tiles are already in
    `images`), its number of tiles, and the four fields of its Tiling.
    """

    selection: Selection
    layout_builder: LayoutBuilder
    defers_images: bool = False
    decoder: str = "pillow, pyav"
    _scaler: Scaler = field(default_factory=Scaler)

    def __post_init__(self) -> None:
        deferred = ("encoded", "visuals") if self.defers_images else ()
        self.host_fields: tuple[str, ...] = ("tokens", "audio_sizes", *deferred)
        pixels = "video" if self.layout_builder.bucketed else "images"
        self.fields: tuple[str, ...] = (*self.host_fields, pixels, "audio")

    def describe(self, sample_id: int) -> dict[str, Any]:
        ((number, _, rows),) = self.selection.locate(np.array([sample_id]))
        ingredient = self.selection.ingredients[number]
        return {"source": ingredient.source, "path": str(ingredient.path), "row": int(rows[0])}

    def read(self, chunk: Chunk) -> Block:
        rows = list(self.selection.read(chunk.ids))
        # Images and audio are small enough to fetch whole, all at once. Videos are read in ranges.
        small_media = (
            file.source(media) for _, file, row in rows for media in row["image"] + row["audio"]
        )
        holes = set(chunk.ids.tolist()) - {id_ for id_, _, _ in rows}
        samples, failures = {}, dict.fromkeys(holes, LEFT_OUT)
        with fetched(small_media):
            for id_, file, row in rows:
                try:
                    samples[id_] = self._decode(self.layout_builder.build(file, row), chunk.shape)
                except RowError as error:
                    failures[id_] = why_bad(row, error)
        return Block.ragged(samples, failures)

    def _decode(self, layout: Layout, shape: Shape | None) -> dict[str, NDArray[Any]]:
        """Decode a row's media, and return all the arrays of its sample."""
        waveforms, audio_sizes = [], []
        for audio in layout.audios:
            with as_row_error(audio.source):
                waveform = decode_audio(audio.source, _warner(audio.source, "sound"))
            waveforms.append(waveform)
            audio_sizes.append((len(waveform), audio.slots))
        if shape:
            pixels = {"video": self._clip(layout.visuals, shape)}
        else:
            pixels = self._tiles(layout.visuals)
        return pixels | {
            "tokens": layout.tokens,
            "audio": np.concatenate([np.empty(0, np.float32), *waveforms]),
            "audio_sizes": np.array(audio_sizes, np.int64).reshape(-1, 2),
        }

    def _clip(self, visuals: list[Visual], shape: Shape) -> Pixels:
        """Return the row's first visual in its bucket's shape, or zeros if it has none."""
        frames, height, width = shape
        if not visuals or not frames:
            return np.zeros((*shape, 3), np.uint8)
        visual = visuals[0]
        with as_row_error(visual.source):
            if isinstance(visual, Video):
                numbers = np.arange(frames)
                return read_frames(visual.source, visual.info, numbers, self._scaler, shape[1:])
            image = _decoded(visual, read_bytes(visual.source))
            return resize_image(image, height, width)[None]

    def _tiles(self, visuals: list[Visual]) -> dict[str, NDArray[Any]]:
        """Return the visuals' tiles as `images`, and with `defers_images` what DALI needs too."""
        size = self.layout_builder.config.image_size
        tiles = np.empty((sum(visual.tiles for visual in visuals), 3, size, size), np.uint8)
        filled = 0
        encoded, descriptions = [], []
        for visual in visuals:
            out = tiles[filled : filled + visual.tiles]
            with as_row_error(visual.source):
                if isinstance(visual, Video):
                    self._tile_video(visual, out)
                else:
                    data = read_bytes(visual.source)
                    if is_plain(data, visual.info) and self.defers_images:
                        encoded.append(data)
                        descriptions.append((len(data), visual.tiles, *visual.tiling))
                        continue
                    _tile_image(_decoded(visual, data), visual.tiling, out)
            descriptions.append((0, visual.tiles, 0, 0, 0, 0))
            filled += visual.tiles
        if not self.defers_images:
            return {"images": tiles}
        return {
            "images": tiles[:filled],
            "encoded": np.frombuffer(b"".join(encoded), np.uint8),
            "visuals": np.array(descriptions, np.int64).reshape(-1, 6),
        }

    def _tile_video(self, video: Video, out: Pixels) -> None:
        """Write one tile for each sampled frame, padded square with the mean colour."""
        config = self.layout_builder.config
        tiling = fit(video.info.height, video.info.width, 1, 1, config.image_size)
        size = tiling.height, tiling.width
        frames = read_frames(video.source, video.info, np.array(video.frames), self._scaler, size)
        mean, _ = NORMALISATIONS[config.normalize_type]
        background = [int(255 * channel) for channel in mean]
        for number, frame in enumerate(frames):
            _cut(frame, tiling, background, out[number : number + 1])


def _decoded(image: Image, data: bytes) -> Pixels:
    return decode_image(data, image.info, warn=_warner(image.source, "image"))


def _warner(source: Source, kind: str) -> Callable[[str], None]:
    """Return a function that gives warnings about this piece of media."""
    return partial(usage.warn, f"An embedded {kind}" if isinstance(source, bytes) else source)


def _tile_image(image: Pixels, tiling: Tiling, out: Pixels) -> None:
    """Write the image's overview, if it has one, and then the tiles of its grid."""
    size = out.shape[-1]
    if tiling.has_overview:
        cv2.split(resize_image(image, size, size), list(out[0]))
        out = out[1:]
    _cut(resize_image(image, tiling.height, tiling.width), tiling, [0, 0, 0], out)


@usage.staged("transform")
def _cut(fitted: Pixels, tiling: Tiling, background: list[int], out: Pixels) -> None:
    """Centre the image on its canvas, and cut that row by row into [3,S,S] tiles."""
    size = out.shape[-1]
    top, left = tiling.corner(size)
    bottom = tiling.rows * size - tiling.height - top
    right = tiling.columns * size - tiling.width - left
    canvas = cv2.copyMakeBorder(
        fitted, top, bottom, left, right, cv2.BORDER_CONSTANT, value=background
    )
    for number, tile in enumerate(out):
        row, column = divmod(number, tiling.columns)
        y, x = row * size, column * size
        cv2.split(canvas[y : y + size, x : x + size], list(tile))
