"""Finding the members of a tar file, and the places where it is damaged."""

import math
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO, NoReturn, cast

from harness.storage.containers import shard as limits
from harness.storage.containers.shard import (
    Damaged,
    Extent,
    Scan,
    Shard,
    ShardFile,
    Wanted,
    holds_label,
    label_key,
    member_name,
    note_label,
)
from harness.system.errors import InputError

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"LZIP")
_LONGEST_RECORD = 1 << 20  # tar pads an archive to whole records, whose size `-b` sets
_MOST_LINKS = 8  # in a chain


def refuse_compressed(path: object) -> NoReturn:
    raise InputError(
        f"data.path: {path} is a compressed tar, which can't be read at random. Decompress it to "
        "a plain .tar (with gunzip, unxz, bunzip2 or unzstd); pictures and videos hardly grow."
    )


def scan_tar(shard: Shard, wanted: Wanted) -> Scan:
    """Scan a tar file. Of members that share a name the last counts, as when unpacking."""
    file = ShardFile(shard, limits.MOST_HEADER_BYTES, reads_ahead=True)
    head = file.read_at(0, tarfile.BLOCKSIZE)
    if head.startswith(_COMPRESSED) and head[257:262] != b"ustar":
        refuse_compressed(shard.location)
    scan = Scan()
    files: dict[str, Extent] = {}
    folders: list[str] = []
    links: dict[str, str] = {}
    labels: dict[str, str | Damaged] = {}

    def read_label(name: str, at: Extent) -> None:
        note_label(labels, name, at.size, lambda: file.read_at(at.offset, at.size), wanted.label)

    for count, (folder, info) in enumerate(_headers(file, 0, "", scan.bad)):
        if count >= limits.MOST_MEMBERS:
            raise Damaged(f"it has more than {limits.MOST_MEMBERS:,} members; split it")
        name = member_name(folder + info.name)
        if name and info.isdir():
            folders.append(name)
        if name is None or info.isdir():
            continue
        files.pop(name, None)
        links.pop(name, None)
        target = posixpath.normpath(folder + info.linkname.lstrip("/")) if info.islnk() else ""
        if info.islnk() and target in files:
            files[name] = files[target]
        elif info.islnk():
            links[name] = target
        elif info.issym():
            beside = posixpath.join(posixpath.dirname(name), info.linkname)
            links[name] = posixpath.normpath(beside)
        elif info.isreg() and not info.issparse():
            files[name] = Extent(info.offset_data, info.size, info.size)
        elif info.issparse() and name.lower().endswith(wanted.extensions):
            scan.bad[name] = "is a sparse member; pack it again without tar's --sparse"
        if name in files and holds_label(name, wanted):
            read_label(name, files[name])

    for name, target in links.items():
        for _ in range(_MOST_LINKS):
            target = links.get(target, target)
        if target in files:
            files[name] = files[target]
            if holds_label(name, wanted):
                read_label(name, files[name])
        elif name.lower().endswith(wanted.extensions):
            scan.bad[name] = "is a link to a file that is not in the shard; pack it with tar -h"
    scan.members = {n: at for n, at in files.items() if n.lower().endswith(wanted.extensions)}
    scan.note_empty_folders(folders, [*files, *scan.bad])
    scan.label_members(labels, shard, wanted)
    record = next((at for name, at in files.items() if name.lower().endswith(".json")), None)
    if record and not labels and record.size <= limits.MOST_HEADER_BYTES:
        scan.unused_label = label_key(file.read_at(record.offset, record.size))
    return scan


def _headers(
    file: ShardFile, start: int, folder: str, bad: dict[str, str]
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield each whole member from `start` to `file.end` with its folder, and add damage to `bad`.

    tarfile takes a damaged header for the end of the archive, or with `ignore_zeros` goes on to the
    next good one. It reports neither, so what lies between the members is checked here. A tar in
    the tar, as in ImageNet's training set, counts as a folder.
    """
    end, expected = file.end, start

    def lose(reason: str) -> None:
        bad[f"{folder}(from byte {expected})" if expected else ""] = reason

    def is_padding(stop: int) -> bool:
        """Say whether only an end marker follows. More zeros than that were once members."""
        length, total = stop - expected, stop - start
        record = max(tarfile.RECORDSIZE, math.gcd(total, _LONGEST_RECORD))
        is_short = tarfile.BLOCKSIZE <= length < record + 2 * tarfile.BLOCKSIZE
        return is_short and not file.read_at(expected, length).strip(b"\0")

    try:
        file.seek(start)
        archive = tarfile.TarFile(
            fileobj=cast(IO[bytes], file), ignore_zeros=True, encoding="utf-8"
        )
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if info.size < 0 or archive.offset <= info.offset:
                raise Damaged("a member has a negative size")
            # Archives that were joined with `cat` have padding between them, up to a whole record.
            is_joined = (info.offset - start) % tarfile.RECORDSIZE == 0
            is_global = file.read_at(expected + 156, 1) == tarfile.XGLTYPE
            if info.offset > expected and not (
                is_global or (is_joined and is_padding(info.offset))
            ):
                skipped = f"{folder}(from byte {expected})"
                bad[skipped] = f"is damaged up to byte {info.offset}, so members there are lost"
            is_nested = not folder and info.isreg() and info.name.lower().endswith(".tar")
            if is_nested and (name := member_name(info.name)):
                file.end = min(end, info.offset_data + info.size)
                yield from _headers(file, info.offset_data, f"{name[:-4]}/", bad)
                file.end = end
            elif archive.offset <= end:
                yield folder, info
            if archive.offset > end:
                bad[f"{folder}(from byte {info.offset})"] = (
                    f"is cut short in {info.name}, which is lost with all members after it; "
                    "copy the shard again"
                )
                return
            expected = archive.offset
    except (tarfile.TarError, Damaged, ValueError, IndexError, RecursionError) as error:
        lose(f"can't be read as a tar ({getattr(error, 'strerror', error)})")
    else:
        if not is_padding(end):
            lose("is cut short or damaged: the tar has no proper end; copy the shard again")
