"""The motion workload, which loads and standardises motions, and pads them into batches."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.loading.data.motion.config import MotionConfig
from harness.loading.data.motion.index import (
    BLANK_FRAMES,
    EMBEDDING_WIDTH,
    FEATURES,
    FILE_COLUMNS,
    MAX_EMBEDDING_TOKENS,
    REFERENCE_COLUMNS,
    finite_float32,
    index_motions,
    load_matrix,
    sample_motions,
)
from harness.loading.data.stacking import column, stack_ragged
from harness.loading.media.source import MediaError
from harness.loading.plan import PLAN_BYTES_PER_SAMPLE, Catalog, Chunk, Shape
from harness.loading.workload import Block, Counters, IndexContext, SampleWorkload, Slots, Tensors
from harness.storage.cache import digest
from harness.storage.location import Location, fetched, locate
from harness.system.errors import InputError
from harness.system.notes import Notes
from harness.system.resources import require_memory

if TYPE_CHECKING:
    import torch

_CHUNK_SIZE = 8
_TYPICAL_BYTES = 2_000_000


class Motions(SampleWorkload):
    """A workload whose samples are motions, each with a reference and a prompt embedding."""

    decoder = "numpy"
    fields: tuple[str, ...] = ("motion", "ref_motion", "prompt_emb")
    host_fields: tuple[str, ...] = ()
    growth = 2  # padding

    def __init__(self, config: MotionConfig, context: IndexContext) -> None:
        self._paths = config.locations() or [sample_motions(config.split, context)]
        self._access = config.access
        self._index = index = index_motions(self._paths, config, context)
        self._width = width = pc.max(index["width"]).as_py() or FEATURES
        self._reference_columns = REFERENCE_COLUMNS if width == FEATURES else np.arange(width)
        self._mean = _statistic(config, "mean_path", width, default=0)
        self._std = _statistic(config, "std_path", width, default=1)
        self._std[self._std == 0] = 1  # a feature that never varies
        frames, files, rows = (index[key].to_numpy() for key in ("frames", "file", "row"))
        wanted = np.ones(len(index), bool)
        for file, path in enumerate(self._paths):
            present = None if config.limit else rows[files == file]
            is_excluded = np.isin(rows, list(config.excluded().parts_of(path, "row", present)))
            wanted[(files == file) & (is_excluded | config.excluded().has_file(path))] = False
        has_error, has_flaw = (index[key].is_valid().to_numpy() for key in ("error", "flaw"))
        usable = wanted & ~has_error
        in_range = (config.min_frames <= frames) & (frames <= config.max_frames)
        kept = usable & (in_range | (config.split == "test"))
        bad = index.filter((wanted & has_error) | (kept & has_flaw)).to_pylist()
        self.skipped = config.tolerate(
            {f"{self._paths[r['file']]} row {r['row']}": r["error"] or r["flaw"] for r in bad}
        )

        samples = int(np.array(config.duplicate_meta)[files[kept]].sum())
        require_memory(
            samples * PLAN_BYTES_PER_SAMPLE,
            f"An epoch of {samples:,} motions",
            "Lower data.duplicate_meta.",
        )
        # Each sample id's row of the index. `data.duplicate_meta` repeats a file's rows.
        self._index_rows = np.concatenate(
            [
                np.tile(np.flatnonzero(kept & (files == file)), repeats)
                for file, repeats in enumerate(config.duplicate_meta)
            ]
        )
        left_out = int(usable.sum() - kept.sum())
        outside = f"outside {config.min_frames}–{config.max_frames} frames"
        if has_flaw[self._index_rows].all():
            raise InputError(
                f"data.path gives no motion: of {len(index):,} records, {len(bad):,} are bad and "
                f"{left_out:,} are {outside}. Check data.min_frames and data.max_frames."
            )
        self._kept, self._repeats = kept, config.duplicate_meta
        contents = index["content"].filter(kept).to_numpy()
        self.catalog = Catalog(
            size=len(self._index_rows),
            sample_bytes=_TYPICAL_BYTES,
            fingerprint=digest(contents.tobytes(), files[kept].tobytes(), self._repeats),
            chunk_size=_CHUNK_SIZE,
            costs=frames[self._index_rows],
            ordered=config.split == "test",
        )
        details = {
            "files": len(self._paths),
            "available": f"{index['records'][0].as_py():,} records",
            "available_count": index["records"][0].as_py(),
            "sample_unit": "motions",
            "records_out_of_range": left_out,
        }
        self.notes = Notes(details)
        if left_out:
            self.notes.warnings.append(f"Records left out as {outside}: {left_out:,}.")

    def v1_fingerprints(self) -> Collection[str]:
        columns = [self._index[key].to_numpy() for key in ("file", "row", "frames")]
        records = np.column_stack(columns)[self._kept]
        return [digest(records.tobytes(), self._repeats, [path.name for path in self._paths])]

    def _record(self, sample_id: int) -> dict[str, Any]:
        record: dict[str, Any] = self._index.slice(self._index_rows[sample_id], 1).to_pylist()[0]
        return record

    def describe(self, sample_id: int) -> dict[str, Any]:
        record = self._record(sample_id)
        paths = {"path": str(self._paths[record["file"]]), "motion_path": record["motion"]}
        return paths | {key: record[key] for key in ("row", "caption", "global_id", "frames")}

    def read(self, chunk: Chunk) -> Block:
        samples, failures = {}, {}
        records = {id_: self._record(id_) for id_ in chunk.ids.tolist()}
        names = (record[key] for record in records.values() for key in FILE_COLUMNS)
        with fetched(locate(name, self._access) for name in names if name):
            for id_, record in records.items():
                try:
                    samples[id_] = self._sample(record)
                except MediaError as error:
                    failures[id_] = str(error)
        return Block.ragged(samples, failures)

    def _sample(self, record: dict[str, Any]) -> dict[str, NDArray[np.float32]]:
        """Load a record's arrays. A record with no reference is its own reference."""

        def load(key: str, width: int) -> NDArray[np.float32]:
            try:
                return finite_float32(load_matrix(locate(record[key], self._access), width))
            except MediaError as error:
                raise MediaError(f"{record[key]} {error}") from None

        def standardised(key: str) -> NDArray[np.float32]:
            with np.errstate(over="ignore"):
                values = (load(key, self._width) - self._mean) / self._std
            if not np.isfinite(values).all():
                raise MediaError(
                    f"{record[key]} overflows float32 when it is standardised "
                    "(check data.mean_path and data.std_path)"
                )
            return values

        if record["motion"]:
            motion = standardised("motion")
        else:
            motion = np.zeros((BLANK_FRAMES, self._width), np.float32)
        reference = standardised("reference") if record["reference"] else motion
        if record["embedding"]:
            prompt = load("embedding", EMBEDDING_WIDTH)
        else:
            prompt = np.zeros((0, EMBEDDING_WIDTH), np.float32)
        if len(prompt) > MAX_EMBEDDING_TOKENS:
            raise MediaError(
                f"{record['embedding']} has {len(prompt)} tokens, over {MAX_EMBEDDING_TOKENS}"
            )
        columns = np.ascontiguousarray(reference[:, self._reference_columns])
        return {"motion": motion, "ref_motion": columns, "prompt_emb": prompt}

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        import torch  # not at the top: indexing should not wait for it

        batch = {}
        widths = self._width, len(self._reference_columns), EMBEDDING_WIDTH
        for name, width in zip(self.fields, widths, strict=True):
            batch[name], lengths = stack_ragged(column(slots, name), (width,), device)
            positions = torch.arange(batch[name].shape[1], device=device)
            batch[f"{name}_mask"] = positions < lengths[:, None]
        frames = sum(len(sample["motion"]) for (sample,) in slots if sample)
        return batch, {"cost": frames, "filled": frames, "positions": batch["motion_mask"].numel()}

    def files(self) -> list[Location]:
        columns = (pc.unique(self._index[key]).drop_null().to_pylist() for key in FILE_COLUMNS)
        return [*self._paths, *(locate(name, self._access) for names in columns for name in names)]


def _statistic(config: MotionConfig, key: str, width: int, default: float) -> NDArray[np.float32]:
    """Return each feature's mean or deviation, from the file that the setting `key` names."""
    name = getattr(config, key)
    if name is None:
        return np.full(width, default, np.float32)
    try:
        values = finite_float32(load_matrix(locate(name, config.access), width))
        if len(values) != 1:
            raise MediaError(f"has {len(values):,} rows")
        if key == "std_path" and (values < 0).any():
            raise MediaError("holds a negative standard deviation")
    except MediaError as error:
        raise InputError(f"data.{key}: {name} {error}. Give a file of {width} numbers.") from None
    return values.reshape(width)
