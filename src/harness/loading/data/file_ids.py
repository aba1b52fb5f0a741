"""Finding the file that an id in a label list stands for.

An id is a file's path without its extension, and may leave out the leading folders. A clip that
was cut from a longer video is named ID_START_END, and a list may give these in three columns.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Literal

from harness.storage.location import file_key

Span = tuple[float, float]  # a clip's start and end
# A file goes by its whole name, by a clip's ID, or by that ID together with its span.
_Kind = Literal["whole", "clip", "span"]

_CLIP = re.compile(r"(.+)_(\d+(?:\.\d+)?)_(\d+(?:\.\d+)?)\.\w+", re.ASCII)


class _Lookup:
    """Files by some key. Of several files with one key two are kept, to show that it is unclear."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        # Plain strings take less memory than a list for each key, and no garbage collection.
        self._first: dict[str, str] = {}
        self._other: dict[str, str] = {}
        for key, file in pairs:
            (self._other if key in self._first else self._first)[key] = file

    def __getitem__(self, key: str) -> tuple[str, ...]:
        if (file := self._first.get(key)) is None:
            return ()
        return (file, self._other[key]) if key in self._other else (file,)


class FileIds:
    """Looks up files by id. `list_names` is called only once an id is looked up."""

    def __init__(self, list_names: Callable[[], Iterable[str]]) -> None:
        self._list_names = list_names
        self._lookups: dict[tuple[str, int], _Lookup] = {}

    def __contains__(self, id_: str) -> bool:
        key = file_key(id_)
        return bool(self._files("whole", key) or self._files("clip", key))

    def find(self, ids: Sequence[str], spans: Iterable[Span | None]) -> Iterator[tuple[str, ...]]:
        """Yield the `file_key` of the file that each id fits, or those of two if several do."""
        has_whole = cache(lambda: any(self._files("whole", id_) for id_ in ids))
        for id_, span in zip(ids, spans, strict=True):
            if span:
                clips = self._files("clip", id_)
                if len(clips) > 1 or (clips and _span(clips[0]) != span):
                    clips = self._files("span", f"{id_} {span}")
                yield clips or self._files("whole", id_)
            else:
                # Where some ids are whole names, `7_1_2` is more likely another id than a clip.
                yield self._files("whole" if has_whole() else "clip", id_)

    @cached_property
    def _keys(self) -> list[str]:
        return list(map(file_key, self._list_names()))

    def _files(self, kind: _Kind, id_: str) -> tuple[str, ...]:
        which = kind, id_.count("/")
        if which not in self._lookups:
            self._lookups[which] = _Lookup(self._ids(*which))
        return self._lookups[which][id_]

    def _ids(self, kind: _Kind, folders: int) -> Iterator[tuple[str, str]]:
        """Yield each file's id, with so many of its folders, and the file."""
        for key in self._keys:
            tail = "/".join(key.split("/")[-1 - folders :]) if folders else key.rpartition("/")[2]
            if kind == "whole":
                yield tail.rpartition(".")[0], key
            elif match := _CLIP.fullmatch(tail):
                yield match[1] if kind == "clip" else f"{match[1]} {_span(tail)}", key


def _span(name: str) -> Span:
    _, start, end = name.rpartition(".")[0].rsplit("_", 2)
    return float(start), float(end)
