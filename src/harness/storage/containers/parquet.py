"""Finding the media and labels in a Parquet file, and reading them a row group at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from harness.storage.containers import shard as limits
from harness.storage.containers.shard import (
    Damaged,
    Extent,
    Scan,
    Shard,
    ShardFile,
    Wanted,
    label_text,
    member_name,
)
from harness.system.errors import InputError

_KEPT_FOOTERS = 256


@contextmanager
def _as_damage() -> Iterator[None]:
    """Turn pyarrow's errors into `Damaged`. Its OSErrors have no number, unlike a failed read's."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise Damaged(f"damaged Parquet: {' '.join(str(error).split())[:200]}") from None


@lru_cache(_KEPT_FOOTERS)
def _footer(shard: Shard) -> Any:
    return pq.read_metadata(ShardFile(shard, limits.MOST_DIRECTORY_BYTES))


def _read(shard: Shard, group: int, column: str, as_dictionary: bool = False) -> pa.ChunkedArray:
    """Return one column of a row group, after checking its declared size."""
    footer = _footer(shard)
    stored = footer.row_group(group)
    chunks = [stored.column(number) for number in range(stored.num_columns)]
    chunks = [each for each in chunks if f"{each.path_in_schema}.".startswith(f"{column}.")]
    _require_small(sum(each.total_uncompressed_size for each in chunks))
    if any(each.num_values > limits.MOST_MEMBERS for each in chunks):
        raise Damaged(f"its row group declares more than {limits.MOST_MEMBERS:,} values")
    # Arrow's thread pools don't survive a fork.
    file = pq.ParquetFile(
        ShardFile(shard, limits.MOST_UNPACKED_BYTES),
        metadata=footer,
        pre_buffer=False,
        read_dictionary=[column] if as_dictionary else None,
        page_checksum_verification=True,
    )
    table = file.read_row_group(group, [column], use_threads=False)
    while column not in table.column_names and pa.types.is_struct(table.schema[0].type):
        table = table.flatten()
    if len(table) != stored.num_rows:
        raise Damaged("its row group has fewer or more rows than it declares")
    return table.column(0)


def _require_small(size: int) -> None:
    if size > limits.MOST_UNPACKED_BYTES:
        raise Damaged(
            f"its row group unpacks to {size:,} bytes, and the limit is "
            f"{limits.MOST_UNPACKED_BYTES:,}; write the file with row_group_size=100"
        )


def read_group(shard: Shard, group: int, column: str) -> tuple[int, pa.ChunkedArray]:
    """Return the number of a row group's first row, and its media."""
    with _as_damage():
        first = sum(_footer(shard).row_group(number).num_rows for number in range(group))
        return first, _read(shard, group, column)


def scan_parquet(shard: Shard, wanted: Wanted) -> Scan:
    """Scan a Parquet file. One without media, such as the metadata beside a tar, has no members."""
    with _as_damage():
        footer = _footer(shard)
        schema = footer.schema.to_arrow_schema()
    counts = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
    if sum(counts) > limits.MOST_MEMBERS or min(counts, default=0) < 0:
        raise Damaged(f"it declares {sum(counts):,} rows; the limit is {limits.MOST_MEMBERS:,}")
    features = _features(schema)
    media = _media_column(shard, schema, features, wanted)
    if media is None:
        return Scan()
    label = _label_column(shard, schema, features, wanted)
    kind = schema.field(media).type
    is_struct = pa.types.is_struct(kind)
    has_paths = is_struct and kind.get_field_index("path") >= 0
    column = f"{media}.bytes" if is_struct else media
    scan = Scan(column=column, class_names=_class_names(features.get(label or "")))

    rows: list[tuple[Extent, Any, str | None]] = []
    first = 0
    for group, count in enumerate(counts):
        try:
            with _as_damage():
                sizes = _sizes(_read(shard, group, column, as_dictionary=True))
                paths = values = [None] * count
                if has_paths:
                    paths = _read(shard, group, f"{media}.path").to_pylist()
                if label:
                    values = _read(shard, group, label).to_pylist()
                # Hugging Face marks a row that has no class with -1.
                labels = [None if scan.class_names and v == -1 else label_text(v) for v in values]
            extents = (Extent(row, size, group=group) for row, size in enumerate(sizes, first))
            rows += zip(extents, paths, labels, strict=True)
        except Damaged as error:
            scan.bad[f"(row group {group})"] = f"can't be read ({error.strerror})"
        first += count

    names = [member_name(path) if isinstance(path, str) else None for _, path, _ in rows]
    are_distinct = len(set(names)) == len(names)
    for (at, _, text), path in zip(rows, names, strict=True):
        name = path if path and are_distinct else f"{at.offset:08}.bin"
        if at.size < 0:
            scan.bad[name] = f"has no bytes in column {media}; write the file with them embedded"
            continue
        scan.members[name] = at
        if text is not None:
            scan.labels[name] = text
    return scan


def _sizes(values: pa.ChunkedArray) -> list[int]:
    """Return each value's length, or -1. A dictionary is measured without being expanded."""
    sizes: list[int] = []
    for chunk in values.chunks:
        if pa.types.is_dictionary(chunk.type):
            lengths = pc.binary_length(chunk.dictionary).take(chunk.indices)
        else:
            lengths = pc.binary_length(chunk)
        sizes += lengths.fill_null(-1).to_pylist()
    _require_small(sum(sizes))
    return sizes


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return what Hugging Face's `datasets` recorded about each column."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return {}


def _class_names(feature: dict[str, Any] | None) -> list[str] | None:
    names = (feature or {}).get("names")
    return list(map(str, names)) if isinstance(names, list) else None


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _media_column(
    shard: Shard, schema: pa.Schema, features: dict[str, dict[str, Any]], wanted: Wanted
) -> str | None:
    found: list[str] = [field.name for field in schema if _holds_bytes(field.type)]
    if not found or wanted.column in found:
        return wanted.column if found else None
    if wanted.column is None:
        kind = "video" if ".mp4" in wanted.extensions else "image"
        usual = {kind, *(extension[1:] for extension in wanted.extensions)}
        named = [name for name in found if name.lower() in usual]
        typed = [name for name in found if features.get(name, {}).get("_type") == kind.title()]
        for candidates in (found, named, typed):
            if len(candidates) == 1:
                return candidates[0]
    raise InputError(
        f"{shard.location} has bytes in these columns: {', '.join(found)}. Set data.media_column "
        "to the one to read."
    )


def _label_column(
    shard: Shard, schema: pa.Schema, features: dict[str, dict[str, Any]], wanted: Wanted
) -> str | None:
    others: list[str] = [field.name for field in schema if not _holds_bytes(field.type)]
    if wanted.label in others:
        return wanted.label
    if wanted.label is None:
        classes = [name for name in others if _class_names(features.get(name))]
        if "label" in others:
            return "label"
        if len(classes) <= 1:
            return classes[0] if classes else None
        others = classes
    raise InputError(
        f"{shard.location} has no column {wanted.label or 'label'}. Set data.label_field to the "
        f"one that holds the labels: {', '.join(others) or 'it has no other'}."
    )
