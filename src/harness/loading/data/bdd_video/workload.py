"""The video workload, which decodes clips with PyAV and stacks them into batches."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from harness.loading.data.bdd_video.clips import ClipTable
from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.bdd_video.dali_graphs import CODECS, video_graphs
from harness.loading.data.bdd_video.index import index_videos
from harness.loading.data.bdd_video.samples import sample_videos
from harness.loading.data.stacking import column, stack
from harness.loading.media.source import MediaError
from harness.loading.media.video_decode import read_frames
from harness.loading.media.video_scale import Scaler
from harness.loading.plan import Chunk, Shape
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


class VideoClips(SampleWorkload):
    """A workload whose samples are the fixed-length clips of a folder of videos."""

    decoder = "pyav"
    fields: tuple[str, ...] = ("video",)
    host_fields: tuple[str, ...] = ()

    def __init__(self, config: BddVideoConfig, context: IndexContext) -> None:
        self.config = config
        self._bucketed = context.bucketed
        (path,) = config.locations() or [sample_videos(context)]
        root, index, available = index_videos(path, config.limit, context)
        index = config.excluded().drop_files(index, root)
        self._index = index  # with the bad and the short videos, which `_clips` leaves out
        bad = index.filter(index["error"].is_valid()).select(["name", "error"]).to_pylist()
        self.skipped = config.tolerate(
            {str(root / os.fsdecode(row["name"])): row["error"] for row in bad}
        )

        usable = pc.greater_equal(index["frames"], config.span)  # null, so dropped, if bad
        videos = index if pc.sum(usable).as_py() == len(index) else index.filter(usable)
        if not len(videos):
            raise InputError(self._why_no_clips(path))
        self._clips = ClipTable(root, videos, config)
        self._scaler = Scaler()
        self.catalog = self._clips.catalog(context.bucketed)
        self.growth = np.dtype(config.dtype).itemsize

        too_short = len(index) - len(bad) - len(videos)
        self.notes = Notes(
            {
                "files": len(videos),
                "available": f"{available:,} files",
                "files_too_short": too_short,
                "data_bytes": pc.sum(videos["size"]).as_py(),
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

    def _why_no_clips(self, path: Location) -> str:
        if not len(self._index):
            return f"data.exclude leaves no video in {path}."
        if len(self.skipped) == len(self._index):
            file, why = next(iter(self.skipped.items()))
            return f"No video in {path} can be read ({file}: {why}). Check data.path."
        return (
            f"No video in {path} has the {self.config.span} frames that a clip needs; the longest "
            f"has {pc.max(self._index['frames'])}. Lower data.sequence_length or data.stride."
        )

    def read(self, chunk: Chunk) -> Block:
        """Decode a chunk's clips, which all lie in one file, in a single pass over it."""
        clips = self._clips
        file, frames = clips.locate(chunk.ids)
        length, height, width = chunk.shape or self.config.clip_shape[:3]
        info = clips.video_info(file)
        try:
            video = read_frames(
                clips.path(file), info, frames[:, :length], self._scaler, (height, width)
            )
        except MediaError as error:
            return Block.failed(chunk.ids, str(error))
        return Block(chunk.ids, {"video": video}, {}, {})

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        shape = shape or self.config.clip_shape[:3]
        clips = column(slots, "video")
        cost = math.prod(shape) * sum(clip is not None for clip in clips)
        return {"video": stack(clips, (*shape, 3), self.config.dtype, device)}, {"cost": cost}

    def describe(self, sample_id: int) -> dict[str, Any]:
        file, frames = self._clips.locate(np.array([sample_id]))
        return {"path": str(self._clips.path(file)), "frames": frames[0].tolist()}

    def files(self) -> list[Location]:
        return self._clips.paths()

    def remarks(self) -> dict[str, Remark]:
        """Return what is odd about the readable videos, for `task=scan`."""
        readable = self._index.filter(pc.field("error").is_null())

        def remark(condition: pc.Expression, what: str) -> Remark:
            names = readable.filter(condition)["name"].to_pylist()
            return Remark(what, [str(self._clips.root / os.fsdecode(name)) for name in names])

        frames, stated, codec = pc.field("frames"), pc.field("header_frames"), pc.field("codec")
        return {
            "rotation": remark(
                pc.field("orientation") != 0,
                "have a rotation tag, which we apply and many loaders don't",
            ),
            "variable_frame_rate": remark(pc.field("variable_rate"), "have a variable frame rate"),
            "false_frame_count": remark(
                (stated > 0) & (stated != frames), "state a false frame count"
            ),
            "colour": remark(
                ~pc.field("plain_colour"), "are not 8-bit BT.601, so DALI may shift their colours"
            ),
            "codec_dali_cpu": remark(
                ~codec.isin(CODECS["cpu"]), "have a codec that dali_cpu leaves to PyAV"
            ),
            "codec_dali_gpu": remark(
                ~codec.isin(CODECS["gpu"]), "have a codec that dali_gpu can't decode"
            ),
            "too_short": remark(frames < self.config.span, "are too short for a clip"),
        }

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        return video_graphs(self._clips, device, sharded, self._bucketed)
