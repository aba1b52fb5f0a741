"""Hashes that tell samples apart by what they hold."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_DEEPEST = 32


def as_array(tensor: torch.Tensor) -> Any:
    plain = tensor.detach().cpu()
    plain = plain.to_dense() if plain.layout != torch.strided and not plain.is_nested else plain
    return (plain.float() if plain.dtype == torch.bfloat16 else plain).numpy()


def content_hash(sample: Any) -> int:
    return _digest(map(_content, _leaves(sample)))


def label_hash(sample: Any) -> int:
    """Hash only a sample's single integers and strings, which augmentation mostly leaves alone."""
    return _digest(_content(leaf) for leaf in _leaves(sample) if _is_discrete(leaf))


def _digest(parts: Iterator[bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"\0".join(parts)) >> 1  # never negative, so never padding


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    if isinstance(value, Mapping):
        value = list(value.values())
    elif (
        hasattr(value, "__dict__")
        and not hasattr(value, "__array_interface__")
        and not hasattr(value, "shape")
    ):
        attributes = [item for name, item in vars(value).items() if not name.startswith("__")]
        value = attributes or repr(value)
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        for item in value:
            yield from _leaves(item, depth + 1)
    else:
        yield value


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        leaf = as_array(leaf)
    if hasattr(leaf, "__array_interface__") and (array := np.asarray(leaf)).dtype != object:
        return array.tobytes()
    return leaf if isinstance(leaf, bytes) else ascii(leaf).encode()


def _is_discrete(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() == 1 and not leaf.is_floating_point()
    return isinstance(leaf, numbers.Integral | str)
