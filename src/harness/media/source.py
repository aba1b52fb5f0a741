"""Where a piece of media comes from: a file, or bytes that a row holds."""

import io
from pathlib import Path
from typing import BinaryIO, TypeAlias

Source: TypeAlias = Path | bytes


class MediaError(Exception):
    """Why a file can't be read, worded to follow its name."""


def require_file(path: Path) -> None:
    try:
        found = path.is_file()  # a pipe or a device would never end
    except OSError as error:
        raise MediaError(f"can't be read ({error.strerror})") from None
    if not found:
        raise MediaError("is missing")


def open_source(source: Source) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    require_file(source)
    try:
        return source.open("rb")
    except OSError as error:
        raise MediaError(f"can't be read ({error.strerror})") from None
