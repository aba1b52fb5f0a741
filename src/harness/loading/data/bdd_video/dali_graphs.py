"""Clips through DALI's own video readers. One graph serves the CPU and the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.loading.media.orientation import Orientation, upright_tensor
from harness.loading.plan import PADDING, Ids
from harness.loading.workload import READER, Block, DaliGraph, DaliGraphs
from harness.system.errors import UnsupportedError
from harness.system.notes import Notes

if TYPE_CHECKING:
    import torch

    from harness.loading.data.bdd_video.workload import VideoClips

_CPU_CODECS = ["vp8", "vp9", "mjpeg"]
CODECS = {"cpu": _CPU_CODECS, "gpu": [*_CPU_CODECS, "h264", "hevc", "av1", "mpeg4"]}


def video_graphs(clips: VideoClips, device: str, sharded: bool) -> VideoGraphs | str:
    """The graphs, or why DALI's reader can't give this data's frames."""
    videos = clips.videos
    fused = clips.config.dali_reader == "video_resize"
    if fused and not (device == "gpu" and sharded):
        raise UnsupportedError(
            "data.dali_reader=video_resize needs backend=dali_gpu and sampler=native: that reader "
            "runs only on a GPU and follows no plan. Use data.dali_reader=experimental."
        )

    if not isinstance(clips.root, Path):
        return "DALI's video reader can't read from S3"
    if clips.bucketed:
        return "DALI's video reader has one clip length, and buckets need several"

    def affected(mask: Any, problem: str) -> list[str]:
        rows = np.flatnonzero(mask.to_numpy())
        if not len(rows):
            return []
        return [
            f"{len(rows):,} of {len(videos):,} videos, such as {clips.path(rows[0])}, {problem}"
        ]

    foreign = pc.invert(pc.is_in(videos["codec"], pa.array(CODECS[device])))
    codecs = ", ".join(sorted(pc.unique(videos["codec"].filter(foreign)).to_pylist()))
    undecodable = affected(
        foreign, f"are {codecs}, which DALI can't decode on the {device.upper()}"
    )
    doubts = affected(
        pc.invert(videos["plain_colour"]),
        "are not 8-bit BT.601 in the usual range, so DALI's reader may shift their colours",
    ) + affected(
        pc.invert(videos["plain_layout"]),
        "have hidden frames or several video streams, so DALI's reader may give other frames "
        "than a player shows",
    )
    if undecodable and device == "gpu":
        raise UnsupportedError(f"{undecodable[0]}. Use backend=dali_cpu or backend=torch_loader.")
    # On the CPU, PyAV can do the job right. On the GPU, NVDEC is what the user came to measure.
    if undecodable or (doubts and device == "cpu"):
        return (undecodable + doubts)[0]
    if fused:
        doubts += affected(
            videos["variable_rate"],
            "have a variable frame rate, so readers.video_resize may repeat or miss frames",
        )
    return VideoGraphs(clips, device, fused, [f"{doubt}." for doubt in doubts])


class VideoGraphs(DaliGraphs):
    """Each graph gives resized clips, their file's number and their first frame's number."""

    def __init__(self, clips: VideoClips, device: str, fused: bool, warnings: list[str]) -> None:
        self._clips, self._device, self._fused = clips, device, fused
        self.stages = () if fused else ("decode", "transform")
        self._orientations = clips.videos["orientation"].to_numpy()
        reader = "readers.video_resize" if fused else "experimental.readers.video"
        decoder = "nvdec" if device == "gpu" else "dali"
        details = {"decoder": decoder, "dali_reader": reader, "dali_stages": "read, decode, resize"}
        self.notes = Notes(details, warnings)

    def planned(self, runs: Sequence[Ids], scratch: Path, upto: str | None = None) -> DaliGraph:
        lines, span = [], self._clips.config.span
        for run in runs:
            for stretch in np.split(run, np.flatnonzero(np.diff(run) != 1) + 1):
                file, frames = self._clips.locate(stretch)
                link = scratch / str(file)  # the list can't hold a path with a space
                if not link.is_symlink():
                    link.symlink_to(str(self._clips.path(file)))
                lines.append(f"{link} {file} {frames[0, 0]} {frames[-1, 0] + span}\n")
        listing = scratch / "clips.txt"
        listing.write_text("".join(lines))
        source = {
            "file_list": str(listing),
            "file_list_format": "frames",
            "file_list_include_end": False,
        }
        return DaliGraph(lambda: self._define(source, upto), sum(map(len, runs)))

    def sharded(self, reader_options: dict[str, Any]) -> DaliGraph:
        config, files = self._clips.config, self._clips.files()
        source = {"filenames": [str(file) for file in files], "labels": list(range(len(files)))}
        # The fused reader wants no room after a clip's last frame, so it may find more clips.
        span = config.span - (config.stride - 1) * self._fused
        clips = (self._clips.videos["frames"].to_numpy() - span) // config.clip_step + 1
        return DaliGraph(lambda: self._define(source | reader_options), int(clips.sum()))

    def _define(self, source: dict[str, Any], upto: str | None = None) -> tuple[Any, ...]:
        from nvidia.dali import fn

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
            # We have warned of variable rates by name; DALI's check would stop the run.
            return tuple(fn.readers.video_resize(**reading, **resizing, skip_vfr_check=True))
        video, file, frame = fn.experimental.readers.video(**reading)
        return video if upto == "decode" else fn.resize(video, **resizing), file, frame

    def block(self, outputs: Sequence[torch.Tensor]) -> Block:
        video = outputs[0]
        files, frames = (output.cpu().numpy().ravel() for output in outputs[1:])
        # DALI ignores rotation tags. Clips are square, so they can be turned after resizing.
        orientations = self._orientations[files]
        for orientation in set(orientations.tolist()) - {Orientation.UPRIGHT}:
            rows = np.flatnonzero(orientations == orientation).tolist()
            video[rows] = upright_tensor(video[rows], Orientation(orientation))
        first_clips = self._clips.first_clips
        ids = first_clips[files] + frames // self._clips.config.clip_step
        return Block(np.where(ids < first_clips[files + 1], ids, PADDING), {"video": video}, {}, {})
