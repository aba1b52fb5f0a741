"""Finding a workload's files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from harness.contracts.errors import InputError


def require_path(path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        raise InputError(
            f"data.path: can't open {path}: {error.strerror}. Give the path of the "
            "data, or leave data.path out to use generated samples."
        ) from None


def list_files(path: Path, extensions: Collection[str]) -> tuple[Path, list[str]]:
    """A folder, and the sorted names under it of the files at or below `path`.

    Extensions match in any letter case. Hidden files and folders are passed over. Links are
    followed, and a broken one is listed so that it gets reported.
    """
    require_path(path)
    if path.is_file():
        return path.parent, [path.name]
    names = sorted(_walk(str(path), tuple(extensions)))
    if not names:
        raise InputError(
            f"data.path: {path} holds no {', '.join(extensions)} file, at any depth. "
            "Give the folder that holds the data."
        )
    return path, names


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
