"""Finding a workload's files."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from harness.storage.location import Location, require_path
from harness.storage.s3_path import S3Path
from harness.system.errors import InputError


class Listing(NamedTuple):
    root: Location
    names: list[str]  # sorted, from the root on
    known: Mapping[str, tuple[int, int]]  # S3 tells each version while it lists

    def version(self, name: str) -> tuple[int, int]:
        if isinstance(self.root, Path):
            return file_version(f"{self.root}/{name}")  # several times faster than with Path
        return self.known.get(name) or file_version(self.root / name)


def file_version(path: str | Location) -> tuple[int, int]:
    """Its size, and a number that changes when it does."""
    try:
        status = path.stat() if isinstance(path, S3Path) else os.stat(path)
    except OSError:
        return 0, 0  # reading it will say why
    return status.st_size, status.st_mtime_ns


def list_files(path: Location, extensions: Collection[str]) -> Listing:
    """The files at or below `path`.

    Extensions match in any letter case. Hidden files and folders are passed over. Links are
    followed, and a broken one is listed so that it gets reported.
    """
    require_path(path)
    if is_single_file(path):
        return Listing(path.parent, [path.name], {})
    endings, known = tuple(extensions), {}
    if isinstance(path, S3Path):
        known = {
            name: version
            for name, version in path.walk()
            if name.lower().endswith(endings) and "/." not in f"/{name}"
        }
    names = sorted(known if isinstance(path, S3Path) else _walk(str(path), endings))
    if not names:
        raise InputError(
            f"data.path: {path} holds no {', '.join(extensions)} file, at any depth. "
            "Give the folder that holds the data."
        )
    return Listing(path, names, known)


def data_root(path: Location) -> Location:
    """Return the folder that file names start from: `path`, or its parent if it is one file."""
    return path.parent if is_single_file(path) else path


def is_single_file(path: Location) -> bool:
    """In S3 a name can be both an object and a prefix. It is then taken for the folder."""
    try:
        return not path.is_dir()
    except PermissionError:  # these credentials may read, but not list
        return True


def _walk(root: str, extensions: tuple[str, ...]) -> Iterator[str]:
    pending, seen = [(root, "")], set()
    while pending:
        folder, prefix = pending.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
        except OSError as error:
            raise InputError(
                f"data.path: can't list {folder}: {error.strerror}. Make it a readable folder."
            ) from None
        subfolders = []
        for entry in entries:
            if entry.is_dir():
                # ext4 keeps a lost+found that only root may read at the top of each volume.
                if entry.name != "lost+found":
                    subfolders.append((entry.path, f"{prefix}{entry.name}/"))
            elif entry.name.lower().endswith(extensions) and (
                entry.is_file() or not os.path.exists(entry.path)
            ):
                yield prefix + entry.name
        pending += sorted(subfolders, reverse=True)
