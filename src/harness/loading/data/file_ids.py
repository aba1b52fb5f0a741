"""Finding the file that an id in a label list stands for.

An id is a file's path without its extension, and may leave out the leading folders. A clip that
was cut from a longer video is named ID_START_END, and a list may give these in three columns.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

from harness.storage.listing import file_key

Span = tuple[float, float]  # a clip's start and end

_CLIP = re.compile(r"(.+)_(\d+(?:\.\d+)?)_(\d+(?:\.\d+)?)", re.ASCII)


class FileIds:
    """Looks up files by id. `list_names` is called only once an id is looked up."""

    def __init__(self, list_names: Callable[[], Iterable[str]]) -> None:
        self._list_names = list_names
        self._by_depth: dict[int, dict[str, tuple[str, ...]]] = {}

    @cached_property
    def _keys(self) -> list[str]:
        return list(map(file_key, self._list_names()))

    @cached_property
    def _clip_ids(self) -> dict[str, list[tuple[Span, str]]]:
        """The span and the `_START_END` suffix of each clip, by the name before that suffix."""
        clips: dict[str, list[tuple[Span, str]]] = {}
        for stem in self._ids(1):
            if match := _CLIP.fullmatch(stem):
                span = float(match[2]), float(match[3])
                clips.setdefault(match[1], []).append((span, stem[match.end(1) :]))
        return clips

    def _ids(self, depth: int) -> dict[str, tuple[str, ...]]:
        """Return the files by the last `depth` parts of their paths. Two show an id is unclear."""
        if depth not in self._by_depth:
            ids = self._by_depth[depth] = {}
            for key in self._keys:
                tail = "/".join(key.rpartition(".")[0].split("/")[-depth:])
                ids[tail] = (*ids.get(tail, ())[:1], key)
        return self._by_depth[depth]

    def files(self, id_: str) -> tuple[str, ...]:
        """Return the `file_key` of the file with this id, or those of two if there are several."""
        return self._ids(id_.count("/") + 1).get(id_, ())

    def clips(self, id_: str, span: Span | None = None) -> tuple[str, ...]:
        """Return the files named ID_START_END: all of them, or those that have this span."""
        clips = self._clip_ids.get(id_.rpartition("/")[2], ())
        ends = [suffix for found, suffix in clips if span in (None, found)]
        return tuple(key for suffix in ends for key in self.files(id_ + suffix))

    def __contains__(self, id_: str) -> bool:
        return bool(self.files(key := file_key(id_)) or self.clips(key))
