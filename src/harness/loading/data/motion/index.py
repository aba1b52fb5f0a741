"""The cached index of motion records: the files that each names, and what its motion holds."""

import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from harness.loading.data.motion.config import MotionConfig
from harness.loading.data.motion.tensors import FEATURES, finite_float32, load_matrix
from harness.loading.data.parallel import in_parallel
from harness.loading.media.source import MediaError
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.listing import file_version
from harness.storage.location import Location, locate
from harness.storage.s3_client import Access
from harness.storage.tables import cached_table
from harness.storage.text import read_json_array
from harness.system.errors import InputError
from harness.system.progress import tracked

BLANK_FRAMES = 100  # for a test record with no motion
FILE_COLUMNS = ("motion", "reference", "embedding")
_VERSION = 3
# A record with an `error` is no sample. One whose motion has a `flaw`, such as NaN, is never
# delivered either, but it keeps its id, so that the ids of the others don't depend on it.
_TEXTS = (*FILE_COLUMNS, "caption", "global_id", "error", "flaw")
_SCHEMA = pa.schema(
    dict.fromkeys(("file", "row", "frames", "width", "records"), pa.int32())
    | dict.fromkeys(_TEXTS, pa.string())
    | {"content": pa.uint64()}  # a hash of the record and its motion; null if that can't be read
)
_CAPTION_KEYS = ("caption", "prompt", "text", "short_annot")
_EMBEDDING_ENDINGS = ("emb_path", "embed_path", "embedding_path", "prompt_emb")


def index_motions(
    paths: Sequence[Location], config: MotionConfig, context: IndexContext
) -> pa.Table:
    """Return a row for each record that `data.limit` picks.

    The `records` column holds how many there were to pick from.
    """
    subset_key = None if config.limit is None else (config.limit, context.seed)
    name = digest([str(path.resolve()) for path in paths], config.split, subset_key)

    @cache
    def chosen() -> list[dict[str, Any]]:
        records = [
            {"file": file, "row": row} | _parse_record(record, path, config)
            for file, path in enumerate(paths)
            for row, record in enumerate(read_json_array(path))
        ]
        kept = subset(len(records), config.limit, context.seed).tolist()
        return [records[number] | {"records": len(records)} for number in kept]

    def version() -> str:
        names = (record.get("motion") for record in chosen())
        motions = [locate(name, config.access) for name in names if name]
        return digest(chosen(), list(in_parallel(file_version, motions, str, near=paths[0])))

    def build() -> Iterator[pa.RecordBatch]:
        rows = in_parallel(
            partial(_with_motion, config.access),
            chosen(),
            lambda record: str(record.get("motion")),
            near=paths[0],
        )
        measured = tracked(rows, len(chosen()), "Indexing motions", context.progress)
        yield pa.RecordBatch.from_pylist(_of_one_width(list(measured)), _SCHEMA)

    def is_outdated(table: pa.Table) -> bool:
        """Try the bad motions again, since a repair may change neither size nor time."""
        is_bad = table["error"].is_valid().to_numpy() | table["flaw"].is_valid().to_numpy()
        bad = [row for row in table.filter(is_bad).to_pylist() if row["motion"]]
        retried = in_parallel(
            lambda row: _with_motion(config.access, row)["content"] != row["content"],
            bad,
            lambda row: str(row["motion"]),
            near=paths[0],
        )
        return any(retried)

    entry = context.cache_dir / "motion" / f"index-v{_VERSION}-{name}.arrow"
    return cached_table(entry, _SCHEMA, version, build, context, is_outdated)


def _parse_record(record: Any, path: Location, config: MotionConfig) -> dict[str, str | None]:
    """Return the index's columns for one JSON record, or only an `error` if it is unusable."""
    split = config.split
    if not isinstance(record, dict):
        return {"error": "is not a JSON object"}
    texts = {
        key.strip().lower(): str(value).encode(errors="replace").decode()
        for key, value in record.items()
        if isinstance(value, str | int) and value != ""
    }
    embedding_keys = [key for key in texts if key.endswith(_EMBEDDING_ENDINGS)]
    embedding = texts.get("prompt_emb_path") or next(map(texts.get, embedding_keys), None)
    is_test = {"prompt", "global_id"} <= texts.keys()
    if split == "train" and is_test:
        raise InputError(
            f"{path} holds test records (`prompt`, `global_id`), which must not be trained on. "
            "Read it with data.split=test."
        )
    if split == "test" and not is_test:
        return {"error": "lacks the `prompt` and `global_id` of a test record"}
    if split == "train" and not (embedding and "motion_path" in texts):
        keys = ", ".join(texts)[:200]
        return {"error": f"needs `motion_path` and `prompt_emb_path`, but has: {keys}"}
    if "prompt_emb_path" not in texts and len({texts[key] for key in embedding_keys}) > 1:
        keys = ", ".join(embedding_keys)[:200]
        return {"error": f"names several embeddings: {keys} (call the prompt's `prompt_emb_path`)"}

    def full_path(name: str | None) -> str | None:
        return None if name is None else str(locate(name, config.access, path.parent))

    return {
        "motion": full_path(texts.get("motion_path")),
        "reference": full_path(texts.get("ref_motion_path")),
        "embedding": full_path(embedding),
        "caption": next((texts[key] for key in _CAPTION_KEYS if key in texts), None),
        "global_id": texts.get("global_id"),
    }


def _with_motion(access: Access, record: dict[str, Any]) -> dict[str, Any]:
    """Return the record with its motion's shape, its `content`, and any `error` or `flaw`."""
    if not record.get("motion"):
        return record | {"frames": BLANK_FRAMES, "content": _content_hash(record)}
    try:
        motion = load_matrix(locate(record["motion"], access), None)
    except MediaError as error:
        return record | {"frames": 0, "content": None, "error": f"{record['motion']} {error}"}
    content = _content_hash(record, motion.shape, zlib.crc32(np.ascontiguousarray(motion).data))
    record = record | {"frames": len(motion), "width": motion.shape[1], "content": content}
    try:
        finite_float32(motion)
    except MediaError as error:
        record["flaw"] = f"{record['motion']} {error}"
    return record


def _content_hash(record: dict[str, Any], *motion: object) -> int:
    """Hash a record without its files' folders, so that a copy of the data has the same hash."""
    names = [posixpath.basename(record.get(key) or "") for key in FILE_COLUMNS]
    return int(digest(names, record.get("caption"), record.get("global_id"), motion), 16)


def _of_one_width(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn the motions that lack the commonest width into bad records."""
    counts = Counter(record["width"] for record in records if "width" in record)
    usual = max(counts, key=lambda width: (counts[width], width == FEATURES), default=None)
    for record in records:
        if record.get("width", usual) != usual:
            shape = [record["frames"], record.pop("width")]
            record["error"] = (
                f"{record['motion']} has the shape {shape}, where [n, {usual}] is needed"
            )
    return records
