"""Decoding, resizing and normalising images with DALI's operators, on the CPU or the GPU."""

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
    """An item is one image. Its outputs are the overview and the whole canvas, which we cut."""

    def __init__(self, reader: RowReader, device: str) -> None:
        self.reader: Reader = replace(reader, defers_images=True)
        self._config, self._device = reader.layouts.config, device
        decoder = "nvjpeg" if device == "gpu" else "dali"
        stages = "decode, resize and normalise JPEG and PNG images; transport the rest"
        self.notes = Notes({"decoder": f"{decoder}, pyav", "dali_stages": stages})

    def define(self, upto: str = "transform") -> tuple[Any, ...]:
        from nvidia.dali import fn, types

        size = self._config.image_size
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1)
        fitted = fn.external_source(name="fitted", dtype=types.FLOAT, ndim=1)
        start, shape = (
            fn.external_source(name=n, dtype=types.INT32, ndim=1) for n in ("start", "shape")
        )
        image = fn.decoders.image(encoded, device="mixed" if self._device == "gpu" else "cpu")
        if upto == "decode":
            return image, fitted, start, shape
        overview = fn.resize(image, size=[size, size], antialias=True)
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
        size, items, end = self._config.image_size, [], 0
        for length, _, *grid in sample["visuals"].tolist():
            if length:
                tiling = Tiling(*grid)
                items.append(
                    {
                        "encoded": sample["encoded"].numpy()[end : (end := end + length)],
                        "fitted": np.array([tiling.height, tiling.width], np.float32),
                        "start": -np.array(tiling.corner(size), np.int32),
                        "shape": size * np.array([tiling.rows, tiling.columns], np.int32),
                    }
                )
        return items

    def finish(self, sample: Tensors, outputs: Sequence[Sequence[torch.Tensor]]) -> Tensors:
        size, visuals, ready = self._config.image_size, sample["visuals"].tolist(), sample["images"]
        counts = [tiles for _, tiles, *_ in visuals]
        images = empty((sum(counts), 3, size, size), "float32", ready.device)
        decoded = iter(outputs)
        for (length, tiles, rows, columns, *_), out in zip(
            visuals, images.split(counts), strict=True
        ):
            if not length:
                normalise(ready[:tiles], self._config.normalize_type, out)
                ready = ready[tiles:]
                continue
            overview, canvas = next(decoded)
            grid = canvas.view(3, rows, size, columns, size).permute(1, 3, 0, 2, 4)
            out[: tiles - rows * columns] = overview
            out[tiles - rows * columns :].view(rows, columns, 3, size, size).copy_(grid)
        return {name: sample[name] for name in ("tokens", "audio", "audio_sizes")} | {
            "images": images
        }
