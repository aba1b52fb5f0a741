"""Rows into a batch: sequences with their labels and masks, normalised tiles, and waveforms."""

from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from harness.loading.data.stacking import column, empty, stack, stack_ragged
from harness.loading.data.zoe_mix.config import NORMALISATIONS, ZoeMixConfig
from harness.loading.data.zoe_mix.layout import AUDIO_SLOT, LABELLED, SHRUNK, TILE_START
from harness.loading.plan import Shape
from harness.loading.workload import Counters, Slots, Tensors
from harness.system.errors import InputError

IGNORED = -100


def collate(
    slots: Slots, shape: Shape | None, config: ZoeMixConfig, device: torch.device
) -> tuple[Tensors, Counters]:
    rows = [row for slot in slots for row in slot if row is not None]
    arrays, counters = _sequences(slots, config)
    sizes = [size for row in rows for size in row["audio_sizes"].tolist()]
    arrays["audio_slots"] = np.array([count for _, count in sizes], np.int64)
    batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    owners = batch.pop("owners")
    if config.causal_mask:
        batch["causal_mask"] = _causal_mask(owners, config.reset_attention_mask)

    waves = [w for row in rows for w in row["audio"].split(row["audio_sizes"][:, 0].tolist())]
    batch["audio"], batch["audio_lengths"] = stack_ragged(waves, (), device)
    tiles = [] if shape else [row["images"] for row in rows]
    size = config.image_size
    batch["images"] = empty((sum(map(len, tiles)), 3, size, size), "float32", device)
    for own, out in zip(tiles, batch["images"].split(list(map(len, tiles))), strict=True):
        normalise(own, config.normalize_type, out)
    if shape:
        clips = column(slots, "video")
        batch["video"] = stack(clips, (*shape, 3), "uint8", device)
        counters["cost"] = len(rows) * shape[0] * shape[1] * shape[2] or counters["cost"]
    return batch, counters


def normalise(tiles: torch.Tensor, kind: str, out: torch.Tensor) -> None:
    """uint8 [n,3,S,S] into float32. Tiles that DALI has normalised are only copied."""
    if tiles.dtype != torch.uint8:
        out.copy_(tiles)
        return
    for channel, (mean, std) in enumerate(zip(*NORMALISATIONS[kind], strict=True)):
        if out.is_cuda:
            out[:, channel] = tiles[:, channel] * (1 / (255 * std)) - mean / std
            continue
        # A look-up writes each float once.
        table = ((np.arange(256) / 255 - mean) / std).astype(np.float32)
        for plane, result in zip(tiles.numpy()[:, channel], out.numpy()[:, channel], strict=True):
            cv2.LUT(plane, table, result)


def _sequences(slots: Slots, config: ZoeMixConfig) -> tuple[dict[str, NDArray[Any]], Counters]:
    lengths = np.array([[0 if row is None else len(row["tokens"]) for row in s] for s in slots])
    bounds = np.pad(lengths.cumsum(axis=1), ((0, 0), (1, 0)))
    longest = int(bounds[:, -1].max())
    if longest > config.max_length:
        raise InputError(
            "A packed sequence overflows, so images, videos or audio have changed since their rows "
            "were measured. Delete zoe_mix/lengths-* in cache_dir to measure them again."
        )
    shape = len(slots), max(1, longest) if config.variable_length else config.max_length
    ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED)
    flags, owners = np.zeros(shape, np.int8), np.zeros(shape, np.int32)
    for number, slot in enumerate(slots):
        for place, row in enumerate(slot):
            if row is None:
                continue
            first, end = bounds[number, place : place + 2]
            own_ids, own_flags = row["tokens"].numpy().T
            ids[number, first:end], flags[number, first:end] = own_ids, own_flags
            # Shifted within the row: its last token must not predict the next row's first.
            shift = int(config.shift_token)
            labels[number, first : end - shift] = np.where(own_flags & LABELLED, own_ids, IGNORED)[
                shift:
            ]
            owners[number, first:end] = place + 1
            if config.position_ids:
                positions[number, first:end] = (
                    np.arange(first, end) - first * config.reset_position_ids
                )

    used = flags[:, :longest]
    arrays = {
        "input_ids": ids,
        "labels": labels,
        "attention_mask": owners > 0,
        "image_positions": np.ascontiguousarray(np.argwhere(used & TILE_START)),
        "audio_positions": np.ascontiguousarray(np.argwhere(used & AUDIO_SLOT)),
        "owners": owners if config.causal_mask else owners[:0],
    }
    if config.position_ids:
        arrays["position_ids"] = positions
    if config.loss_mask:
        arrays["loss_mask"] = labels != IGNORED
    if config.cu_seqlens:
        arrays["cu_seqlens"] = bounds.astype(np.int32)
    tokens, shrunk = int(lengths.sum()), int(np.count_nonzero(used & SHRUNK))
    counters = dict.fromkeys(("cost", "tokens", "filled"), tokens)
    return arrays, counters | {"positions": ids.size, "shrunk_rows": shrunk}


def _causal_mask(owners: torch.Tensor, within_rows: bool) -> torch.Tensor:
    """[B,L,L]: true where the first position may attend to the second."""
    real = owners > 0
    seen = (
        owners[:, :, None] == owners[:, None, :]
        if within_rows
        else real[:, :, None].repeat(1, 1, real.shape[1])
    )
    return seen.logical_and_(real[:, None, :]).tril_()
