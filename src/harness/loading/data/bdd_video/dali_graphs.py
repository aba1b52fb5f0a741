"""Decoding clips with DALI's own video readers. One graph serves the CPU and the GPU."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.data.bdd_video.clips import ClipTable
from harness.loading.media.video_decode import stored_view
from harness.loading.media.video_probe import BT709
from harness.loading.media.video_scale import rgb_matrix
from harness.loading.media.view import (
    Box,
    Orientation,
    View,
    corners,
    per_sample,
    resize_within,
    upright_tensor,
)
from harness.loading.plan import PADDING, Ids
from harness.loading.workload import READER, Block, DaliGraph, DaliGraphs
from harness.storage.containers.path import ContainerPath
from harness.system.errors import UnsupportedError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

# These follow DALI's source. Its manual also lists MJPEG for the GPU, which the reader refuses.
_EVERY_GPU_READER = ["vp8", "vp9", "h264", "hevc", "mpeg4"]
CODECS = {
    "cpu": ["vp8", "vp9", "mjpeg"],
    "gpu": [*_EVERY_GPU_READER, "av1"],
    "video_resize": [*_EVERY_GPU_READER, "mjpeg"],
}


def video_graphs(
    clips: ClipTable, device: str, sharded: bool, bucketed: bool, labels: Ids | None
) -> VideoGraphs | str:
    """Return the graphs, or the reason why DALI's reader can't give this data's frames."""
    fused = clips.config.dali_reader == "video_resize"
    if fused and not (device == "gpu" and sharded):
        raise UnsupportedError(
            "data.dali_reader=video_resize, which experiment=bdd_reference sets, runs only with "
            "backend=dali_gpu and sampler=native. Leave out whichever of the first two you passed. "
            "For that experiment's batches on any backend, pass batch_size=256 data.dtype=float32 "
            "measure.epochs=1 instead."
        )
    if isinstance(clips.root, ContainerPath):
        return "DALI's video reader opens only whole files, and these videos are inside shards"
    if not isinstance(clips.root, Path):
        return "DALI's video reader can't read from S3"
    if bucketed:
        return "DALI's video reader has one clip length, and buckets need several"
    if clips.config.transform:
        return "data.transform runs in the workers, after they have decoded"
    if clips.config.fps:
        return "DALI's video reader counts frames, and data.fps goes by time"
    if (clips.ticks < clips.config.span).any():
        return "DALI's video reader can't repeat the last frame of a short video"

    codecs = clips.videos["codec"]
    unsupported = pc.invert(pc.is_in(codecs, pa.array(CODECS["video_resize" if fused else device])))
    if pc.any(unsupported).as_py():
        names = ", ".join(sorted(pc.unique(codecs.filter(unsupported)).to_pylist()))
        affected = _count(clips, unsupported)
        decoder = "DALI's readers.video_resize" if fused else "DALI"
        why = f"{affected} are {names}, which {decoder} can't decode on the {device.upper()}"
        if device == "gpu":
            raise UnsupportedError(f"{why}. Use backend=dali_cpu or backend=torch_loader.")
        return why

    risks = _risks(clips, device, fused)
    # The fused reader is chosen by name, in order to measure it, so PyAV can't stand in for it.
    if risks and not fused:
        return risks[0]
    return VideoGraphs(clips, device, fused, [f"{risk}." for risk in risks], labels)


def _risks(clips: ClipTable, device: str, fused: bool) -> list[str]:
    """Return a sentence for each way in which DALI may decode these videos wrongly."""
    videos = clips.videos
    odd_colour = pc.invert(videos["plain_colour"])
    # BT.709 needs YCbCr output, which fails in DALI's CPU reader.
    if fused or device == "cpu":
        odd_colour = pc.or_(odd_colour, pc.equal(videos["colorspace"], BT709))
    checks = [
        (
            odd_colour,
            "have a colour space, range or depth that makes DALI's reader shift their colours",
        ),
        (
            pc.invert(videos["plain_layout"]),
            "have hidden frames, odd timestamps or several video streams, so DALI's reader may "
            "give other frames than a player shows",
        ),
    ]
    if fused:
        risk = "have a variable frame rate, so readers.video_resize may repeat or miss frames"
        checks.append((videos["variable_rate"], risk))
    return [f"{_count(clips, mask)} {risk}" for mask, risk in checks if pc.any(mask).as_py()]


def _count(clips: ClipTable, mask: pa.ChunkedArray) -> str:
    """Return the subject of a sentence about the videos in `mask`: how many, and an example."""
    files = np.flatnonzero(mask.to_numpy())
    return f"{len(files):,} of {len(clips.videos):,} videos, such as {clips.path(files[0])},"


