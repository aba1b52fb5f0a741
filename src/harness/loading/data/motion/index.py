"""The files of a motion dataset: loading its tensors, indexing its records, and generating samples.

The .npy and .pt files are loaded without running pickles.
"""

import io
import json
import pickle
import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.loading.data.indexing import FileIndex, Row, index_schema, name_array
from harness.loading.data.motion.config import MotionConfig
from harness.loading.media.source import MediaError, read_bytes, require_file
from harness.loading.shuffle import subset
from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest
from harness.storage.listing import file_version
from harness.storage.location import Location, locate
from harness.storage.parallel import in_parallel
from harness.storage.tables import cached_table
from harness.storage.text import read_json_array
from harness.system.errors import InputError

FEATURES = 276  # the only width whose reference is a part of the columns
REFERENCE_COLUMNS = np.r_[0:126, 258:270]
EMBEDDING_WIDTH = 4096
MAX_EMBEDDING_TOKENS = 226


def load_matrix(path: Location, width: int | None) -> NDArray[Any]:
    """Return the file's array as [rows, width], or raise a MediaError. None takes any width.

    A local .npy file is memory-mapped, so that a header that claims a huge shape costs no memory.
    """
    require_file(path)
    file = path if isinstance(path, Path) else io.BytesIO(read_bytes(path))
    try:
        if path.suffix.lower() in (".pt", ".pth"):
            array = _load_torch(file)
        else:
            array = np.load(file, "r" if isinstance(file, Path) else None)
    except pickle.UnpicklingError:
        raise MediaError("is damaged, or holds pickled objects, which are never loaded") from None
    except (OSError, ValueError, EOFError, RuntimeError, KeyError, IndexError):
        raise MediaError("is damaged, or is not a plain .npy or .pt tensor") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise MediaError("holds no tensor of numbers")
    width = width or max(array.shape[-1:] or (1,)) or 1
    if array.shape[-1:] != (width,) or array.size != np.prod(array.shape[-2:]):
        raise MediaError(f"has the shape {list(array.shape)}, where [n, {width}] is needed")
    return array.reshape(-1, width)


def finite_float32(matrix: NDArray[Any]) -> NDArray[np.float32]:
    """Return a float32 copy of the matrix, or raise a MediaError if a value is not finite."""
    with np.errstate(over="ignore"):
        values = np.array(matrix, np.float32)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row, column = np.unravel_index(is_finite.argmin(), values.shape)
        raise MediaError(
            f"holds NaN, infinity or a number too large for float32, first at [{row}, {column}]"
        )
    return values


def _load_torch(file: Path | io.BytesIO) -> Any:
    """Return the file's tensor as an array: the only one, or a dict's "motion". Else None."""
    import torch

    loaded = torch.load(file, map_location="cpu", weights_only=True)
    if isinstance(loaded, dict):
        loaded = next(iter(loaded.values())) if len(loaded) == 1 else loaded.get("motion")
    return loaded.detach().float().numpy() if isinstance(loaded, torch.Tensor) else None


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
# A motion file that has a shape and also an `error` can be read, but has a flaw.
_FILES = index_schema({"frames": pa.int64(), "width": pa.int64(), "checksum": pa.int64()})
_CAPTION_KEYS = ("caption", "prompt", "text", "short_annot")
_EMBEDDING_ENDINGS = ("emb_path", "embed_path", "embedding_path", "prompt_emb")


