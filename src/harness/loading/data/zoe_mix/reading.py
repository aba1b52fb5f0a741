"""The Python read path: a row's tokens, its tiles as uint8, and its waveforms."""

from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from harness.loading.data.zoe_mix.config import NORMALISATIONS
from harness.loading.data.zoe_mix.layout import Film, Layout, Layouts, Picture, naming
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.selection import Selection
from harness.loading.data.zoe_mix.tiling import Tiling, fit
from harness.loading.media.audio import decode_audio
from harness.loading.media.image import decode_image, is_plain, resize_image
from harness.loading.media.source import read_bytes
from harness.loading.media.video_decode import read_frames
from harness.loading.media.video_scale import Scaler
from harness.loading.plan import Chunk, Shape
from harness.loading.workload import Block, Reader
from harness.storage.location import fetched
from harness.system import usage

Pixels = NDArray[np.uint8]


@dataclass
class RowReader(Reader):
    """With `defers_images`, plain images stay encoded, for DALI to decode.

    `visuals` then has a line for each visual: its bytes in `encoded` (0 if its tiles are in
    `images` already), its number of tiles, and its Tiling.
    """

    selection: Selection
    layouts: Layouts
    defers_images: bool = False
    decoder: str = "opencv, pyav"
    _scaler: Scaler = field(default_factory=Scaler)

    def __post_init__(self) -> None:
        deferred = ("encoded", "visuals") if self.defers_images else ()
        self.host_fields: tuple[str, ...] = ("tokens", "audio_sizes", *deferred)
        pixels = "video" if self.layouts.bucketed else "images"
        self.fields: tuple[str, ...] = (*self.host_fields, pixels, "audio")

    def describe(self, sample_id: int) -> dict[str, Any]:
        ((number, _, rows),) = self.selection.locate(np.array([sample_id]))
        ingredient = self.selection.ingredients[number]
        return {"source": ingredient.source, "path": str(ingredient.path), "row": int(rows[0])}

    def read(self, run: Chunk) -> Block:
        records = {
            id_: (file := self.selection.files[number], file.read(row)[0])
            for number, ids, rows in self.selection.locate(run.ids)
            for id_, row in zip(ids.tolist(), rows.tolist(), strict=True)
        }
        small = (f.source(m) for f, row in records.values() for m in row["image"] + row["audio"])
        samples, failures = {}, {}
        with fetched(small):
            for id_, (file, row) in records.items():
                try:
                    samples[id_] = self._sample(self.layouts.of(file, row), run.shape)
                except RowError as error:
                    failures[id_] = str(error)
        return Block.ragged(samples, failures)

    def _sample(self, layout: Layout, shape: Shape | None) -> dict[str, NDArray[Any]]:
        waves = []
        for sound in layout.sounds:
            with naming(sound.source):
                waves.append(decode_audio(sound.source))
        sizes = [(len(w), s.slots) for w, s in zip(waves, layout.sounds, strict=True)]
        visuals = self._clip(layout.visuals, shape) if shape else self._tiles(layout.visuals)
        return visuals | {
            "tokens": layout.tokens,
            "audio": np.concatenate([np.empty(0, np.float32), *waves]),
            "audio_sizes": np.array(sizes, np.int64).reshape(-1, 2),
        }

    def _clip(self, visuals: list[Picture | Film], shape: Shape) -> dict[str, NDArray[Any]]:
        """The row's first visual, in its bucket's shape."""
        if not visuals or not shape[0]:
            return {"video": np.zeros((*shape, 3), np.uint8)}
        visual = visuals[0]
        with naming(visual.source):
            if isinstance(visual, Film):
                frames = np.arange(shape[0])
                return {
                    "video": read_frames(
                        visual.source, visual.info, frames, self._scaler, shape[1:]
                    )
                }
            image = decode_image(read_bytes(visual.source), visual.info)
            return {"video": resize_image(image, *shape[1:])[None]}

    def _tiles(self, visuals: list[Picture | Film]) -> dict[str, NDArray[Any]]:
        size = self.layouts.config.image_size
        tiles, done = np.empty((sum(v.tiles for v in visuals), 3, size, size), np.uint8), 0
        encoded, lines = [], []
        for visual in visuals:
            own = tiles[done : done + visual.tiles]
            with naming(visual.source):
                if isinstance(visual, Film):
                    self._tile_film(visual, own)
                elif (
                    is_plain(data := read_bytes(visual.source), visual.info) and self.defers_images
                ):
                    encoded.append(data)
                    lines.append((len(data), visual.tiles, *visual.tiling))
                    continue
                else:
                    _tile_image(decode_image(data, visual.info), visual.tiling, own)
            lines.append((0, visual.tiles, 0, 0, 0, 0))
            done += visual.tiles
        if not self.defers_images:
            return {"images": tiles}
        return {
            "images": tiles[:done],
            "encoded": np.frombuffer(b"".join(encoded), np.uint8),
            "visuals": np.array(lines, np.int64).reshape(-1, 6),
        }

    def _tile_film(self, film: Film, tiles: Pixels) -> None:
        """A tile for each frame, padded square with the mean colour."""
        config = self.layouts.config
        tiling = fit(film.info.height, film.info.width, 1, 1, config.image_size)
        frames = read_frames(
            film.source, film.info, np.array(film.frames), self._scaler, tiling[2:]
        )
        mean = [int(255 * channel) for channel in NORMALISATIONS[config.normalize_type][0]]
        for number, frame in enumerate(frames):
            _cut(frame, tiling, mean, tiles[number : number + 1])


def _tile_image(image: Pixels, tiling: Tiling, tiles: Pixels) -> None:
    size = tiles.shape[-1]
    if tiling.has_overview:
        cv2.split(resize_image(image, size, size), list(tiles[0]))
    fitted = resize_image(image, tiling.height, tiling.width)
    _cut(fitted, tiling, [0, 0, 0], tiles[tiling.has_overview :])


@usage.stage("transform")
def _cut(fitted: Pixels, tiling: Tiling, background: list[int], tiles: Pixels) -> None:
    """Centre the image on its canvas, and cut that row by row into [3,S,S] tiles."""
    size = tiles.shape[-1]
    top, left = tiling.corner(size)
    bottom, right = (
        tiling.rows * size - tiling.height - top,
        tiling.columns * size - tiling.width - left,
    )
    canvas = cv2.copyMakeBorder(
        fitted, top, bottom, left, right, cv2.BORDER_CONSTANT, value=background
    )
    for number, tile in enumerate(tiles):
        y, x = (size * place for place in divmod(number, tiling.columns))
        cv2.split(canvas[y : y + size, x : x + size], list(tile))
