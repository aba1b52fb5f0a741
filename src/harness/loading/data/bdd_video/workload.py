"""The video workload, which decodes clips with PyAV and stacks them into batches."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.bdd_video.clips import ClipTable
from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.bdd_video.dali_graphs import CODECS, video_graphs
from harness.loading.data.bdd_video.index import EXTENSIONS, index_members, index_videos
from harness.loading.data.bdd_video.samples import sample_videos
from harness.loading.data.copies import Copy
from harness.loading.data.copy_builder import Originals
from harness.loading.data.indexing import name_list
from harness.loading.data.labels import NO_CLASS, Labels, LabelSource, top_folders
from harness.loading.data.members import Members
from harness.loading.data.pictures import PictureWorkload
from harness.loading.data.stacking import column, stack
from harness.loading.media.source import MediaError
from harness.loading.media.video_decode import crop_multiple, read_frames, seeks_exactly
from harness.loading.media.video_scale import Scaler
from harness.loading.media.view import View
from harness.loading.plan import Chunk, Ids, Shape
from harness.loading.workload import (
    Block,
    Counters,
    DaliGraphs,
    IndexContext,
    Remark,
    Slots,
    Tensors,
    block_array,
)
from harness.storage.cache import digest
from harness.storage.listing import Listing, data_root
from harness.storage.location import Location
from harness.storage.parallel import in_parallel
from harness.system.errors import InputError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch


class _Found(NamedTuple):
    """The videos in a folder or in shards."""

    root: Location
    index: pa.Table  # of those that the label list, the limit and the exclude list leave
    available: int  # how many there are in all
    share_kept: float  # by `data.limit`
    unusable: dict[str, str]  # what has no row, such as a damaged shard, and why
    label: Callable[[pa.Table], Labels]  # labels some of the index's rows


class VideoClips(PictureWorkload):
    """A workload whose samples are the fixed-length clips of videos, loose or in shards."""

    config: BddVideoConfig
    decoder = "pyav"
    fields: tuple[str, ...] = ("video",)
    host_fields: tuple[str, ...] = ()

    def __init__(self, config: BddVideoConfig, context: IndexContext) -> None:
        self.config = config
        self._bucketed = context.bucketed
        (path,) = config.locations() or [sample_videos(context)]
        listing = self._find_files(path, EXTENSIONS, context)
        members = self._members
        has_labels = config.labels is not None or bool(
            members and (config.label_field or members.has_stored_labels)
        )
        if config.classes is not None and not has_labels:
            raise InputError("data.classes needs labels. Pass data.labels=folders, or a list file.")
        found = self._index_shards(path, members) if members else self._index_folder(path, listing)
        root, index = found.root, found.index
        self._index = index  # with the bad and the short videos, which `_clips` leaves out
        bad = index.filter(index["error"].is_valid()).select(["name", "error"]).to_pylist()
        self.skipped = config.tolerate(
            {str(root / os.fsdecode(row["name"])): row["error"] for row in bad} | found.unusable
        )

        usable = pc.greater_equal(index["frames"], config.least_frames)  # null, so dropped, if bad
        videos = index if pc.sum(usable).as_py() == len(index) else index.filter(usable)
        if not len(videos):
            raise InputError(self._why_no_clips(path))
        self._clips = ClipTable(root, videos, config, context.seed)
        self._root, self._files = root, self._clips.videos
        self._share_kept = found.share_kept
        self._scaler = Scaler()
        self.catalog = self._clips.catalog(context.bucketed)
        self.growth = np.dtype(config.dtype).itemsize

        too_short = len(index) - len(bad) - len(videos)
        padded = self._clips.padded_files()
        self.notes = Notes(
            {
                "files": len(videos),
                "available": f"{found.available:,} files",
                "available_count": found.available,
                "files_too_short": too_short + padded,
                "sample_unit": "clips",
                "sample_shape": None if context.bucketed else list(config.clip_shape),
                "dtype": config.dtype,
            }
        )
        if too_short:
            example = os.fsdecode(index.filter(pc.invert(usable))["name"][0].as_py())
            self.notes.warnings.append(
                f"{too_short:,} of {len(index):,} videos give no clip, having fewer than "
                f"{config.span} frames (data.sequence_length × data.stride). One is {example}. "
                "To use them, lower those settings or set data.clips_per_video."
            )
        if padded:
            self.notes.warnings.append(
                f"{padded:,} of {len(index):,} videos are shorter than a clip, and repeat their "
                "last frame."
            )
        self._labels: Ids | None = None  # by file
        if has_labels:
            self._add_labels(self._record_labels(found.label(self._files)))
        if config.labels is None:
            self._file_labels = None  # so shards with labels are the same work as their folder
        label = None if self._labels is None else self._labels[0]
        shape, seed = config.clip_shape, self._clips.seed
        if transform := self._load_transform("video", shape, config.dtype, label, seed):
            self.fields, self.host_fields = transform.fields, ()

    def _index_folder(self, path: Location, listing: Listing | None) -> _Found:
        config, context = self.config, self._context
        source = LabelSource(config, data_root(path), EXTENSIONS, context.seed)
        root, index, names = index_videos(
            path, config.limit, context, source.chosen, bool(config.fps), listing
        )
        absent = source.absent(index)

        def label(files: pa.Table) -> Labels:
            return source.label(files, top_folders(name_list(names)))

        index = config.excluded().drop_files(index, root)
        return _Found(root, index, len(names), source.share_kept(len(names)), absent, label)

    def _index_shards(self, path: Location, members: Members) -> _Found:
        config, root = self.config, members.root
        index = index_members(path, members, config.media_column, self._context, bool(config.fps))
        return _Found(root, index, len(root.index), members.share_kept, members.bad, members.label)

    def _originals(self) -> Originals:
        return Originals(self._root, self._files, self._clips.open_original)

    def _read_from(self, copy: Copy) -> None:
        self._clips.copy = copy

    def _v1_fingerprints(self) -> list[str]:
        return [] if self._members else self._clips.v1_fingerprints()

    def _add_labels(self, labels: Labels) -> None:
        self._labels = labels.numbers
        self.fields, self.host_fields = ("video", "label"), ("label",)
        by_clip = np.repeat(labels.numbers.astype(np.int32), np.diff(self._clips.first_clips))
        fingerprint = digest(self.catalog.fingerprint, labels.fingerprint)
        self.catalog = replace(self.catalog, labels=by_clip, fingerprint=fingerprint)

    def _why_no_clips(self, path: Location) -> str:
        if not len(self._index) and not self.skipped:
            return f"data.exclude leaves no video in {path}."
        if not self._index["error"].null_count:
            file, why = next(iter(self.skipped.items()))
            return f"No video in {path} can be read ({file}: {why}). Check data.path."
        return (
            f"No video in {path} has the {self.config.span} frames that a clip needs; the longest "
            f"has {pc.max(self._index['frames'])}. Lower data.sequence_length or data.stride."
        )

    def read(self, chunk: Chunk) -> Block:
        """Decode a chunk's clips, which all lie in one file, in a single pass over it."""
        clips, config = self._clips, self.config
        length, height, width = chunk.shape or config.clip_shape[:3]
        views = None
        if config.changes_view:
            rows = config.views(chunk.ids, clips.seed, chunk.epoch)
            views = list(map(View._make, rows.tolist()))
        try:
            file, frames = clips.locate(chunk.ids, chunk.epoch)
            frames = frames[:, :length]
            video = block_array((*frames.shape, height, width, 3))
            if clips.copy:
                clips.copy.read(file, frames, views or [View()] * len(frames), crop_multiple, video)
            else:
                read_frames(
                    clips.path(file),
                    clips.video_info(file),
                    frames,
                    self._scaler,
                    (height, width),
                    views,
                    video,
                )
        except MediaError as error:
            return Block.failed(chunk.ids, str(error))
        arrays: dict[str, Any] = {"video": video}
        if self._labels is not None:
            arrays["label"] = np.full(len(video), self._labels[file])
        if self._transform is None:
            return Block(chunk.ids, arrays, {}, {})
        arrays["video"] = video.astype(config.dtype, copy=False)
        return self._transform.apply(
            dict(Block(chunk.ids, arrays, {}, {}).samples()), {}, chunk.epoch
        )

    def collate(
        self, slots: Slots, shape: Shape | None, device: torch.device
    ) -> tuple[Tensors, Counters]:
        import torch  # not at the top: indexing should not wait for it

        shape = shape or self.config.clip_shape[:3]
        counters = {"cost": math.prod(shape) * sum(sample is not None for (sample,) in slots)}
        if self._transform:
            return self._transform.collate(slots, device), counters
        batch = {"video": stack(column(slots, "video"), (*shape, 3), self.config.dtype, device)}
        if self._labels is not None:
            labels = [NO_CLASS if each is None else int(each) for each in column(slots, "label")]
            batch["label"] = torch.tensor(labels, device=device)
        return batch, counters

    def describe(self, sample_id: int) -> dict[str, Any]:
        return self.describe_in_epoch(sample_id, 0)

    def describe_in_epoch(self, sample_id: int, epoch: int) -> dict[str, Any]:
        file, frames = self._clips.locate(np.array([sample_id]), epoch)
        origin = {"path": str(self._clips.path(file)), "frames": frames[0].tolist()}
        return origin if self._labels is None else origin | {"label": int(self._labels[file])}

    def source(self, id_: int) -> str:
        return str(self._clips.path(self._clips.file_of(id_)))

    def remarks(self) -> dict[str, Remark]:
        """Return what is odd about the readable videos, for `task=scan`."""
        readable = self._index.filter(pc.field("error").is_null())

        def remark(condition: pc.Expression, what: str) -> Remark:
            names = readable.filter(condition)["name"].to_pylist()
            return Remark(what, [str(self._clips.root / os.fsdecode(name)) for name in names])

        frames, stated, codec = pc.field("frames"), pc.field("header_frames"), pc.field("codec")
        clips = self._clips
        files = range(len(clips.videos))
        seeks = in_parallel(
            lambda file: seeks_exactly(clips.path(file), clips.video_info(file)),
            files,
            lambda file: str(clips.path(file)),
            near=clips.root,
        )
        return {
            "slow_seeking": Remark(
                "are slow: a seek can't be trusted, so each chunk is decoded from the start",
                [
                    str(clips.path(file))
                    for file, exact in zip(files, seeks, strict=True)
                    if not exact
                ],
            ),
            "rotation": remark(
                pc.field("orientation") != 0,
                "have a rotation tag, which we apply and many loaders don't",
            ),
            "variable_frame_rate": remark(pc.field("variable_rate"), "have a variable frame rate"),
            "false_frame_count": remark(
                (stated > 0) & (stated != frames), "state a false frame count"
            ),
            "colour": remark(~pc.field("plain_colour"), "have colours that DALI leaves to PyAV"),
            "codec_dali_cpu": remark(
                ~codec.isin(CODECS["cpu"]), "have a codec that dali_cpu leaves to PyAV"
            ),
            "codec_dali_gpu": remark(
                ~codec.isin(CODECS["gpu"]), "have a codec that dali_gpu can't decode"
            ),
            "too_short": remark(frames < self.config.span, "are too short for a clip"),
        }

    def dali_graphs(self, device: str, sharded: bool) -> DaliGraphs | str:
        if self.config.reads_copy:
            return f"DALI has no reader for data.layout={self.config.layout}"
        return video_graphs(self._clips, device, sharded, self._bucketed, self._labels)
