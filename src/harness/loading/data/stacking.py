"""Stacking samples into the padded tensors of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from harness.loading.workload import Slots

if TYPE_CHECKING:
    import torch


def column(slots: Slots, name: str) -> list[torch.Tensor | None]:
    """Return the named array of each slot's only sample, or None where the slot is padding."""
    return [None if sample is None else sample[name] for (sample,) in slots]


def empty(shape: Sequence[int], dtype: str, device: torch.device) -> torch.Tensor:
    """Return an uninitialised tensor."""
    import torch  # not at the top: indexing should not wait for it

    if device.type == "cpu":  # NumPy asks for huge pages, which are far cheaper to fill
        return torch.from_numpy(np.empty(shape, dtype))
    return torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=device)


def stack(
    samples: Sequence[torch.Tensor | None], shape: Sequence[int], dtype: str, device: torch.device
) -> torch.Tensor:
    """Stack samples into a tensor of shape [samples, *shape].

    A sample that is short along its first axis is padded with zeros, and None is all zeros.
    """
    import torch

    batch = empty((len(samples), *shape), dtype, device)
    like = batch.shape[1:], batch.dtype, batch.device
    full = [s for s in samples if s is not None and (s.shape, s.dtype, s.device) == like]
    if full and len(full) == len(samples):
        return torch.stack(full, out=batch)
    for slot, sample in zip(batch, samples, strict=True):
        length = 0 if sample is None else len(sample)
        if sample is not None:
            slot[:length] = sample
        if length < len(slot):
            slot[length:] = 0
    return batch


def stack_ragged(
    samples: Sequence[torch.Tensor | None], tail: Sequence[int], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float samples of shape [n, *tail], padded to the longest, and their lengths."""
    import torch

    lengths = [0 if sample is None else len(sample) for sample in samples]
    batch = stack(samples, (max(lengths, default=0), *tail), "float32", device)
    return batch, torch.tensor(lengths, dtype=torch.int64, device=device)
