"""Cutting each video's clips into runs that begin at keyframes."""

import numpy as np

from harness.loading.plan import Ids

# Opening a file and decoding into the next GOP cost a few frames, so short GOPs share a run.
_RUN_FRAMES = 60


def cut_runs(
    first_clips: Ids, key_files: Ids, key_numbers: Ids, step: int, longest: int
) -> tuple[Ids, Ids]:
    """The bounds of the runs, and each one's file.

    File f has clips first_clips[f] up to first_clips[f + 1], one every `step` frames. Its
    keyframes, in order and starting at frame 0, are the `key_numbers` where `key_files` is f.
    """
    stretches = key_numbers // _RUN_FRAMES
    is_leader = np.ones(len(stretches), bool)
    is_leader[1:] = (stretches[1:] != stretches[:-1]) | (key_files[1:] != key_files[:-1])
    files = key_files[is_leader]
    starts = np.minimum(
        first_clips[files] - (-key_numbers[is_leader] // step), first_clips[files + 1]
    )

    # A stretch with no clip gives no run, and one with too many gives several of like length.
    lengths = np.diff(starts, append=first_clips[-1])
    pieces = -(-lengths // longest)
    whole = np.repeat(np.arange(len(starts)), pieces)
    piece = np.arange(len(whole)) - (np.cumsum(pieces) - pieces)[whole]
    bounds = starts[whole] + piece * lengths[whole] // pieces[whole]
    return np.append(bounds, first_clips[-1]), files[whole]