class VideoGraphs(DaliGraphs):
    """Builds DALI graphs that output resized clips, their file numbers and their first frames.

    The `fused` reader, readers.video_resize, decodes and resizes in one operator.
    """

    def __init__(
        self, clips: ClipTable, device: str, fused: bool, warnings: list[str], labels: Ids | None
    ) -> None:
        self._labels = labels  # by file
        self._clips = clips
        self._device = device
        self._fused = fused
        self.stages = () if fused else ("decode", "transform")
        self._orientations = clips.videos["orientation"].to_numpy()
        # DALI converts every video to RGB as BT.601. If some are not, it gives us YCbCr instead.
        self._colorspaces = clips.videos["colorspace"].to_numpy()
        self._reads_ycbcr = not fused and BT709 in self._colorspaces
        reader = "readers.video_resize" if fused else "experimental.readers.video"
        self.reader_name, self.uses_nvdec = reader, device == "gpu"
        decoder = "nvdec" if self.uses_nvdec else "dali"
        details = {"decoder": decoder, "dali_reader": reader, "dali_stages": "read, decode, resize"}
        self.notes = Notes(details, warnings)

    def planned(
        self, chunks: Sequence[Ids], scratch: Path, upto: str | None = None, epoch: int = 0
    ) -> DaliGraph:
        config = self._clips.config
        lines = []  # one for each stretch of consecutive clips: path, label, first and end frame
        for chunk in chunks:
            is_apart = (np.diff(chunk) != 1) | bool(config.clips_per_video)
            for stretch in np.split(chunk, np.flatnonzero(is_apart) + 1):
                file, frames = self._clips.locate(stretch, epoch)
                link = scratch / str(file)  # the list can't hold a path with a space
                with suppress(FileExistsError):
                    link.symlink_to(str(self._clips.path(file)))
                # A random start does not tell which of a file's clips this is.
                label = stretch[0] if config.clips_per_video else file
                lines.append(f"{link} {label} {frames[0, 0]} {frames[-1, 0] + config.span}\n")
        listing = scratch / f"clips-{threading.get_ident()}.txt"  # lanes are built side by side
        listing.write_text("".join(lines))
        source = {
            "file_list": str(listing),
            "file_list_format": "frames",
            "file_list_include_end": False,
            "lazy_init": True,  # DALI's threads open the files, and not `build`, which has the GIL
        }
        regions = None
        if config.changes_view:
            regions = np.stack([row for chunk in chunks for row in self._regions(chunk, epoch)])
        return DaliGraph(lambda: self._define(source, upto, regions), sum(map(len, chunks)))

    def _regions(self, ids: Ids, epoch: int) -> Iterator[Any]:
        """Yield the corners, in the stored frames, of each of one file's clips."""
        info = self._clips.video_info(self._clips.file_of(ids[0]))
        is_sideways = Orientation.TRANSPOSE in Orientation(info.orientation)
        whole = Box(0, 0, *(info.pixel_rows, info.pixel_columns)[:: -1 if is_sideways else 1])
        for row in self._clips.config.views(ids, self._clips.seed, epoch).tolist():
            view = View._make(row)
            flips = bool(view.flip) and is_sideways, bool(view.flip) and not is_sideways
            yield corners(stored_view(info, view)[1] or whole, *flips)

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        config = self._clips.config
        paths = [str(path) for path in self._clips.paths()]
        source = {"filenames": paths, "labels": list(range(len(paths)))}
        span = config.span
        if self._fused:  # it wants no room after a clip's last frame, so it may find more clips
            span -= config.stride - 1
        samples = int(self._clips.counts(span).sum())
        return DaliGraph(lambda: self._define(source | reader_options), samples)

    def _define(
        self, source: dict[str, Any], upto: str | None = None, regions: Any = None
    ) -> tuple[Any, ...]:
        """Call DALI's operators. `source` holds the reader's arguments that name the files."""
        from nvidia.dali import fn, types

        config = self._clips.config
        reading = source | {
            "name": READER,
            "device": self._device,
            "sequence_length": config.sequence_length,
            "stride": config.stride,
            "step": config.clip_step,
            "enable_frame_num": "scalar",
        }
        resizing = {"resize_x": config.size, "resize_y": config.size, "antialias": True}
        if self._fused:
            reading["dtype"] = types.FLOAT if config.dtype == "float32" else types.UINT8
            # We have warned of variable rates by name; DALI's check would stop the run.
            return tuple(fn.readers.video_resize(**reading, **resizing, skip_vfr_check=True))
        if self._reads_ycbcr:
            reading["image_type"] = types.YCbCr
        video, file, frame = fn.experimental.readers.video(**reading)
        if upto != "decode" and regions is not None:
            video = resize_within(video, per_sample(regions), config.size)
        elif upto != "decode":
            video = fn.resize(video, **resizing)
        return video, file, frame

    def block(self, outputs: Sequence[torch.Tensor], epoch: int = 0) -> Block:
        video, first_clips, config = outputs[0], self._clips.first_clips, self._clips.config
        files, frames = (output.numpy().ravel() for output in outputs[1:])
        if config.clips_per_video:
            ids = files.astype(np.int64)
            files = ids // config.clips_per_video
        else:
            ids = first_clips[files] + frames // config.clip_step
        if self._reads_ycbcr:
            for row, colorspace in enumerate(self._colorspaces[files].tolist()):
                ycbcr = video[row].float()
                matrix = ycbcr.new_tensor(rgb_matrix(colorspace, False))
                video[row] = (ycbcr @ matrix[:, :3].T + matrix[:, 3]).round_().clamp_(0, 255)
        # DALI ignores rotation tags. Clips are square, so they can be turned after resizing.
        orientations = self._orientations[files]
        for orientation in set(orientations.tolist()) - {Orientation.UPRIGHT}:
            rows = np.flatnonzero(orientations == orientation).tolist()
            video[rows] = upright_tensor(video[rows], Orientation(orientation))
        ids = np.where(ids < first_clips[files + 1], ids, PADDING)  # the fused reader's extra clips
        labels = {} if self._labels is None else {"label": self._labels[files]}
        return Block(ids, {"video": video, **labels}, {}, {})
