"""Shared memory that carries arrays from a DataLoader's workers, and is used again and again.

Fresh shared memory for each chunk would cost a page fault for every 4 kB on both sides, and sending
its file descriptor takes longer than reading a raw clip. So a buffer is sent once. Its first byte
says whether it is in use: the worker sets that, and the receiver clears it when the last tensor
that shows the buffer is gone.
"""

import os
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_HEADER_BYTES = 64  # keeps the array aligned

_Key = tuple[int, int]  # a worker's number, and the number of one of its buffers
_receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()


class Receiver:
    """The loader's side, which keeps the workers' buffers mapped."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self.buffers: dict[_Key, torch.Tensor] = {}
        self.in_use: dict[_Key, int] = {}  # the bytes of each buffer that a tensor shows
        _receivers[self.name] = self


@dataclass
class _Buffer:
    number: int
    tensor: torch.Tensor
    bytes: NDArray[np.uint8]  # the same memory
    was_sent: bool = False


@dataclass
class _Message:
    """Becomes a tensor in the loader's process when it is unpickled there."""

    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self.arguments


class Sender:
    """A worker's side. For each chunk, call `lend` at most once, and then `send`."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver.name
        self._buffers: list[_Buffer] = []
        self._lent: _Buffer | None = None

    def lend(self, size: int) -> NDArray[np.uint8]:
        """Return memory to decode into. An array that starts there is sent without a copy."""
        self._lent = self._take(size)
        return self._lent.bytes[_HEADER_BYTES:][:size]

    def send(self, arrays: dict[str, NDArray[Any]], worker: int) -> dict[str, _Message]:
        messages = {}
        for name, array in arrays.items():
            buffer = self._lent
            start = buffer and buffer.bytes.ctypes.data + _HEADER_BYTES
            if buffer and array.ctypes.data == start and array.flags.c_contiguous:
                self._lent = None
            else:
                buffer = self._take(array.nbytes)
                np.ndarray(array.shape, array.dtype, buffer.bytes, _HEADER_BYTES)[...] = array
            new = None if buffer.was_sent else buffer.tensor
            key, buffer.was_sent = (worker, buffer.number), True
            messages[name] = _Message((self._receiver, key, new, array.shape, array.dtype.str))
        if self._lent:
            self._lent.bytes[0], self._lent = 0, None
        return messages

    def _take(self, size: int) -> _Buffer:
        """Return the smallest free buffer that is large enough, or else a new one."""
        size += _HEADER_BYTES
        free = sorted((b for b in self._buffers if not b.bytes[0]), key=lambda b: len(b.bytes))
        buffer = next((buffer for buffer in free if len(buffer.bytes) >= size), None)
        if buffer is None:
            tensor = torch.empty(size, dtype=torch.uint8).share_memory_()
            number = free[-1].number if free else len(self._buffers)  # it replaces a smaller one
            buffer = _Buffer(number, tensor, tensor.numpy())
            self._buffers[number : number + 1] = [buffer]
        buffer.bytes[0] = 1
        return buffer


def _receive(
    name: str, key: _Key, new: torch.Tensor | None, shape: tuple[int, ...], dtype: str
) -> torch.Tensor | None:
    receiver = _receivers.get(name)
    if receiver is None:  # the loader is gone, and nobody will look
        return None
    if new is not None:
        receiver.buffers[key] = new
    memory = receiver.buffers[key].numpy()
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, _HEADER_BYTES)
    receiver.in_use[key] = array.nbytes
    # The tensor's storage holds `array`, so this waits for every view of the tensor too.
    weakref.finalize(array, _release, receiver.in_use, key, memory, os.getpid())
    return torch.from_numpy(array)


def _release(in_use: dict[_Key, int], key: _Key, memory: NDArray[np.uint8], pid: int) -> None:
    if os.getpid() == pid:  # a forked process drops only its own copy of the tensor
        in_use.pop(key, None)
        memory[0] = 0
