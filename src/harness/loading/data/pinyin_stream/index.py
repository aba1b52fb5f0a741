"""What each file of a corpus is, from its first bytes or its footer."""

import io
import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as parquet

from harness.loading.data.parallel import in_parallel
from harness.loading.data.pinyin_stream import hub
from harness.loading.data.pinyin_stream.chunks import (
    GZIP_MAGIC,
    DamageError,
    GzipChunks,
    PlainChunks,
)
from harness.loading.data.pinyin_stream.config import EXTENSIONS, PinyinConfig
from harness.loading.data.pinyin_stream.encoding import tell_encoding
from harness.loading.data.pinyin_stream.lines import (
    LineError,
    NoFieldError,
    choose_field,
    document_in,
    owned_lines,
)
from harness.loading.data.pinyin_stream.samples import sample_corpus
from harness.loading.data.saved_dataset import is_saved_dataset, load_saved, local_split
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import digest, is_whole
from harness.storage.listing import list_files
from harness.storage.location import Location
from harness.storage.tables import cached_table
from harness.system.progress import tracked

_VERSION = 1
_HEAD_BYTES = 1 << 16
_UNRELATED = ("readme", "license", "licence", "dataset_info", "dataset_infos")
# A row for each file, or for each row group of a Parquet file.
_SCHEMA = pa.schema(
    dict.fromkeys(("path", "name"), pa.binary())  # not all names are UTF-8
    | dict.fromkeys(("kind", "encoding", "field", "error"), pa.string())
    | dict.fromkeys(("size", "group", "first_row", "rows", "text_bytes", "files"), pa.int64())
    | {"is_json": pa.bool_()}
)


class _File(NamedTuple):
    location: Location | hub.HubFile
    name: str  # the same in a copy of the corpus
    version: tuple[int, int]
    saved: bool = False


def index_corpus(config: PinyinConfig, context: IndexContext) -> pa.Table:
    """`files` is how many there are before `data.limit`."""
    places = _places(config, context)
    settings = config.hub_config, config.text_field, config.encoding
    name = digest(list(map(str, places)), settings, config.limit and (config.limit, context.seed))

    @cache
    def listed() -> list[_File]:
        return [file for place in places for file in _files(place, config, context)]

    def build() -> Iterator[pa.RecordBatch]:
        files = [listed()[n] for n in subset(len(listed()), config.limit, context.seed).tolist()]
        probed = in_parallel(
            lambda file: _rows(file, config), files, lambda f: str(f.location), near=places[0]
        )
        rows = itertools.chain(*tracked(probed, len(files), "Indexing text", context.progress))
        yield pa.RecordBatch.from_pylist([row | {"files": len(listed())} for row in rows], _SCHEMA)

    return cached_table(
        context.cache_dir / "pinyin_stream" / f"index-v{_VERSION}-{name}.arrow",
        _SCHEMA,
        lambda: digest([(str(file.location), file.version) for file in listed()]),
        build,
        context,
        outdated=lambda table: table["error"].null_count < len(table),
    )


def _places(config: PinyinConfig, context: IndexContext) -> list[Any]:
    if not (name := config.hub_name):
        return config.locations() or [sample_corpus(context)]
    if context.scanning:
        return [hub.download_all(name, config.hub_config, context)]
    copy = hub.copy_of(name, config.hub_config, context)
    return [copy if is_whole(copy) else name]


def _files(place: Location | str, config: PinyinConfig, context: IndexContext) -> list[_File]:
    if isinstance(place, str):
        files = hub.hub_files(place, config.hub_config, context)
        return [
            _File(f, n, (f.size, 0)) for f, n in zip(files, hub.short_names(files), strict=True)
        ]
    if is_saved_dataset(place):
        folder = local_split(place, context)
        listing = list_files(folder, (".arrow",))
        sizes, times = zip(*map(listing.version, listing.names), strict=True)
        return [_File(folder, "", (sum(sizes), max(times)), saved=True)]
    listing = list_files(place, EXTENSIONS)
    related = [n for n in listing.names if PurePosixPath(n).stem.lower() not in _UNRELATED]
    return [_File(listing.root / n, n, listing.version(n)) for n in related or listing.names]


def _rows(file: _File, config: PinyinConfig) -> list[dict[str, Any]]:
    common = {
        "path": str(file.location).encode(errors="surrogateescape"),
        "name": file.name.encode(errors="surrogateescape"),
        "size": file.version[0],
    }
    try:
        return [common | row for row in _probe(file, config)]
    except OSError as error:
        why = f"can't be read ({error.strerror or error})"
    except (DamageError, LineError) as error:
        why = str(error)
    except (pa.ArrowException, ValueError, KeyError) as error:
        why = f"is damaged ({error})"
    return [common | {"error": why.encode(errors="replace").decode()}]


def _probe(file: _File, config: PinyinConfig) -> list[dict[str, Any]]:
    if file.saved:
        saved = load_saved(str(file.location))
        field = choose_field(saved.column_names, config.text_field)
        sizes = {"first_row": 0, "rows": len(saved), "text_bytes": saved.data[field].nbytes}
        return [{"kind": "saved", "field": field} | sizes]
    with file.location.open("rb") as opened:
        head = opened.read(_HEAD_BYTES)
        if head.startswith(b"PAR1") or file.name.lower().endswith(".parquet"):
            return _row_groups(parquet.ParquetFile(opened), config.text_field)
        zipped = head.startswith(GZIP_MAGIC)
        if zipped:
            head = next(GzipChunks(opened, _HEAD_BYTES // 4).starting_at(0))[:_HEAD_BYTES]
    return [{"kind": "gzip" if zipped else "lines"} | _text_format(head, file.name, config)]


def _row_groups(file: Any, configured: str | None) -> list[dict[str, Any]]:
    field, footer = choose_field(file.schema_arrow.names, configured), file.metadata
    columns = [footer.schema.column(n).path for n in range(footer.num_columns)]
    if field not in columns:
        raise LineError(f"has no plain text in its column {field} (set data.text_field)")
    groups, first_row = [], 0
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        text_bytes = group.column(columns.index(field)).total_uncompressed_size
        own = {"first_row": first_row, "rows": group.num_rows, "text_bytes": text_bytes}
        groups.append({"kind": "parquet", "field": field, "group": number} | own)
        first_row += group.num_rows
    return groups or [{"kind": "parquet", "group": 0, "first_row": 0, "rows": 0, "text_bytes": 0}]


def _text_format(head: bytes, name: str, config: PinyinConfig) -> dict[str, Any]:
    if (encoding := tell_encoding(head, config.encoding)) is None:
        raise LineError(
            "is in an encoding that can't be told: not UTF-8, UTF-16 or GB18030 (set data.encoding)"
        )
    start = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n")[:1]
    name = name.lower().removesuffix(".gz")
    is_json = "json" in name.rpartition(".")[2] or (start == "{" and not name.endswith(EXTENSIONS))
    if is_json and start == "[" and name.endswith(".json"):
        raise LineError("holds a JSON array, which can't be streamed (save it as JSON Lines)")
    if is_json:
        _require_field(head, encoding, config.text_field)
    return {"encoding": encoding, "is_json": is_json}


def _require_field(head: bytes, encoding: str, field: str | None) -> None:
    """If its first records all lack the field, the file is named once, and not line by line."""
    lacking = None
    for line in owned_lines(PlainChunks(io.BytesIO(head), _HEAD_BYTES), 0, encoding):
        try:
            if document_in(line, encoding, True, field):
                return
        except NoFieldError as error:
            lacking = error
        except LineError:
            continue
    if lacking:
        raise lacking
