"""Decode, resize and normalise a mix's images with DALI's operators, on the CPU or the GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.loading.data.stacking import empty
from harness.loading.data.zoe_mix.batch import normalise
from harness.loading.data.zoe_mix.config import NORMALISATIONS
from harness.loading.data.zoe_mix.reading import RowReader
from harness.loading.data.zoe_mix.tiling import Tiling
from harness.loading.workload import Reader, Tensors
from harness.system.notes import Notes


class ImageStage:
    """A `DaliStage` whose items are the plain JPEG and PNG images of the rows.

    The graph gives two outputs for an image: its overview, and the whole canvas that `finish`
    cuts into tiles.
    """

    def __init__(self, reader: RowReader, device: str) -> None:
        self.reader: Reader = replace(reader, defers_images=True)
        self._config = reader.layout_builder.config
        self._device = device
        decoder = "nvjpeg" if device == "gpu" else "dali"
        stages = "decode, resize and normalise JPEG and PNG images; transport the rest"
        self.notes = Notes({"decoder": f"{decoder}, pyav", "dali_stages": stages})

    def define(self, upto: str = "transform") -> tuple[Any, ...]:
        from nvidia.dali import fn, types

        size = self._config.image_size
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        fitted = fn.external_source(name="fitted", dtype=types.FLOAT, ndim=1)
        start = fn.external_source(name="start", dtype=types.INT32, ndim=1)
        shape = fn.external_source(name="shape", dtype=types.INT32, ndim=1)
        image = fn.decoders.image(encoded, device="mixed" if self._device == "gpu" else "cpu")
        if upto == "decode":
            return image, fitted, start, shape
        overview = fn.resize(image, size=[size, size], antialias=True)
        # A slice that starts outside the image pads it, which centres it on a black canvas.
        canvas = fn.slice(
            fn.resize(image, size=fitted, antialias=True),
            start=start,
            shape=shape,
            axes=[0, 1],
            out_of_bounds_policy="pad",
            fill_values=0,
        )
        mean, std = (255 * np.array(NORMALISATIONS[self._config.normalize_type])).tolist()
        return tuple(
            fn.crop_mirror_normalize(
                view, mean=mean, std=std, dtype=types.FLOAT, output_layout="CHW"
            )
            for view in (overview, canvas)
        )

    def items(self, sample: Tensors) -> list[dict[str, Any]]:
        """Return the graph's inputs for each image that the reader left encoded."""
        size = self._config.image_size
        items = []
        offset = 0
        for encoded_bytes, _, *geometry in sample["visuals"].tolist():
            if not encoded_bytes:
                continue
            tiling = Tiling(*geometry)
            items.append(
                {
                    "encoded": sample["encoded"].numpy()[offset : offset + encoded_bytes],
                    "fitted": np.array([tiling.height, tiling.width], np.float32),
                    "start": -np.array(tiling.corner(size), np.int32),
                    "shape": size * np.array([tiling.rows, tiling.columns], np.int32),
                }
            )
            offset += encoded_bytes
        return items

    def finish(self, sample: Tensors, outputs: Sequence[Sequence[torch.Tensor]]) -> Tensors:
        """Return the sample with all its tiles in order, whether DALI or the reader made them."""
        size = self._config.image_size
        visuals = sample["visuals"].tolist()
        counts = [count for _, count, *_ in visuals]
        reader_tiles = sample["images"]
        dali_images = iter(outputs)
        images = empty((sum(counts), 3, size, size), "float32", reader_tiles.device)
        for visual, out in zip(visuals, images.split(counts), strict=True):
            encoded_bytes, count, rows, columns, *_ = visual
            if encoded_bytes:
                overview, canvas = next(dali_images)
                grid = canvas.view(3, rows, size, columns, size).permute(1, 3, 0, 2, 4)
                overviews = count - rows * columns  # 0 or 1
                out[:overviews] = overview
                out[overviews:].view(rows, columns, 3, size, size).copy_(grid)
            else:
                normalise(reader_tiles[:count], self._config.normalize_type, out)
                reader_tiles = reader_tiles[count:]
        unchanged = {name: sample[name] for name in ("tokens", "audio", "audio_sizes")}
        return unchanged | {"images": images}
