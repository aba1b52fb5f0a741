"""Which files a pattern such as `train-{0000..0099}.tar` or `train-*.parquet` stands for."""

import glob
import math
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from harness.storage.s3_path import S3Path
from harness.system.errors import InputError

SHARD_EXTENSIONS = (".tar", ".zip", ".parquet")
COMPRESSED_TARS = (
    *(".tgz", ".tbz2", ".txz", ".tzst"),
    *(f".tar.{ending}" for ending in ("gz", "bz2", "xz", "zst", "zstd", "lz4", "lz", "z")),
)
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_MOST_EXPANDED = 1_000_000


def split_pattern(path: Path | S3Path) -> tuple[Path | S3Path, str] | None:
    """Return a pattern's folder and the rest of it, or None if `path` is no pattern.

    A name that exists is taken literally, whatever characters it holds.
    """
    parts: list[str] = []
    while _is_special(str(path)) and path != path.parent and not _exists(path):
        parts.insert(0, path.name)
        path = path.parent
    return (path, "/".join(parts)) if any(map(_is_special, parts)) else None


def _is_special(text: str) -> bool:
    return bool(_BRACES.search(text) or _WILDCARD.search(text))


def _exists(path: Path | S3Path) -> bool:
    try:
        return os.path.lexists(path) if isinstance(path, Path) else path.is_dir() or path.is_file()
    except OSError:
        return False


def expand(folder: Path | S3Path, pattern: str) -> dict[str, tuple[int, int] | None]:
    """Return the names that a pattern stands for, each with its version if a listing told it.

    A name that braces spell out is returned even if the file is missing, so that it gets reported.
    """
    spelled = list(_expand_braces(pattern))
    found: dict[str, tuple[int, int] | None] = {}
    listed: dict[str, tuple[int, int]] = {}
    if isinstance(folder, S3Path) and _WILDCARD.search(pattern):
        listed = dict(folder.walk())
    for each in spelled:
        if not _WILDCARD.search(each):
            found[each] = None
        elif isinstance(folder, S3Path):
            parts = each.split("/")
            found |= {name: listed[name] for name in listed if _matches(name.split("/"), parts)}
        else:
            names = glob.glob(each, root_dir=folder, recursive=True)
            found |= {name: None for name in names if not (folder / name).is_dir()}
    return found


def _matches(name: list[str], pattern: list[str]) -> bool:
    """Match a path as `glob` does: `*` stays within a folder, and `**` is any number of them."""
    if not name or not pattern:
        return not name and not any(part != "**" for part in pattern)
    if name[0].startswith(".") and not pattern[0].startswith("."):
        return False
    if pattern[0] == "**":
        return _matches(name, pattern[1:]) or _matches(name[1:], pattern)
    return fnmatchcase(name[0], pattern[0]) and _matches(name[1:], pattern[1:])


def _expand_braces(pattern: str) -> Iterator[str]:
    too_many = InputError(f"data.path: {pattern} names over {_MOST_EXPANDED:,} files. Use a *.")
    choices = []
    for number, piece in enumerate(_BRACES.split(pattern)):
        if number % 2 == 0 or "," in piece:
            choices.append(piece.split(",") if number % 2 else [piece])
            continue
        ends = piece.split("..")
        low, high = sorted(map(int, ends))
        if high - low >= _MOST_EXPANDED:
            raise too_many
        is_padded = any(len(end) > 1 and end[0] == "0" for end in ends)
        width = max(map(len, ends)) if is_padded else 0
        choices.append([str(value).zfill(width) for value in range(low, high + 1)])
    if math.prod(map(len, choices)) > _MOST_EXPANDED:
        raise too_many
    return map("".join, product(*choices))
