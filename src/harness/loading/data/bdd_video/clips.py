"""Numbering the clips of indexed videos, and grouping them into chunks that start at keyframes."""

import hashlib
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.bdd_video.index import INFO_FIELDS
from harness.loading.data.copies import Copy
from harness.loading.data.copy_builder import Original, Resolution
from harness.loading.media.video_decode import all_frames
from harness.loading.media.video_file import Timeline, VideoInfo
from harness.loading.plan import Catalog, Ids, Locality
from harness.loading.shuffle import uniform
from harness.storage.location import Location

# These three shape the plan, so changing them would break stored checkpoints.
_MAX_CHUNK_CLIPS = 64
_MAX_CHUNK_BYTES = 40_000_000
# Opening a file and decoding into the next GOP cost a few frames, so short GOPs share a chunk.
_CHUNK_FRAMES = 60
_ROUNDING = 1e-3  # of a frame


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
            for file, timeline in self._timelines():
                self.ticks[file] = max(1, math.ceil(timeline.seconds * config.fps))
        self.first_clips: Ids = np.concatenate([[0], np.cumsum(self.counts(config.span))])
        self.copy: Copy | None = None  # under `data.layout`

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
        """Return the ticks before these frames of these files, going by their stated rates."""
        ticks = frames * (self.config.fps or 0) / self.videos["fps"].to_numpy()[files]
        return np.ceil(ticks - _ROUNDING).astype(np.int64)  # type: ignore[no-any-return]

    def _timelines(self) -> Iterator[tuple[int, Timeline]]:
        """Yield the files that don't keep to their stated rate, if clips are cut by time."""
        if self.config.fps:
            stored = self.videos["timeline"]
            for file in np.flatnonzero(pc.binary_length(stored).to_numpy()).tolist():
                yield file, Timeline.from_bytes(stored[file].as_py())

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
        return Original(info.height, info.width, frames)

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
        if stored := self.videos["timeline"][file].as_py():
            return Timeline.from_bytes(stored).frames_at(seconds)
        return self._frames_at_stated_rate(file, seconds)

    def _frames_at_stated_rate(self, file: int, seconds: Any) -> Ids:
        frames: Ids = (seconds * self.videos["fps"][file].as_py() + _ROUNDING).astype(np.int64)
        return frames

    def catalog(self, bucketed: bool) -> Catalog:
        """Return what a sampler needs to know about the clips."""
        config = self.config
        keyframes = self.videos["key_numbers"]
        key_files = pc.list_parent_indices(keyframes).to_numpy()
        key_numbers = pc.list_flatten(keyframes).to_numpy().clip(0)
        if config.clips_per_video:  # its clips may be anywhere, so a file is one stretch
            key_files = np.arange(len(self.videos))
            key_numbers = np.zeros_like(key_files)
        elif config.fps:  # where the rate varies, a chunk only starts near its keyframe
            key_numbers = self._ticks_before(key_numbers, key_files)
        bounds, files = cut_chunks(
            self.first_clips, key_files, key_numbers, config.clip_step, self._chunk_clips
        )
        return Catalog(
            int(bounds[-1]),
            math.prod(config.clip_shape),
            self._fingerprint(bounds),
            Locality(bounds, files),
            extents=self._extents() if bucketed else None,
        )

    @property
    def _chunk_clips(self) -> int:
        """The most clips in a chunk."""
        return max(1, min(_MAX_CHUNK_CLIPS, _MAX_CHUNK_BYTES // math.prod(self.config.clip_shape)))

    def _fingerprint(self, bounds: Ids) -> str:
        # Neither the folder nor modification times count: a copy of the data resumes the same run.
        digest = hashlib.sha256(self._listing_digest().encode())
        columns = (self.videos[key].to_numpy() for key in ("checksum", "orientation"))
        for numbers in (*columns, self.ticks, bounds):
            digest.update(np.asarray(numbers, "<i8").tobytes())
        if self.config.fps:
            digest.update(self.videos["fps"].to_numpy().astype("<f4").tobytes())
        for _, timeline in self._timelines():
            digest.update(timeline.durations.astype("<f4").tobytes())
        return digest.hexdigest()[:16]

    def v1_fingerprints(self) -> list[str]:
        """Return the fingerprint in a state of version 1, unless its ids meant other frames.

        Such a state took each video's length from its stated rate. It took the frames' times from
        that rate too, except in a video that had a `variable_rate` and true presentation times.
        """
        config = self.config
        stated_ticks = self._ticks_before(self.videos["frames"].to_numpy(), slice(None))
        for file, timeline in self._timelines():
            if config.clips_per_video and stated_ticks[file] != self.ticks[file]:
                return []
            info = self.video_info(file)
            if not info.variable_rate or info.stamps == "none":
                seconds = np.arange(self.ticks[file]) / (config.fps or 1)
                stated = np.minimum(self._frames_at_stated_rate(file, seconds), info.frames - 1)
                if not np.array_equal(stated, timeline.frames_at(seconds)):
                    return []
        return [self._listing_digest()]

    def _listing_digest(self) -> str:
        """Digest the files' names and sizes, and how they are cut into clips."""
        digest = hashlib.sha256(b"\0".join(self.videos["name"].to_pylist()))
        config = self.config
        clipping = [config.sequence_length, config.stride, config.clip_step, self._chunk_clips]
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
