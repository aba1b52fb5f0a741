"""Collate rows into a batch of token sequences, labels, masks, image tiles and waveforms.

`ImageStage` lets DALI's operators decode, resize and normalise the images, on the CPU or the GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from harness.loading.data.stacking import column, empty, stack, stack_ragged
from harness.loading.data.zoe_mix.config import NORMALISATIONS, ZoeMixConfig
from harness.loading.data.zoe_mix.layout import AUDIO_SLOT, LABELLED, SHRUNK, TILE_START, Tiling
from harness.loading.data.zoe_mix.reading import RowReader
from harness.loading.plan import IGNORE_INDEX, Shape
from harness.loading.workload import Counters, Reader, Slots, Tensors
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.resources import require_memory


def collate(
    slots: Slots, shape: Shape | None, config: ZoeMixConfig, device: torch.device
) -> tuple[Tensors, Counters]:
    """Return a batch with one sequence for each slot, and the batch's counters.

    `shape` is the batch's bucket, if it has one. Its pixels are then in `video`, not `images`.
    """
    rows = [row for slot in slots for row in slot if row is not None]
    arrays, counters = _sequences(slots, config)
    audio_slots = [count for row in rows for _, count in row["audio_sizes"].tolist()]
    arrays["audio_slots"] = np.array(audio_slots, np.int64)
    batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    if config.causal_mask:
        batch["causal_mask"] = _causal_mask(batch.pop("row_numbers"), config.reset_attention_mask)

    waveforms: list[torch.Tensor] = []
    for row in rows:
        waveforms += row["audio"].split(row["audio_sizes"][:, 0].tolist())
    batch["audio"], batch["audio_lengths"] = stack_ragged(waveforms, (), device)

    row_tiles = [] if shape else [row["images"] for row in rows]
    counts = [len(tiles) for tiles in row_tiles]
    size = config.image_size
    batch["images"] = empty((sum(counts), 3, size, size), "float32", device)
    for tiles, out in zip(row_tiles, batch["images"].split(counts), strict=True):
        normalise(tiles, config.normalize_type, out)

    if shape:
        batch["video"] = stack(column(slots, "video"), (*shape, 3), "uint8", device)
        pixels = len(rows) * math.prod(shape)
        if pixels:  # a batch of text alone keeps its cost in tokens
            counters["cost"] = pixels
    return batch, counters


def normalise(tiles: torch.Tensor, kind: str, out: torch.Tensor) -> None:
    """Normalise uint8 tiles [n,3,S,S] into the float32 `out`.

    Tiles that DALI has already normalised are only copied.
    """
    if tiles.dtype != torch.uint8:
        out.copy_(tiles)
        return
    for channel, (mean, std) in enumerate(zip(*NORMALISATIONS[kind], strict=True)):
        if not out.is_cpu:
            out[:, channel] = tiles[:, channel] * (1 / (255 * std)) - mean / std
            continue
        # A look-up table is faster than arithmetic here, because it writes each float once.
        table = ((np.arange(256) / 255 - mean) / std).astype(np.float32)
        for plane, result in zip(tiles.numpy()[:, channel], out.numpy()[:, channel], strict=True):
            cv2.LUT(plane, table, result)


def _sequences(slots: Slots, config: ZoeMixConfig) -> tuple[dict[str, NDArray[Any]], Counters]:
    """Join each slot's rows into one padded sequence, and return the arrays that describe it."""
    lengths = np.array([[_token_count(row) for row in slot] for slot in slots])
    bounds = np.pad(lengths.cumsum(axis=1), ((0, 0), (1, 0)))
    longest = int(bounds[:, -1].max())
    if longest > config.max_length:
        raise InputError(
            "A packed sequence overflows, so images, videos or audio have changed since their rows "
            "were measured. Delete zoe_mix/lengths-* in cache_dir to measure them again."
        )
    width = max(1, longest) if config.variable_length else config.max_length
    shape = len(slots), width
    ids = np.zeros(shape, np.int64)
    flags = np.zeros(shape, np.int8)
    labels = np.full(shape, IGNORE_INDEX)
    positions = np.zeros(shape, np.int64)
    row_numbers = np.zeros(shape, np.int32)  # each token's row in its sequence, from 1; 0 pads
    shift = int(config.shift_token)
    for sequence, slot in enumerate(slots):
        for number, row in enumerate(slot):
            if row is None:
                continue
            start, end = bounds[sequence, number : number + 2]
            row_ids, row_flags = row["tokens"].numpy().T
            ids[sequence, start:end] = row_ids
            flags[sequence, start:end] = row_flags
            row_numbers[sequence, start:end] = number + 1
            # Labels shift within the row: its last token must not predict the next row's first.
            row_labels = np.where(row_flags & LABELLED, row_ids, IGNORE_INDEX)
            labels[sequence, start : end - shift] = row_labels[shift:]
            if config.position_ids:
                origin = start if config.reset_position_ids else 0
                positions[sequence, start:end] = np.arange(start, end) - origin

    used_flags = flags[:, :longest]
    arrays = {
        "input_ids": ids,
        "labels": labels,
        "attention_mask": row_numbers > 0,
        "image_positions": np.ascontiguousarray(np.argwhere(used_flags & TILE_START)),
        "audio_positions": np.ascontiguousarray(np.argwhere(used_flags & AUDIO_SLOT)),
    }
    if config.causal_mask:  # the mask is large, so `collate` builds it on the device from these
        arrays["row_numbers"] = row_numbers
    if config.position_ids:
        arrays["position_ids"] = positions
    if config.loss_mask:
        arrays["loss_mask"] = labels != IGNORE_INDEX
    if config.cu_seqlens:
        arrays["cu_seqlens"] = bounds.astype(np.int32)
    tokens = int(lengths.sum())
    counters = {
        "cost": tokens,
        "tokens": tokens,
        "filled": tokens,
        "positions": ids.size,
        "shrunk_rows": int(np.count_nonzero(used_flags & SHRUNK)),
    }
    return arrays, counters


def _token_count(row: Tensors | None) -> int:
    return 0 if row is None else len(row["tokens"])


def _causal_mask(row_numbers: torch.Tensor, within_rows: bool) -> torch.Tensor:
    """Return a [B,L,L] mask that is true where the first position may attend to the second."""
    sequences, length = row_numbers.shape
    needed, what = sequences * length**2, f"data.causal_mask, for {sequences} × {length:,} tokens,"
    remedy = "Lower data.max_length or batch_size, or use data.cu_seqlens=true in its place."
    if not row_numbers.is_cuda:
        require_memory(needed, what, remedy)
    elif needed > torch.cuda.get_device_properties(row_numbers.device).total_memory:
        raise InputError(f"{what} is larger than the GPU's memory. {remedy}")
    is_token = row_numbers > 0
    if within_rows:
        allowed = row_numbers[:, :, None] == row_numbers[:, None, :]
    else:
        allowed = is_token[:, :, None].repeat(1, 1, is_token.shape[1])
    return allowed.logical_and_(is_token[:, None, :]).tril_()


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
