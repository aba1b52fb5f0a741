"""Lets a reader decode straight into the memory that carries its block out of a worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod

import numpy as np
from numpy.typing import NDArray

Allocate = Callable[[int], NDArray[np.uint8]]  # returns so many bytes

_allocate: ContextVar[Allocate | None] = ContextVar("allocate", default=None)


def block_array(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return an uninitialised array for a block's pixels. Call it at most once for a chunk."""
    allocate = _allocate.get()
    return np.empty(shape, np.uint8) if allocate is None else allocate(prod(shape)).reshape(shape)


@contextmanager
def allocating(allocate: Allocate) -> Iterator[None]:
    """Have `block_array` take its memory from this function."""
    token = _allocate.set(allocate)
    try:
        yield
    finally:
        _allocate.reset(token)
