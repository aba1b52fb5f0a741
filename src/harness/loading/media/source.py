"""Reading a media source: a file, a shard's member, an S3 object, or bytes in a row."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from harness.storage.location import Location
from harness.system import usage

Source: TypeAlias = Location | bytes


class MediaError(Exception):
    """A file can't be read. The message says why, and is worded to follow the file's name."""


def unreadable(error: OSError) -> MediaError:
    """Return the MediaError that stands for this OSError."""
    missing = isinstance(error, FileNotFoundError)
    return MediaError("is missing" if missing else f"can't be read ({error.strerror})")


@contextmanager
def _opening(path: Location) -> Iterator[None]:
    """Refuse a local path that is no regular file, and turn an OSError into a MediaError."""
    try:
        # A pipe or a device would never end. In S3, asking would cost a request.
        if isinstance(path, Path) and not path.is_file():
            raise FileNotFoundError
        yield
    except OSError as error:
        raise unreadable(error) from None


def require_file(path: Location) -> None:
    """Raise a MediaError if a local path is no regular file. An S3 path is not checked."""
    with _opening(path):
        pass


def open_source(source: Source) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    with _opening(source):
        file = source.open("rb")
        if isinstance(file, io.BufferedReader):
            file.peek(1)  # in S3, the first read tells whether it is there
        return file


def read_bytes(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    with _opening(source):
        if not isinstance(source, Path):
            return source.read_bytes()
        with usage.stage("read"):
            return source.read_bytes()
