"""Finding the members of a zip file, and unpacking one.

The index comes from the central directory alone. A member's data follows a local header of unknown
length, so that header is read with the data, and costs no request of its own.
"""

import stat
import struct
import zipfile
import zlib
from bisect import bisect_right
from functools import partial

from harness.storage.containers import shard as limits
from harness.storage.containers.shard import (
    Damaged,
    Extent,
    Scan,
    Shard,
    ShardFile,
    Wanted,
    holds_label,
    member_name,
    note_label,
)
from harness.system.errors import InputError

LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_HEADER = LOCAL_HEADER.size + 2 * 0xFFFF
_ENCRYPTED, _UTF8 = 0x1, 0x800


def scan_zip(shard: Shard, wanted: Wanted) -> Scan:
    """Scan a zip file. Of members that share a name the last counts, as when unpacking."""
    try:
        with zipfile.ZipFile(ShardFile(shard, limits.MOST_DIRECTORY_BYTES)) as archive:
            infos, directory = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile hides a failed read
            raise error.__context__ from None
        raise Damaged(f"it is cut short, split or no zip file: {error}") from None
    infos.sort(key=lambda info: info.header_offset)
    starts = [*(info.header_offset for info in infos), directory]
    file = ShardFile(shard, limits.MOST_UNPACKED_BYTES, reads_ahead=True)
    scan = Scan()
    labels: dict[str, str | Damaged] = {}

    def read(info: zipfile.ZipInfo, at: Extent) -> bytes:
        if fault := _fault(info, at):
            raise Damaged(f"it {fault}")
        return unpack(file.read_at(at.offset, at.span), at)

    names = [(member_name(_stored_name(info)), info.is_dir()) for info in infos]
    scan.note_empty_folders(
        (name for name, is_folder in names if name and is_folder),
        (name for name, is_folder in names if name and not is_folder),
    )
    for info, (name, is_folder) in zip(infos, names, strict=True):
        if is_folder or not name:
            continue
        if not (name.lower().endswith(wanted.extensions) or holds_label(name, wanted)):
            continue
        if info.flag_bits & _ENCRYPTED:
            raise InputError(
                f"data.path: {shard.location} is encrypted. Unpack it with its password, and use "
                "the folder, or pack it again without a password."
            )
        following = starts[min(bisect_right(starts, info.header_offset), len(infos))]
        room = min(following, shard.size) - info.header_offset
        span = min(room, info.compress_size + _LONGEST_HEADER)
        at = Extent(info.header_offset, info.file_size, span, info.compress_type, info.CRC)
        if holds_label(name, wanted):
            note_label(labels, name, max(at.size, span), partial(read, info, at), wanted.label)
        elif fault := _fault(info, at):
            scan.bad[name] = fault
        else:
            scan.members[name] = at
    scan.label_members(labels, shard, wanted)
    return scan


def _stored_name(info: zipfile.ZipInfo) -> str:
    """Return a member's name. Many tools write UTF-8 without setting the flag for it."""
    try:
        return info.filename if info.flag_bits & _UTF8 else info.filename.encode("cp437").decode()
    except UnicodeError:
        return info.filename


def _fault(info: zipfile.ZipInfo, at: Extent) -> str | None:
    """Return why a member can't be read, if its entry in the directory shows that."""
    is_stored = at.method == zipfile.ZIP_STORED
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a link; pack the file itself, without zip's --symlinks"
    if not is_stored and at.method != zipfile.ZIP_DEFLATED:
        return f"is compressed by method {at.method}, not stored or deflated; pack it with zip -0"
    if (
        at.offset < 0
        or LOCAL_HEADER.size + (at.size if is_stored else info.compress_size) > at.span
    ):
        return "declares more bytes than its shard holds for it"
    if not is_stored and at.size > limits.MOST_UNPACKED_BYTES:
        return (
            f"would unpack to {at.size:,} bytes, and the limit is "
            f"{limits.MOST_UNPACKED_BYTES:,}; pack it with zip -0"
        )
    return None


def header_length(raw: bytes) -> int:
    """Return the length of the local header that these bytes start with."""
    if len(raw) < LOCAL_HEADER.size or not raw.startswith(b"PK\3\4"):
        raise Damaged("its header in the zip file is damaged")
    return LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(raw)[1:])


def unpack(raw: bytes, at: Extent) -> bytes:
    """Return a member's checked content, given its span. It never unpacks more than is declared."""
    start = header_length(raw)
    if at.method == zipfile.ZIP_STORED:
        data = raw[start : start + at.size]
    else:
        try:
            data = zlib.decompressobj(-15).decompress(memoryview(raw)[start:], at.size + 1)
        except zlib.error:
            raise Damaged("its compressed data is damaged") from None
    if len(data) != at.size or zlib.crc32(data) != at.crc:
        raise Damaged("its size or checksum is not what the zip file declares")
    return data
