"""Telling which of a DataLoader's batches a wrapper has just passed on.

A wrapper may read ahead, skip or repeat batches, or cut them anew, so their order proves nothing.
The evidence is an array that both batches hold: the same object, or in an audit equal content.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from harness.adapters.batch_contents import arrays_in, count_samples
from harness.adapters.hashes import content_hash

T = TypeVar("T")

_MOST_WAITING = 256  # batches that a wrapper may read ahead
_MOST_PASSED = 4  # batches that are still recognised if it passes them on again


class _Part(NamedTuple):
    """One array of a batch, without keeping it alive."""

    reference: Callable[[], Any]
    content: int | None
    is_column: bool = False  # it has an entry for each sample, along its first or second axis


@dataclass(eq=False)
class _Known(Generic[T]):
    """A batch that may yet be passed on."""

    parts: list[_Part]
    length: int  # in samples
    has_arrays: bool
    label: T

    @property
    def is_gone(self) -> bool:
        return all(part.content is None and part.reference() is None for part in self.parts)

    def shared_with(self, identities: set[int], contents: set[int]) -> list[_Part]:
        return [
            part
            for part in self.parts
            if id(part.reference()) in identities or part.content in contents
        ]


class Provenance(Generic[T]):
    """Remembers inner batches, each under a label, and finds them again in outer ones.

    `may_hash` allows comparing content, which survives a copy to the GPU but takes time.
    """

    def __init__(self, may_hash: bool) -> None:
        self._may_hash = may_hash
        self._waiting: deque[_Known[T]] = deque(maxlen=_MOST_WAITING)  # any thread may add one
        self._passed: deque[_Known[T]] = deque(maxlen=_MOST_PASSED)

    def add(self, batch: Any, label: T, samples: int | None, by_content: bool) -> None:
        """Remember a batch, of so many samples if that is known."""
        hashes = by_content and self._may_hash
        arrays = arrays_in(batch)
        length = count_samples(batch) if samples is None else samples
        parts = [
            _Part(
                weakref.ref(array),
                content_hash(array) if hashes else None,
                not getattr(array, "is_nested", False) and length in array.shape[:2],
            )
            for array in arrays
        ]
        if not arrays:  # a list or a dict can't be referred to weakly
            parts = [_Part(lambda: batch, content_hash(batch) if hashes else None)]
        self._waiting.append(_Known(parts, length, bool(arrays), label))

    def find(self, batch: Any) -> list[T]:
        """Return the labels of the inner batches that this one is made of. There may be none."""
        arrays = arrays_in(batch) or [batch]
        identities = set(map(id, arrays)) - {id(None)}
        contents = set(map(content_hash, arrays)) if self._may_hash else set()
        while self._waiting and self._waiting[0].is_gone:
            self._waiting.popleft()
        waiting = list(self._waiting)

        found = _contained(waiting, identities, contents)
        if not found:
            found = _contained(list(self._passed)[::-1], identities, contents)[:1]
        if not found:
            found = _closest(waiting, batch, identities, contents)
        for known in found:
            if known in self._waiting:
                self._waiting.remove(known)
                self._passed.append(known)
        return [known.label for known in found]


def _contained(
    candidates: list[_Known[T]], identities: set[int], contents: set[int]
) -> list[_Known[T]]:
    """Return the candidates whose arrays are all in the outer batch. None is found twice."""
    found, claimed = [], set[int | None]()
    for known in candidates:
        if known.has_arrays and len(known.shared_with(identities, contents)) == len(known.parts):
            marks = {part.content or id(part.reference()) for part in known.parts}
            if not marks <= claimed:  # as it would be if a loader reused its buffers
                found.append(known)
                claimed |= marks
    return found


def _closest(
    candidates: list[_Known[T]], batch: Any, identities: set[int], contents: set[int]
) -> list[_Known[T]]:
    """Return the oldest batch that shares most, as when a wrapper changed only the pixels."""
    best, most = [], 0
    for known in candidates:
        shared = known.shared_with(identities, contents)
        if len(shared) > most and (
            any(part.is_column for part in shared) or known.length == count_samples(batch)
        ):
            best, most = [known], len(shared)
    return best