def index_motions(
    paths: Sequence[Location], config: MotionConfig, context: IndexContext
) -> pa.Table:
    """Return a row for each record that `data.limit` picks.

    The `records` column holds how many there were to pick from.
    """
    subset_key = None if config.limit is None else (config.limit, context.seed)
    root = locate(config.media_root, config.access) if config.media_root else None
    if root and not root.is_dir():
        raise InputError(f"data.media_root: {root} is not a folder. Give the motions' folder.")
    places = [str(path.resolve()) for path in paths]
    name = digest(places, config.split, subset_key, root and str(root.resolve()))
    folder = context.cache_dir / "motion"

    @cache
    def chosen() -> list[dict[str, Any]]:
        records = [
            {"file": file, "row": row} | _parse_record(record, path, root or path.parent, config)
            for file, path in enumerate(paths)
            for row, record in enumerate(read_json_array(path))
        ]
        kept = subset(len(records), config.limit, context.seed).tolist()
        return [records[number] | {"records": len(records)} for number in kept]

    @cache
    def motions() -> dict[str, Row]:
        """Return what each motion file holds, by its path."""
        names = list(dict.fromkeys(filter(None, (record.get("motion") for record in chosen()))))
        files = [locate(name, config.access) for name in names]
        versions = list(in_parallel(file_version, files, str, near=paths[0]))
        table = FileIndex(
            folder / f"files-v{_VERSION}-{name}.arrow",
            _FILES,
            context,
            "Indexing motions",
            read=lambda file: _measure(files[file]),
            location=files.__getitem__,
        ).update(name_array(names), versions)
        return dict(zip(names, table.drop_columns("name").to_pylist(), strict=True))

    def build() -> Iterator[pa.RecordBatch]:
        rows = [_with_motion(record, motions()) for record in chosen()]
        yield pa.RecordBatch.from_pylist(_of_one_width(rows), _SCHEMA)

    entry = folder / f"index-v{_VERSION}-{name}.arrow"
    return cached_table(entry, _SCHEMA, lambda: digest(chosen(), motions()), build, context)


def _parse_record(
    record: Any, path: Location, root: Location, config: MotionConfig
) -> dict[str, str | None]:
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
        return None if name is None else str(locate(name, config.access, root))

    return {
        "motion": full_path(texts.get("motion_path")),
        "reference": full_path(texts.get("ref_motion_path")),
        "embedding": full_path(embedding),
        "caption": next((texts[key] for key in _CAPTION_KEYS if key in texts), None),
        "global_id": texts.get("global_id"),
    }


def _measure(path: Location) -> Row:
    """Return a motion file's columns of the index."""
    row: Row = {}
    try:
        motion = load_matrix(path, None)
        checksum = zlib.crc32(np.ascontiguousarray(motion).data)
        row = {"frames": len(motion), "width": motion.shape[1], "checksum": checksum}
        finite_float32(motion)
    except MediaError as error:
        row["error"] = str(error)
    return row


def _with_motion(record: Row, motions: dict[str, Row]) -> Row:
    """Return the record with its motion's shape, its `content`, and any `error` or `flaw`."""
    if not record.get("motion"):
        return record | {"frames": BLANK_FRAMES, "content": _content_hash(record)}
    motion = motions[record["motion"]]
    frames, width = motion["frames"], motion["width"]
    fault = motion["error"] and f"{record['motion']} {motion['error']}"
    if frames is None:
        return record | {"frames": 0, "content": None, "error": fault}
    content = _content_hash(record, (frames, width), motion["checksum"])
    return record | {"frames": frames, "width": width, "content": content, "flaw": fault}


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


_MOTIONS = 256
_PROMPTS = 16


def sample_motions(split: str, context: IndexContext) -> Path:
    """Return the JSON file of this split's sample records, generating all on first use."""
    folder = context.cache_dir / "motion" / "samples-v1"
    return cached_folder(folder, _write_files, context.progress) / f"{split}.json"


def _write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(_PROMPTS):
        embedding = random.normal(size=(random.integers(8, 120), EMBEDDING_WIDTH))
        np.save(folder / f"prompt-{number}.npy", embedding.astype(np.float16))
    train, test = [], []
    for number in range(_MOTIONS):
        walk = random.normal(0, 0.05, (random.integers(30, 211), FEATURES)).cumsum(axis=0)
        np.save(folder / f"motion-{number}.npy", walk.astype(np.float32))
        caption = f"random walk {number}"
        embedding_path = f"prompt-{number % _PROMPTS}.npy"
        paths = {"motion_path": f"motion-{number}.npy", "prompt_emb_path": embedding_path}
        train.append(paths | {"caption": caption})
        test.append({"prompt": caption, "global_id": number, "prompt_emb_path": embedding_path})
    for split, records in (("train", train), ("test", test[:64])):
        (folder / f"{split}.json").write_text(json.dumps(records, indent=1))
