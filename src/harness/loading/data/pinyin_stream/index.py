"""Index a corpus: find each file's format and encoding from its first bytes or its footer.

The index also holds a hash of each file's content, from which the data's fingerprint is made.
"""

import hashlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
from numpy.typing import NDArray

from harness.loading.data.indexing import FileIndex, Row, index_schema, name_array
from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.config import EXTENSIONS, PinyinConfig
from harness.loading.data.pinyin_stream.files import (
    HEAD_BYTES,
    UNREADABLE_EXTENSIONS,
    candidate_names,
    is_packed_copy,
    is_table,
    looks_like_data,
    needs_unpacking,
    sample_corpus,
    unpack,
    unpacked_name,
)
from harness.loading.data.pinyin_stream.lines import (
    GZIP_MAGIC,
    DamageError,
    GzipPieces,
    LineError,
    NoFieldError,
    PlainPieces,
    choose_field,
    document_in,
    lines_of_piece,
    require_encoding,
)
from harness.loading.data.saved_dataset import is_saved_dataset, load_saved, local_split
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.listing import is_single_file, list_files
from harness.storage.location import Location
from harness.storage.parallel import STALL_S, in_parallel
from harness.storage.tables import cached_table
from harness.system.errors import InputError

_VERSION = 2
# A corpus up to this size is hashed whole. Of a larger one, only some blocks of each file are.
_MAX_HASHED_BYTES = 1 << 26
_BLOCK_BYTES = 1 << 15
_BLOCK_SPACING = 1 << 25
_MIN_BLOCKS, _MAX_BLOCKS = 3, 64
_SLOWEST_UNPACKED_BYTES_PER_S = 10**6
# Formats that we don't read, by their first bytes. With data.encoding, they would pass for text.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip",
    b"\xfd7zXZ\0": "an xz",
    b"BZh91AY&SY": "a bzip2",
    b"\x04\x22\x4d\x18": "an LZ4",
    b"ARROW1": "an Arrow",
    b"\xff\xff\xff\xff": "an Arrow",
}
# The index has a row for each file, or for each row group of a Parquet file. Its `kind` is "lines",
# "gzip", "parquet" or "saved". A bad file has an `error` instead. A zstd or CSV file is read
# from its `copy`, whose `size` and format the row gives.
_SCHEMA = pa.schema(
    dict.fromkeys(("path", "name", "copy"), pa.binary())  # not all names are UTF-8
    | dict.fromkeys(("kind", "encoding", "field", "content", "error"), pa.string())
    | dict.fromkeys(("size", "group", "first_row", "rows", "text_bytes", "files"), pa.int64())
    | {"is_json": pa.bool_()}
)
# It is assembled from two incremental indexes, which have one row for each file.
_KINDS = index_schema({"is_data": pa.bool_()})
_PROBES = index_schema({"parts": pa.list_(pa.struct(list(_SCHEMA))), "copy": pa.binary()})


class _File(NamedTuple):
    """A file of the corpus, or the folder of a saved dataset."""

    location: Location | hub.HubFile
    name: str  # relative, so that it is the same in a copy of the corpus
    version: tuple[int, int]  # its size, and a number that changes when it is written
    is_saved_dataset: bool = False
    is_named: bool = True  # by data.path or the hub, and not merely found in a folder
    plain_twin: Location | None = None  # the file beside it whose name lacks only .gz or .zst


def index_corpus(config: PinyinConfig, context: IndexContext) -> pa.Table:
    """Return the corpus's index, from the cache unless a file has changed or been repaired.

    Its `files` column holds the number of files before `data.limit`.
    """
    roots = _roots(config, context)
    settings = config.hub_config, config.text_field, config.encoding
    limit = (config.limit, context.seed) if config.limit else None
    name = digest([str(root) for root in roots], settings, limit)
    folder = context.cache_dir / "pinyin_stream"

    @cache  # a trusted cache entry needs no listing, and any other needs only one
    def indexed() -> tuple[list[_File], list[Row]]:
        listed = [file for root in roots for file in _list_root(root, config, context)]
        files = _data_files(listed, folder / f"kinds-v{_VERSION}-{name}.arrow", config, context)
        chosen = [files[n] for n in subset(len(files), config.limit, context.seed).tolist()]
        rows = _index_rows(chosen, folder / f"files-v{_VERSION}-{name}.arrow", config, context)
        return chosen, [row | {"files": len(files)} for row in rows]

    def version() -> str:
        files, rows = indexed()
        return digest([file.version for file in files], rows)

    def build() -> Iterator[pa.RecordBatch]:
        yield pa.RecordBatch.from_pylist(indexed()[1], _SCHEMA)

    entry = folder / f"index-v{_VERSION}-{name}.arrow"
    return cached_table(entry, _SCHEMA, version, build, context)


