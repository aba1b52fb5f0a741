"""Numbering the clips of indexed videos, and grouping them into chunks that start at keyframes."""

import hashlib
import math
import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.bdd_video.index import INFO_FIELDS
from harness.loading.data.copies.copy import Copy
from harness.loading.data.copies.originals import Original, Resolution
from harness.loading.media.video_decode import all_frames
from harness.loading.media.video_file import VideoInfo, frame_times
from harness.loading.plan import Catalog, Ids, Locality
from harness.loading.shuffle import uniform
from harness.storage.location import Location

# These three shape the plan, so changing them would break stored checkpoints.
_MAX_CHUNK_CLIPS = 64
_MAX_CHUNK_BYTES = 40_000_000
# Opening a file and decoding into the next GOP cost a few frames, so short GOPs share a chunk.
_CHUNK_FRAMES = 60
_ROUNDING = 1e-3  # of a frame
_CLOCK_S = 1e-3  # some containers keep times only in milliseconds


class ClipTable:
    """Tells which file and which frames each clip id stands for.

    `videos` holds the index rows of the files that have a clip, and a file's number is its row.
    File f has the ids from `first_clips[f]` up to `first_clips[f + 1]`.

    Clips are cut from ticks. A tick is a frame or, under `data.fps`, one period of that rate.
    """

    def __init__(self, root: Location, videos: pa.Table, config: BddVideoConfig, seed: int) -> None:
        self.root = root
        self.videos = videos
        self.config = config
        self.seed = seed
        self.ticks: Ids = videos["frames"].to_numpy()
        if config.fps:
            self.ticks = self._ticks_before(self.ticks, slice(None))
        self.first_clips: Ids = np.concatenate([[0], np.cumsum(self.counts(config.span))])
        self.copy: Copy | None = None  # under `data.layout`
        self._times: tuple[int, Any] = -1, None  # a file, and when each of its frames is shown

    def counts(self, span: int) -> Ids:
        """Return the number of clips in each file, if a clip needs `span` ticks."""
        if self.config.clips_per_video:
            return np.full(len(self.ticks), self.config.clips_per_video)
        counts: Ids = np.maximum(self.ticks - span, 0) // self.config.clip_step + 1
        return counts

    def padded_files(self) -> int:
        """Return the number of videos that are too short, and so repeat their last frame."""
        return int((self.ticks <= self.config.span - self.config.stride).sum())

    def _ticks_before(self, frames: Ids, files: Any) -> Ids:
        ticks = frames * (self.config.fps or 0) / self.videos["fps"].to_numpy()[files]
        return np.ceil(ticks - _ROUNDING).astype(np.int64)  # type: ignore[no-any-return]

    def path(self, file: int) -> Location:
        return self.root / os.fsdecode(self.videos["name"][file].as_py())

    def paths(self) -> list[Location]:
        return [self.root / os.fsdecode(name) for name in self.videos["name"].to_pylist()]

    def video_info(self, file: int) -> VideoInfo:
        return VideoInfo(**{key: self.videos[key][file].as_py() for key in INFO_FIELDS})

    def open_original(self, file: int, source: Location, resolution: Resolution) -> Original:
        """Open a video in order to copy it."""
        info = self.video_info(file)
        frames = all_frames(source, info, resolution.stored_size(info.height, info.width))
        times = frame_times(source, info).tolist() if info.variable_rate else None
        return Original(info.height, info.width, frames, times)

    def file_of(self, sample_id: int) -> int:
        return int(np.searchsorted(self.first_clips, sample_id, side="right")) - 1

    def locate(self, ids: Ids, epoch: int = 0) -> tuple[int, Ids]:
        """Return the one file that holds these clips, and their frame numbers, [clips, length]."""
        config, file = self.config, self.file_of(ids[0])
        if config.clips_per_video:
            choices = max(0, int(self.ticks[file]) - config.span) + 1
            starts = (uniform(ids, "start", self.seed, epoch) * choices).astype(np.int64)
        else:
            starts = (ids - self.first_clips[file]) * config.clip_step
        ticks = starts[:, None] + np.arange(0, config.span, config.stride)
        frames = self._frames_at(file, ticks / config.fps) if config.fps else ticks
        return file, np.minimum(frames, self.videos["frames"][file].as_py() - 1)

    def _frames_at(self, file: int, seconds: Any) -> Ids:
        """Return the frames that a player shows at these times."""
        if not self.videos["variable_rate"][file].as_py():
            frames: Ids = (seconds * self.videos["fps"][file].as_py() + _ROUNDING).astype(np.int64)
            return frames
        known_file, times = self._times
        if known_file != file:
            path, info = self.path(file), self.video_info(file)
            times = self.copy.times(file) if self.copy else frame_times(path, info)
            self._times = file, times
        return np.searchsorted(times, seconds + _CLOCK_S, side="right") - 1  # type: ignore[no-any-return]

    def catalog(self, bucketed: bool) -> Catalog:
        """Return what a sampler needs to know about the clips."""
        config, clip_bytes = self.config, math.prod(self.config.clip_shape)
        longest = max(1, min(_MAX_CHUNK_CLIPS, _MAX_CHUNK_BYTES // clip_bytes))
        keyframes = self.videos["key_numbers"]
        key_files = pc.list_parent_indices(keyframes).to_numpy()
        key_numbers = pc.list_flatten(keyframes).to_numpy().clip(0)
        if config.clips_per_video:  # its clips may be anywhere, so a file is one stretch
            key_files = np.arange(len(self.videos))
            key_numbers = np.zeros_like(key_files)
        elif config.fps:
            key_numbers = self._ticks_before(key_numbers, key_files)
        bounds, files = cut_chunks(
            self.first_clips, key_files, key_numbers, config.clip_step, longest
        )
        return Catalog(
            int(bounds[-1]),
            clip_bytes,
            self._fingerprint(longest),
            Locality(bounds, files),
            extents=self._extents() if bucketed else None,
        )

    def _fingerprint(self, longest: int) -> str:
        # Neither the folder nor modification times count: a copy of the data resumes the same run.
        digest = hashlib.sha256(b"\0".join(self.videos["name"].to_pylist()))
        config = self.config
        clipping = [config.sequence_length, config.stride, config.clip_step, longest]
        for numbers in (self.videos["size"].to_numpy(), self.first_clips, clipping):
            digest.update(np.asarray(numbers, "<i8").tobytes())
        if config.clips_per_video or config.fps:
            digest.update(f"{config.clips_per_video} {config.fps}".encode())
        return digest.hexdigest()[:16]

    def _extents(self) -> NDArray[np.int32]:
        """Return each clip's length, height and width before resizing."""
        heights = self.videos["height"].to_numpy()
        lengths = np.full_like(heights, self.config.sequence_length)
        by_file = np.column_stack([lengths, heights, self.videos["width"].to_numpy()])
        return np.repeat(by_file, np.diff(self.first_clips), axis=0)


def cut_chunks(
    first_clips: Ids, key_files: Ids, key_numbers: Ids, step: int, longest: int
) -> tuple[Ids, Ids]:
    """Return the bounds of chunks of at most `longest` clips, and the file of each chunk.

    File f has clips first_clips[f] up to first_clips[f + 1], one every `step` frames. Its
    keyframes, in order and starting at frame 0, are the `key_numbers` where `key_files` is f.
    """
    # A stretch starts at the first keyframe in each window of _CHUNK_FRAMES frames.
    windows = key_numbers // _CHUNK_FRAMES
    starts_stretch = np.ones(len(windows), bool)
    starts_stretch[1:] = (windows[1:] != windows[:-1]) | (key_files[1:] != key_files[:-1])
    files = key_files[starts_stretch]
    clips_before = _divide_up(key_numbers[starts_stretch], step)
    starts = np.minimum(first_clips[files] + clips_before, first_clips[files + 1])

    # A stretch with no clip gives no chunk, and one with too many gives several of like length.
    lengths = np.diff(starts, append=first_clips[-1])
    chunk_counts = _divide_up(lengths, longest)
    stretch = np.repeat(np.arange(len(starts)), chunk_counts)  # of each chunk
    place = np.arange(len(stretch)) - (np.cumsum(chunk_counts) - chunk_counts)[stretch]
    bounds = starts[stretch] + place * lengths[stretch] // chunk_counts[stretch]
    return np.append(bounds, first_clips[-1]), files[stretch]


def _divide_up(numbers: Ids, divisor: int) -> Ids:
    return -(-numbers // divisor)
