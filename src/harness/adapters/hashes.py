"""Hashes that tell samples apart by what they hold."""

import io
import numbers
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image, ImageFile

from harness.loading.batch_tree import leaves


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


def _leaves(sample: Any) -> Iterator[Any]:
    for _, leaf in leaves(sample):
        if isinstance(leaf, torch.Tensor) and leaf.is_nested:
            yield from leaf.unbind()
        else:
            yield leaf


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        leaf = as_array(leaf)
    elif isinstance(leaf, ImageFile.ImageFile) and _is_lazy(leaf):
        return _pixels_of_lazy(leaf)
    if hasattr(type(leaf), "__array_interface__") and (array := np.asarray(leaf)).dtype != object:
        return array.tobytes()
    return leaf if isinstance(leaf, bytes) else ascii(leaf).encode()


def _is_lazy(image: Any) -> bool:
    pixels = vars(image).get("_im", vars(image).get("im"))  # its name depends on Pillow's version
    return pixels is None or bool(image.tile)


def _pixels_of_lazy(image: Any) -> bytes:
    """Decode a copy of the image's file. Loading the image itself would disable its `draft`."""
    content = ascii((image.filename, image.size)).encode()
    # The file may be closed or damaged, and that is for the user's code to find.
    with suppress(AttributeError, OSError, ValueError):
        position = image.fp.tell()
        image.fp.seek(0)
        content = image.fp.read()
        image.fp.seek(position)
        with Image.open(io.BytesIO(content)) as twin:
            twin.seek(image.tell())
            return np.asarray(twin).tobytes()
    return content


def _is_discrete(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() == 1 and not leaf.is_floating_point()
    return isinstance(leaf, numbers.Integral | str)
