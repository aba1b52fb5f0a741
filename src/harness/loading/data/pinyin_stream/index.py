"""Index a corpus: find each file's format and encoding from its first bytes or its footer."""

import io
import itertools
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as parquet

from harness.loading.data.parallel import STALL_S, in_parallel
from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.config import EXTENSIONS, UNPACKED_EXTENSIONS, PinyinConfig
from harness.loading.data.pinyin_stream.lines import (
    LineError,
    NoFieldError,
    choose_field,
    document_in,
    lines_of_piece,
    require_encoding,
)
from harness.loading.data.pinyin_stream.pieces import (
    GZIP_MAGIC,
    DamageError,
    GzipPieces,
    PlainPieces,
)
from harness.loading.data.pinyin_stream.samples import sample_corpus
from harness.loading.data.pinyin_stream.unpacking import (
    is_table,
    needs_unpacking,
    unpack,
    unpacked_name,
)
from harness.loading.data.saved_dataset import is_saved_dataset, load_saved, local_split
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.listing import list_files
from harness.storage.location import Location
from harness.storage.tables import cached_table
from harness.system.errors import InputError
from harness.system.progress import tracked

_VERSION = 1
_HEAD_BYTES = 1 << 16
_UNRELATED_STEMS = ("readme", "license", "licence", "dataset_info", "dataset_infos")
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
    | dict.fromkeys(("kind", "encoding", "field", "error"), pa.string())
    | dict.fromkeys(("size", "group", "first_row", "rows", "text_bytes", "files"), pa.int64())
    | {"is_json": pa.bool_()}
)


class _File(NamedTuple):
    """A file of the corpus, or the folder of a saved dataset."""

    location: Location | hub.HubFile
    name: str  # relative, so that it is the same in a copy of the corpus
    version: tuple[int, int]  # its size, and a number that changes when it is written
    is_saved_dataset: bool = False


def index_corpus(config: PinyinConfig, context: IndexContext) -> pa.Table:
    """Return the corpus's index, from the cache unless a file has changed or been repaired.

    Its `files` column holds the number of files before `data.limit`.
    """
    roots = _roots(config, context)
    settings = config.hub_config, config.text_field, config.encoding
    limit = (config.limit, context.seed) if config.limit else None
    name = digest([str(root) for root in roots], settings, limit)
    copies = context.cache_dir / "pinyin_stream" / "unpacked"

    @cache  # a trusted cache entry needs no listing, and any other needs only one
    def all_files() -> list[_File]:
        return [file for root in roots for file in _list_root(root, config, context)]

    def build() -> Iterator[pa.RecordBatch]:
        available = len(all_files())
        files = [all_files()[n] for n in subset(available, config.limit, context.seed).tolist()]
        packed = [file.version[0] for file in files if needs_unpacking(b"", file.name)]
        if packed and not isinstance(roots[0], str):  # the hub's are refused
            context.progress.note(f"Unpacking {sum(packed) / 1e6:,.1f} MB into {copies}")
        probed = in_parallel(
            lambda file: _index_rows(file, config, copies),
            files,
            lambda file: str(file.location),
            near=roots[0],
            stall_s=STALL_S + sum(packed) / _SLOWEST_UNPACKED_BYTES_PER_S,
        )
        rows = itertools.chain(*tracked(probed, len(files), "Indexing text", context.progress))
        yield pa.RecordBatch.from_pylist([row | {"files": available} for row in rows], _SCHEMA)

    def is_outdated(table: pa.Table) -> bool:
        """Look for deleted copies, and try the bad files again: a mount may have been fixed."""
        if not all(map(os.path.exists, table["copy"].drop_null().to_pylist())):
            return True
        bad = set(map(os.fsdecode, table.filter(table["error"].is_valid())["path"].to_pylist()))
        files = (file for file in all_files() if str(file.location) in bad)
        return any("error" not in _index_rows(file, config, copies)[0] for file in files)

    return cached_table(
        context.cache_dir / "pinyin_stream" / f"index-v{_VERSION}-{name}.arrow",
        _SCHEMA,
        lambda: digest([(str(file.location), file.version) for file in all_files()]),
        build,
        context,
        is_outdated,
    )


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
    listing = list_files(root, EXTENSIONS + UNPACKED_EXTENSIONS)
    related = [n for n in listing.names if PurePosixPath(n).stem.lower() not in _UNRELATED_STEMS]
    names = related or listing.names
    names = [name for name in names if name.lower().endswith(EXTENSIONS)] or names
    return [_File(listing.root / name, name, listing.version(name)) for name in names]