def _roots(config: PinyinConfig, context: IndexContext) -> list[Any]:
    """Return the files and folders to read, or the name of a hub dataset that is not downloaded."""
    name = config.hub_name
    if not name:
        return config.locations() or [sample_corpus(context)]
    folder = hub.downloaded_folder(name, config, context)
    if folder is None and context.scanning:
        folder = hub.download_files(name, config, context)
    return [folder or name]


def _list_root(root: Location | str, config: PinyinConfig, context: IndexContext) -> list[_File]:
    if isinstance(root, str):
        files = hub.hub_files(root, config.hub_config, context)
        named = zip(files, hub.short_names(files), strict=True)
        return [_File(file, name, (file.size, 0)) for file, name in named]
    if is_saved_dataset(root):
        folder = local_split(root, context)
        listing = list_files(folder, (".arrow",))
        sizes, times = zip(*map(listing.version, listing.names), strict=True)
        return [_File(folder, "", (sum(sizes), max(times)), is_saved_dataset=True)]
    listing = list_files(root, ("",))
    if is_single_file(root):
        return [_File(listing.root / name, name, listing.version(name)) for name in listing.names]
    names = candidate_names(listing)
    plain = {f"{name}{packing}": name for name in names for packing in (".gz", ".zst")}
    return [
        _File(
            listing.root / name,
            name,
            listing.version(name),
            is_named=False,
            plain_twin=listing.root / plain[name] if name in plain else None,
        )
        for name in names
    ]


def _data_files(
    files: list[_File], entry: Path, config: PinyinConfig, context: IndexContext
) -> list[_File]:
    """Return the files without those that turn out to be no data. Raise if none is left."""

    def classify(number: int) -> Row:
        location: Any = files[number].location
        is_data = looks_like_data(location, config)
        # An unreadable file counts as data, so that indexing reports it.
        return {"is_data": True, "error": "unreadable"} if is_data is None else {"is_data": is_data}

    found = np.flatnonzero([not file.is_named for file in files])
    kinds = FileIndex(
        entry, _KINDS, context, "Finding text", classify, lambda number: files[number].location
    ).update(
        name_array([str(file.location) for file in files]), [files[n].version for n in found], found
    )
    verdicts = zip(files, kinds["is_data"].to_pylist(), strict=True)
    if data := [file for file, is_data in verdicts if file.is_named or is_data]:
        return data
    raise InputError(
        f"data.path: {config.path} holds no corpus file, at any depth. Give the folder that holds "
        "the JSON Lines, text, CSV or Parquet files."
    )


def _index_rows(
    files: list[_File], entry: Path, config: PinyinConfig, context: IndexContext
) -> list[Row]:
    """Return each file's rows of the index, or one row that says why it is bad."""
    copies = entry.parent / "unpacked"
    repeats = _packed_copies(files)
    size = sum(file.version[0] for file in files if not file.is_saved_dataset)
    hash_whole = size <= _MAX_HASHED_BYTES
    packed_bytes = sum(
        file.version[0]
        for file in files
        if needs_unpacking(b"", file.name)
        and file not in repeats
        and not isinstance(file.location, hub.HubFile)  # the hub's are refused
        and not (copies / _copy_name(file, config)).exists()
    )
    if packed_bytes:
        context.progress.note(f"Unpacking {packed_bytes / 1e6:,.1f} MB into {copies}")
    # A file's name in the index includes all else that its rows depend on.
    names = [f"{file.location} {file.name} {hash_whole} {file in repeats}" for file in files]

    def read(number: int) -> Row:
        file = files[number]
        if file.plain_twin and file in repeats:
            return {"error": f"repeats the text of {file.plain_twin.name} (exclude this copy)"}
        return _probe_or_error(file, config, copies, hash_whole)

    probes = FileIndex(
        entry,
        _PROBES,
        context,
        "Indexing text",
        read,
        location=lambda number: files[number].location,
        is_incomplete=_lacks_copy,
        stall_s=STALL_S + packed_bytes / _SLOWEST_UNPACKED_BYTES_PER_S,
    ).update(name_array(names), [file.version for file in files])

    rows = []
    for file, probe in zip(files, probes.select(["parts", "error"]).to_pylist(), strict=True):
        common = {
            "path": str(file.location).encode(errors="surrogateescape"),
            "name": file.name.encode(errors="surrogateescape"),
            "size": file.version[0],
        }
        for part in probe["parts"] or [{"error": probe["error"]}]:
            rows.append(common | {key: value for key, value in part.items() if value is not None})
    return rows


