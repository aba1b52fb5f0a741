"""Work out a row's tokens, and the media that fill its slots, without decoding any media.

Measuring lengths and reading rows both use this module, so they can't disagree.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, cycle
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import MEDIA_KINDS, PLACEHOLDER
from harness.loading.data.zoe_mix.tiling import Tiling, anyres, dynamic, sampled_frames
from harness.loading.data.zoe_mix.tokenizer import ChatTokenizer
from harness.loading.media.audio import audio_seconds
from harness.loading.media.image import ImageInfo, probe_image
from harness.loading.media.source import MediaError, Source, require_file
from harness.loading.media.video_decode import VideoInfo
from harness.loading.media.video_probe import probe_video
from harness.loading.plan import Shape
from harness.storage.location import Location

# Each token has an id and these flags.
LABELLED = 1  # the model is trained to predict it
TILE_START = 2  # it is the first token of a tile
AUDIO_SLOT = 4
SHRUNK = 8  # on a row's first token: its images got smaller grids, to fit data.max_length


@dataclass
class Image:
    """An image in a row, and how it is cut into tiles."""

    source: Source
    info: ImageInfo
    tiling: Tiling = field(init=False)  # chosen once the rest of the row is known

    @property
    def tiles(self) -> int:
        return self.tiling.tiles

    @property
    def extent(self) -> Shape:
        return 1, self.info.height, self.info.width


@dataclass
class Video:
    """A video in a row, and the frames that are taken from it as one tile each."""

    source: Location
    info: VideoInfo
    frames: list[int]

    @property
    def tiles(self) -> int:
        return len(self.frames)

    @property
    def extent(self) -> Shape:
        return self.info.frames, self.info.height, self.info.width


class Audio(NamedTuple):
    """A recording in a row, and the number of tokens that are reserved for it."""

    source: Source
    slots: int


Visual: TypeAlias = Image | Video


class Layout(NamedTuple):
    """A row's tokens, and its media in the order of their placeholders."""

    tokens: NDArray[np.int32]  # [length, 2]: ids and flags
    visuals: list[Visual]
    audios: list[Audio]


class _Span(NamedTuple):
    """A stretch of a row's tokens."""

    content: list[int] | Visual | int  # token ids, a visual, or a number of audio slots
    labelled: bool = False


@contextmanager
def as_row_error(source: Source) -> Iterator[None]:
    """Turn a MediaError into a RowError that names the media."""
    try:
        yield
    except MediaError as error:
        name = "embedded media" if isinstance(source, bytes) else source
        raise RowError(f"{name} {error}") from None


@dataclass(frozen=True)
class LayoutBuilder:
    """Lays rows out as ChatML, from their text and the headers of their media."""

    config: ZoeMixConfig
    tokenizer: ChatTokenizer
    bucketed: bool  # a visual then has one token, and no tiles

    def build(self, file: RowFile, row: dict[str, Any]) -> Layout:
        """Return the row's layout. Raise RowError if its media are bad or it is too long."""
        encode = self.tokenizer.encode
        unplaced = {kind: iter(row[kind]) for kind in MEDIA_KINDS}
        spans: list[_Span] = []
        visuals, audios = [], []
        for message in row["messages"]:
            is_assistant = message["role"] == "assistant"
            body = []
            # The split gives text, the kind of a placeholder, text, and so on.
            for number, part in enumerate(PLACEHOLDER.split(message["content"])):
                if number % 2 == 0:
                    body.append(_Span(encode(part), labelled=is_assistant))
                    continue
                media = self._probe(part, file.source(next(unplaced[part])))
                if isinstance(media, Audio):
                    audios.append(media)
                    body.append(_Span(media.slots))
                else:
                    visuals.append(media)
                    body.append(_Span(media))
            if is_assistant and self.config.text_audio_interval_ratio:
                body = _interleave(body, self.config.text_audio_interval_ratio)
            spans += [
                _Span([self.tokenizer.start, *encode(message["role"] + "\n")]),
                *body,
                _Span([self.tokenizer.end], labelled=is_assistant),
                _Span(encode("\n")),
            ]

        images = [visual for visual in visuals if isinstance(visual, Image)]
        shrunk = self._choose_grids(spans, images)
        tokens = self._tokens(spans)
        if shrunk:
            tokens[0, 1] |= SHRUNK
        return Layout(tokens, visuals, audios)

    def _probe(self, kind: str, source: Source) -> Visual | Audio:
        config = self.config
        with as_row_error(source):
            if kind == "image":
                return Image(source, probe_image(source))
            if kind == "audio":
                slots = math.ceil(audio_seconds(source) * config.audio_tokens_per_second)
                return Audio(source, max(1, slots))
            assert not isinstance(source, bytes)  # a row that embeds a video is a bad row
            require_file(source)
            info = probe_video(source)
        frames = sampled_frames(info.frames, info.fps, config.max_num_frame, config.max_fps)
        return Video(source, info, frames)

    def _length(self, span: _Span) -> int:
        content = span.content
        if isinstance(content, list):
            return len(content)
        if isinstance(content, int):
            return content
        return 1 if self.bucketed else content.tiles * self.config.image_token_length

    def _choose_grids(self, spans: list[_Span], images: list[Image]) -> bool:
        """Give the images the largest grids at which the row fits, and say whether they shrank."""
        config = self.config
        choose = anyres if config.process_type == "anyres" else dynamic
        for max_grid in range(config.max_patch_grid, 0, -1):
            min_grid = min(config.min_patch_grid, max_grid)
            for image in images:
                height, width = image.info.height, image.info.width
                image.tiling = choose(height, width, config.image_size, min_grid, max_grid)
            length = sum(map(self._length, spans))
            if length <= config.max_length:
                return max_grid < config.max_patch_grid
        even = " even with one tile for each image," if images else ""
        raise RowError(f"has {length:,} tokens,{even} over data.max_length={config.max_length}")

    def _tokens(self, spans: list[_Span]) -> NDArray[np.int32]:
        lengths = [self._length(span) for span in spans]
        tokens = np.zeros((sum(lengths), 2), np.int32)
        start = 0
        for span, length in zip(spans, lengths, strict=True):
            out = tokens[start : start + length]
            start += length
            if isinstance(span.content, list):
                out[:, 0] = span.content
                if span.labelled:
                    out[:, 1] = LABELLED
            elif isinstance(span.content, int):
                out[:] = self.tokenizer.audio, AUDIO_SLOT
            else:
                out[:, 0] = self.tokenizer.image
                if not self.bucketed:
                    out[:: self.config.image_token_length, 1] = TILE_START
        return tokens


def _interleave(body: list[_Span], ratio: list[int]) -> list[_Span]:
    """Rearrange a turn so that its text and its audio slots alternate, after any visuals.

    `ratio` gives the lengths of the stretches, text first. Its last pair repeats.
    """
    slots_left = sum(span.content for span in body if isinstance(span.content, int))
    if not slots_left:
        return body
    text = [id_ for span in body if isinstance(span.content, list) for id_ in span.content]
    spans = [span for span in body if isinstance(span.content, Image | Video)]
    counts = chain(ratio, cycle(ratio[-2:]))
    start = 0
    while start < len(text) or slots_left:
        end = start + next(counts)
        slots = min(slots_left, next(counts))
        spans += [_Span(text[start:end], labelled=True), _Span(slots)]
        start = end
        slots_left -= slots
    return spans