def _index_rows(file: _File, config: PinyinConfig, copies: Path) -> list[dict[str, Any]]:
    """Return the file's rows of the index, or one row that says why it is bad."""
    common = {
        "path": str(file.location).encode(errors="surrogateescape"),
        "name": file.name.encode(errors="surrogateescape"),
        "size": file.version[0],
    }
    try:
        return [common | row for row in _probe(file, config, copies)]
    except OSError as error:
        why = f"can't be read ({error.strerror or error})"
    except (DamageError, LineError) as error:
        why = str(error)
    except (pa.ArrowException, ValueError, KeyError) as error:
        why = f"is damaged ({error})"
    return [common | {"error": why.encode(errors="replace").decode()}]


def _probe(file: _File, config: PinyinConfig, copies: Path) -> list[dict[str, Any]]:
    if file.is_saved_dataset:
        saved = load_saved(str(file.location))
        field = choose_field(saved.column_names, config.text_field)
        sizes = {"first_row": 0, "rows": len(saved), "text_bytes": saved.data.column(field).nbytes}
        return [{"kind": "saved", "field": field} | sizes]
    with file.location.open("rb") as opened:
        head = opened.read(_HEAD_BYTES)
        if head.startswith(b"PAR1") or file.name.lower().endswith(".parquet"):
            return _row_groups(parquet.ParquetFile(opened), config.text_field)
        if needs_unpacking(head, file.name):
            return [_unpacked_row(file, opened, config, copies)]
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise LineError(f"is {kind} file, which can't be streamed (save it as JSON Lines)")
        is_gzip = head.startswith(GZIP_MAGIC)
        if is_gzip:
            head = next(GzipPieces(opened, _HEAD_BYTES // 4).starting_at(0))[:_HEAD_BYTES]
    return [
        {"kind": "gzip" if is_gzip else "lines"}
        | _text_format(head, file.name, config.encoding, config.text_field)
    ]


def _unpacked_row(
    file: _File, opened: BinaryIO, config: PinyinConfig, copies: Path
) -> dict[str, Any]:
    """Unpack a zstd or CSV file unless that has been done, and describe its copy."""
    if isinstance(file.location, hub.HubFile):
        raise InputError(
            f"{file.location} is a zstd or CSV file, which can't be streamed from the hub. Run the "
            "same command once with task=scan to download it. data.limit takes fewer files."
        )
    copy = copies / digest(str(file.location), file.version, config.text_field, config.encoding)
    if not copy.exists():
        unpack(opened, file.name, copy, config)
    with copy.open("rb") as unpacked:
        head = unpacked.read(_HEAD_BYTES)
    encoding = "utf-8" if is_table(file.name) else config.encoding
    row = {"kind": "lines", "copy": os.fsencode(copy), "size": copy.stat().st_size}
    return row | _text_format(head, unpacked_name(file.name), encoding, config.text_field)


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
    for line in lines_of_piece(PlainPieces(io.BytesIO(head), _HEAD_BYTES), 0, encoding):
        try:
            if document_in(line, encoding, True, field):
                return
        except NoFieldError as error:
            missing_field = error
        except LineError:
            continue
    if missing_field:
        raise missing_field
