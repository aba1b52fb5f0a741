"""Numbering the clips of indexed videos, and grouping them into chunks that start at keyframes."""

import hashlib
import math
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.bdd_video.index import INFO_FIELDS
from harness.loading.media.video_decode import VideoInfo
from harness.loading.plan import Catalog, Ids, Locality
from harness.storage.location import Location

# These three shape the plan, so changing them would break stored checkpoints.
_MAX_CHUNK_CLIPS = 64
_MAX_CHUNK_BYTES = 40_000_000
# Opening a file and decoding into the next GOP cost a few frames, so short GOPs share a chunk.
_CHUNK_FRAMES = 60


class ClipTable:
    """Tells which file and which frames each clip id stands for. It reads no video.

    `videos` holds the index rows of the files that have a clip, and a file's number is its row.
    File f has the ids from `first_clips[f]` up to `first_clips[f + 1]`.
    """

    def __init__(self, root: Location, videos: pa.Table, config: BddVideoConfig) -> None:
        self.root = root
        self.videos = videos
        self.config = config
        self.first_clips: Ids = np.concatenate([[0], np.cumsum(self.counts(config.span))])

    def counts(self, span: int) -> Ids:
        """Return the number of clips in each file, if a clip needs `span` frames."""
        counts: Ids = (self.videos["frames"].to_numpy() - span) // self.config.clip_step + 1
        return counts

    def path(self, file: int) -> Location:
        return self.root / os.fsdecode(self.videos["name"][file].as_py())

    def paths(self) -> list[Location]:
        return [self.root / os.fsdecode(name) for name in self.videos["name"].to_pylist()]

    def video_info(self, file: int) -> VideoInfo:
        return VideoInfo(**{key: self.videos[key][file].as_py() for key in INFO_FIELDS})

    def locate(self, ids: Ids) -> tuple[int, Ids]:
        """Return the one file that holds these clips, and their frame numbers, [clips, length]."""
        file = int(np.searchsorted(self.first_clips, ids[0], side="right")) - 1
        starts = (ids - self.first_clips[file]) * self.config.clip_step
        return file, starts[:, None] + np.arange(0, self.config.span, self.config.stride)

    def catalog(self, bucketed: bool) -> Catalog:
        """Return what a sampler needs to know about the clips."""
        clip_bytes = math.prod(self.config.clip_shape)
        longest = max(1, min(_MAX_CHUNK_CLIPS, _MAX_CHUNK_BYTES // clip_bytes))
        keyframes = self.videos["key_numbers"]
        bounds, files = cut_chunks(
            self.first_clips,
            key_files=pc.list_parent_indices(keyframes).to_numpy(),
            key_numbers=pc.list_flatten(keyframes).to_numpy().clip(0),
            step=self.config.clip_step,
            longest=longest,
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