def _packed_copies(files: list[_File]) -> set[_File]:
    """Return the compressed files that only repeat the plain file beside them.

    This depends on two files, so it is checked in every run and not kept in an index.
    """
    pairs: list[Any] = [file for file in files if file.plain_twin]
    verdicts = in_parallel(
        lambda file: is_packed_copy(file.location, file.plain_twin),
        pairs,
        lambda file: str(file.location),
    )
    return set(itertools.compress(pairs, verdicts))


def _lacks_copy(probes: pa.Table) -> NDArray[np.bool_]:
    """Return a mask of the files whose unpacked copies have been deleted."""
    copies = probes["copy"].to_pylist()
    return np.array([copy is not None and not os.path.exists(copy) for copy in copies], bool)


def _probe_or_error(file: _File, config: PinyinConfig, copies: Path, hash_whole: bool) -> Row:
    try:
        parts = _probe(file, config, copies, hash_whole)
        return {"parts": parts, "copy": parts[0].get("copy")}
    except OSError as error:
        why = f"can't be read ({error.strerror or error})"
    except (DamageError, LineError) as error:
        why = str(error)
    except (pa.ArrowException, ValueError, KeyError) as error:
        why = f"is damaged ({error})"
    return {"error": why}


def _probe(
    file: _File, config: PinyinConfig, copies: Path, hash_whole: bool
) -> list[dict[str, Any]]:
    if file.is_saved_dataset:
        return [_saved_row(str(file.location), config.text_field)]
    location: Any = file.location
    with location.open("rb") as opened:
        head = opened.read(HEAD_BYTES)
        _require_readable_format(head, file.name)
        if head.startswith(b"PAR1") or file.name.lower().endswith(".parquet"):
            rows = _row_groups(parquet.ParquetFile(opened), config.text_field)
        elif needs_unpacking(head, file.name):
            return [_unpacked_row(file, opened, config, copies, hash_whole)]
        else:
            is_gzip = head.startswith(GZIP_MAGIC)
            if is_gzip:
                head = next(GzipPieces(opened, HEAD_BYTES // 4).starting_at(0))[:HEAD_BYTES]
            text_format = _text_format(head, file.name, config.encoding, config.text_field)
            rows = [{"kind": "gzip" if is_gzip else "lines"} | text_format]
        content = _content_hash(opened, file.version[0], hash_whole)
    return [row | {"content": content} for row in rows]


def _require_readable_format(head: bytes, name: str) -> None:
    kinds = [kind for magic, kind in _OTHER_FORMATS.items() if head.startswith(magic)]
    kinds += [f"a {ending}" for ending in UNREADABLE_EXTENSIONS if name.lower().endswith(ending)]
    if kinds:
        raise LineError(f"is {kinds[0]} file, which can't be streamed (save it as JSON Lines)")


def _content_hash(file: BinaryIO, size: int, whole: bool) -> str:
    """Hash a file's size and bytes: all, or evenly spaced blocks from its start to its end."""
    count = min(max(size // _BLOCK_SPACING, _MIN_BLOCKS), _MAX_BLOCKS)
    offsets: Iterable[int] = range(0, size, _BLOCK_BYTES)
    if not whole and size > count * _BLOCK_BYTES:
        offsets = ((size - _BLOCK_BYTES) * number // (count - 1) for number in range(count))
    content = hashlib.sha256()
    for offset in offsets:
        file.seek(offset)
        block = file.read(_BLOCK_BYTES)
        if offset == 0 and block.startswith(GZIP_MAGIC):
            block = block[:4] + block[8:]  # without the time at which it was compressed
        content.update(block)
    return digest(size, content.hexdigest())


def _saved_row(folder: str, text_field: str | None) -> dict[str, Any]:
    """Describe a saved dataset. The files that `Dataset.map` leaves there are no part of it."""
    saved = load_saved(folder)
    field = choose_field(saved.column_names, text_field)
    sizes = {shard["filename"]: os.path.getsize(shard["filename"]) for shard in saved.cache_files}
    whole = sum(sizes.values()) <= _MAX_HASHED_BYTES
    hashes = []
    for path, size in sizes.items():
        with open(path, "rb") as shard:
            hashes.append(_content_hash(shard, size, whole))
    extent = {"first_row": 0, "rows": len(saved), "text_bytes": saved.data.column(field).nbytes}
    return {"kind": "saved", "field": field, "content": digest(hashes)} | extent


def _unpacked_row(
    file: _File, opened: BinaryIO, config: PinyinConfig, copies: Path, hash_whole: bool
) -> dict[str, Any]:
    """Unpack a zstd or CSV file unless that has been done, and describe its copy."""
    if isinstance(file.location, hub.HubFile):
        raise InputError(
            f"{file.location} is a zstd or CSV file, which can't be streamed from the hub. Run the "
            "same command once with task=scan to download it. data.limit takes fewer files."
        )
    copy = copies / _copy_name(file, config)
    if not copy.exists():
        unpack(opened, file.name, copy, config)
    size = copy.stat().st_size
    with copy.open("rb") as unpacked:
        head = unpacked.read(HEAD_BYTES)
        content = _content_hash(unpacked, size, hash_whole)
    encoding = "utf-8" if is_table(file.name) else config.encoding
    row = {"kind": "lines", "copy": os.fsencode(copy), "size": size, "content": content}
    return row | _text_format(head, unpacked_name(file.name), encoding, config.text_field)


def _copy_name(file: _File, config: PinyinConfig) -> str:
    return digest(_VERSION, str(file.location), file.version, (config.text_field, config.encoding))


def _row_groups(file: Any, text_field: str | None) -> list[dict[str, Any]]:
    """Describe each row group of a Parquet file. A file with none gets an empty one."""
    field = choose_field(file.schema_arrow.names, text_field)
    footer = file.metadata
    columns = [footer.schema.column(n).path for n in range(footer.num_columns)]
    if field not in columns:
        raise LineError(f"has no plain text in its column {field} (set data.text_field)")
    groups = []
    first_row = 0
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        text_bytes = group.column(columns.index(field)).total_uncompressed_size
        sizes = {"first_row": first_row, "rows": group.num_rows, "text_bytes": text_bytes}
        groups.append({"kind": "parquet", "field": field, "group": number} | sizes)
        first_row += group.num_rows
    return groups or [{"kind": "parquet", "group": 0, "first_row": 0, "rows": 0, "text_bytes": 0}]


def _text_format(
    head: bytes, name: str, configured: str | None, field: str | None
) -> dict[str, Any]:
    """Return a text file's encoding, and whether its lines are JSON."""
    encoding = require_encoding(head, configured)
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")[:1]
    name = name.lower().removesuffix(".gz")
    is_json = "json" in name.rpartition(".")[2] or (start == "{" and not name.endswith(EXTENSIONS))
    if is_json and start == "[" and name.endswith(".json"):
        raise LineError("holds a JSON array, which can't be streamed (save it as JSON Lines)")
    if is_json:
        _require_field(head, encoding, field)
    return {"encoding": encoding, "is_json": is_json}


def _require_field(head: bytes, encoding: str, field: str | None) -> None:
    """Raise if the first records all lack the field, to name the file once and not each line."""
    missing_field = None
    for line in lines_of_piece(PlainPieces(io.BytesIO(head), HEAD_BYTES), 0, encoding):
        try:
            if document_in(line, encoding, True, field):
                return
        except NoFieldError as error:
            missing_field = error
        except LineError:
            continue
    if missing_field:
        raise missing_field
