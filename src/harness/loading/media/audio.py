"""Decoding audio to mono waveforms at 16 kHz."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from harness.loading.media.pyav_versions import open_container
from harness.loading.media.source import MediaError, Source, open_source

RATE = 16_000
MAX_SECONDS = 4 * 3600
_TOO_LONG = f"is longer than the limit of {MAX_SECONDS // 3600} hours"
_PADDING_S = 0.12  # that an encoder may add, and a header leave out
_MOST_BAD_PACKETS = 4
_TAG_STARTS = (b"ID3", b"TAG", b"APETAGEX")
_SOUND_LOST = "A moment of the sound is damaged, and is left out."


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
    """Return the header's duration if the packets bear it out, and else the decoded sound's."""
    with _opened(source) as container:
        stream, stated = container.streams.audio[0], (container.duration or 0) / av.time_base
        ticks = sum(packet.duration or 0 for packet in container.demux(stream))
        counted = float(ticks * (stream.time_base or 0))
    if counted > MAX_SECONDS:
        raise MediaError(_TOO_LONG)
    if stated and abs(stated - counted) <= _PADDING_S:
        return stated
    return len(decode_audio(source)) / RATE


def decode_audio(
    source: Source, warn: Callable[[str], None] = lambda warning: None
) -> NDArray[np.float32]:
    """Return the mean of the channels. FFmpeg's own downmix would be louder than its input."""
    parts, samples = [], 0
    with _opened(source) as container:
        # Files that were joined may change their rate or channels on the way.
        for _, frames in groupby(_frames(container, warn), _format_of):
            resampler = av.AudioResampler("fltp", rate=RATE)
            for frame in chain(frames, [None]):  # None flushes the resampler
                for out in resampler.resample(frame):
                    parts.append(out.to_ndarray().mean(axis=0))
                    samples += out.samples
                if samples > MAX_SECONDS * RATE:
                    raise MediaError(_TOO_LONG)
    if not parts:
        raise MediaError("has no audio")
    return np.concatenate(parts, dtype=np.float32)


def _format_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _frames(container: InputContainer, warn: Callable[[str], None]) -> Iterator[av.AudioFrame]:
    """Decode the sound, and pass over a few bad packets. Joined files have tags in such packets."""
    failures = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (failures := failures + 1) > _MOST_BAD_PACKETS:
                raise
            if not bytes(packet).startswith(_TAG_STARTS):
                warn(_SOUND_LOST)
            continue
        for frame in frames:
            frame.pts = None  # the sound is taken as it comes, whatever its timestamps say
            yield frame
