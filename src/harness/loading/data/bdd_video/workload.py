"""Clips of a folder of videos: their catalog, and reading them with PyAV."""

from __future__ import annotations

import hashlib
import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.bdd_video.dali_graphs import video_graphs
from harness.loading.data.bdd_video.index import INFO_FIELDS, index_videos
from harness.loading.data.bdd_video.remarks import video_remarks
from harness.loading.data.bdd_video.runs import cut_runs
from harness.loading.data.bdd_video.samples import sample_videos
from harness.loading.data.stacking import column, stack
from harness.loading.media.source import MediaError
from harness.loading.media.video_decode import VideoInfo, read_frames
from harness.loading.media.video_scale import Scaler
from harness.loading.plan import Catalog, Chunk, Ids, Locality, Shape
from harness.loading.workload import (
    Block,
    Counters,
    DaliGraphs,
    IndexContext,
    Remark,
    SampleWorkload,
    Slots,
    Tensors,
)
from harness.storage.location import Location
from harness.system.errors import InputError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

# A run's cap. It shapes the plan, so changing it would break stored checkpoints.
_RUN_CLIPS = 64
_RUN_BYTES = 40_000_000


class VideoClips(SampleWorkload):
    decoder = "pyav"
    fields: tuple[str, ...] = ("video",)
    host_fields: tuple[str, ...] = ()

    def __init__(self, config: BddVideoConfig, context: IndexContext) -> None:
        self.config, self.bucketed = config, context.bucketed
        (path,) = config.locations() or [sample_videos(context)]
        self.root, index, available = index_videos(path, config.limit, context)
        self.index = index = config.excluded().drop_files(index, self.root)
        bad = index.filter(index["error"].is_valid()).select(["name", "error"]).to_pylist()
        self.skipped = {str(self.root / os.fsdecode(row["name"])): row["error"] for row in bad}
        config.tolerate(self.skipped)

        usable = pc.greater_equal(index["frames"], config.span)  # null, so dropped, if bad
        self.videos: pa.Table = (
            index if pc.sum(usable).as_py() == len(index) else index.filter(usable)
        )
        if not len(self.videos):
            raise InputError(self._why_no_clips(path, index))
        clips = (self.videos["frames"].to_numpy() - config.span) // config.clip_step + 1
        self.first_clips: Ids = np.concatenate([[0], np.cumsum(clips)])
        self.catalog = self._catalog()
        self.growth = np.dtype(config.dtype).itemsize
        self._scaler = Scaler()

        too_short = len(index) - len(bad) - len(self.videos)
        self.notes = Notes(
            {
                "files": len(self.videos),
                "available": f"{available:,} files",
                "files_too_short": too_short,
                "data_bytes": pc.sum(self.videos["size"]).as_py(),
                "sample_unit": "clips",
                "sample_shape": None if context.bucketed else list(config.clip_shape),
                "dtype": config.dtype,
            }
        )
        if too_short:
            self.notes.warnings.append(
                f"{too_short:,} of {len(index):,} videos give no clip, having fewer than "
                f"{config.span} frames (data.sequence_length × data.stride)."
            )

    def _why_no_clips(self, path: Location, index: pa.Table) -> str:
        if not len(index):
            return f"data.exclude leaves no video in {path}."
        if len(self.skipped) == len(index):
            file, why = next(iter(self.skipped.items()))
            return f"No video in {path} can be read ({file}: {why}). Check data.path."
        return (
            f"No video in {path} has the {self.config.span} frames that a clip needs; the longest "
            f"has {pc.max(index['frames'])}. Lower data.sequence_length or data.stride."
        )

    def _catalog(self) -> Catalog:
        config, keys = self.config, self.videos["key_numbers"]
        clip_bytes = math.prod(config.clip_shape)
        longest = max(1, min(_RUN_CLIPS, _RUN_BYTES // clip_bytes))
        key_files = pc.list_parent_indices(keys).to_numpy()
        key_numbers = pc.list_flatten(keys).to_numpy().clip(0)
        bounds, files = cut_runs(
            self.first_clips, key_files, key_numbers, config.clip_step, longest
        )
        # Neither the folder nor modification times: a copy of the data resumes the same run.
        digest = hashlib.sha256(b"\0".join(self.videos["name"].to_pylist()))
        clipping = [config.sequence_length, config.stride, config.clip_step, longest]
        for numbers in (self.videos["size"].to_numpy(), self.first_clips, clipping):
            digest.update(np.asarray(numbers, "<i8").tobytes())
        extents = None
        if self.bucketed:
            sides = [self.videos[side].to_numpy() for side in ("height", "width")]
            by_file = np.column_stack([np.full_like(sides[0], config.sequence_length), *sides])
            extents = np.repeat(by_file, np.diff(self.first_clips), axis=0)
        fingerprint = digest.hexdigest()[:16]
        return Catalog(
            int(bounds[-1]), clip_bytes, fingerprint, Locality(bounds, files), extents=extents
        )

    def path(self, file: int) -> Location:
        return self.root / os.fsdecode(self.videos["name"][file].as_py())

    def files(self) -> list[Location]:
        return [self.root / os.fsdecode(name) for name in self.videos["name"].to_pylist()]

    def locate(self, run: Ids) -> tuple[int, Ids]:
        """The file that holds a run, and the frame numbers of its clips, [clips, length]."""
        file = int(np.searchsorted(self.first_clips, run[0], side="right")) - 1
        starts = (run - self.first_clips[file]) * self.config.clip_step
        return file, starts[:, None] + np.arange(0, self.config.span, self.config.stride)

    def describe(self, sample_id: int) -> dict[str, Any]:
        file, frames = self.locate(np.array([sample_id]))
        return {"path": str(self.path(file)), "frames": frames[0].tolist()}

    def read(self, run: Chunk) -> Block:
        file, frames = self.locate(run.ids)
        info = VideoInfo(**{key: self.videos[key][file].as_py() for key in INFO_FIELDS})
        shape = run.shape or self.config.clip_shape[:3]
        try:
            video = read_frames(
                self.path(file), info, frames[:, : shape[0]], self._scaler, shape[1:]
            )
        except MediaError as error:
            return Block.failed(run.ids, str(error))
        return Block(run.ids, {"video": video}, {}, {})

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        shape = shape or self.config.clip_shape[:3]
        clips = column(slots, "video")
        cost = math.prod(shape) * sum(clip is not None for clip in clips)
        return {"video": stack(clips, (*shape, 3), self.config.dtype, device)}, {"cost": cost}

    def remarks(self) -> dict[str, Remark]:
        return video_remarks(self.root, self.index, self.config.span)

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        return video_graphs(self, device, sharded)
