"""Decoding audio to mono waveforms at 16 kHz."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from harness.loading.media.pyav_versions import open_container
from harness.loading.media.source import MediaError, Source, open_source

RATE = 16_000
MAX_SECONDS = 4 * 3600


@contextmanager
def _opened(source: Source) -> Iterator[InputContainer]:
    """Open an audio file, and turn any failure inside the block into a MediaError."""
    # The whitelist keeps a playlist that poses as audio from reaching the network.
    options = {"protocol_whitelist": "file"}
    try:
        with open_source(source) as file:
            with open_container(file, options) as container:
                if not container.streams.audio:
                    raise MediaError("has no audio")
                yield container
    except (av.FFmpegError, OSError, ValueError):
        raise MediaError("is damaged or not audio") from None


def audio_seconds(source: Source) -> float:
    """Return the duration from the header, or by decoding if the header doesn't state it."""
    with _opened(source) as container:
        duration = container.duration
    seconds = duration / av.time_base if duration else len(decode_audio(source)) / RATE
    if seconds > MAX_SECONDS:
        raise MediaError(f"is longer than the limit of {MAX_SECONDS // 3600} hours")
    return seconds


def decode_audio(source: Source) -> NDArray[np.float32]:
    """Return the mean of the channels. FFmpeg's own downmix would be louder than its input."""
    resampler = av.AudioResampler("fltp", rate=RATE)
    with _opened(source) as container:
        frames = chain(container.decode(audio=0), [None])  # None flushes the resampler
        parts = [
            out.to_ndarray().mean(axis=0) for frame in frames for out in resampler.resample(frame)
        ]
    if not parts:
        raise MediaError("has no audio")
    return np.concatenate(parts, dtype=np.float32)
