"""A row's tokens, and what fills its media slots, from its text and its media's headers alone.

Indexing lengths and reading both go through this, so they can't disagree.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.data.zoe_mix.rows import KINDS, PLACEHOLDER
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
LABELLED, TILE_START, AUDIO_SLOT, SHRUNK = 1, 2, 4, 8


@dataclass
class Picture:
    source: Source
    info: ImageInfo
    tiling: Tiling = field(init=False)

    @property
    def tiles(self) -> int:
        return self.tiling.tiles

    @property
    def extent(self) -> Shape:
        return 1, self.info.height, self.info.width


@dataclass
class Film:
    source: Location
    info: VideoInfo
    frames: list[int]

    @property
    def tiles(self) -> int:
        return len(self.frames)

    @property
    def extent(self) -> Shape:
        return self.info.frames, self.info.height, self.info.width


class Sound(NamedTuple):
    source: Source
    slots: int


class Layout(NamedTuple):
    tokens: NDArray[np.int32]  # [length, 2]: ids and flags
    visuals: list[Picture | Film]  # in the order of their placeholders
    sounds: list[Sound]


class _Span(NamedTuple):
    content: list[int] | Picture | Film | int  # token ids, a visual, or so many audio slots
    labelled: bool = False


@contextmanager
def naming(source: Source) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise RowError(
            f"{'embedded media' if isinstance(source, bytes) else source} {error}"
        ) from None


@dataclass(frozen=True)
class Layouts:
    config: ZoeMixConfig
    tokenizer: ChatTokenizer
    bucketed: bool  # a visual then has one token, and no tiles

    def of(self, file: RowFile, row: dict[str, Any]) -> Layout:
        encode, media = self.tokenizer.encode, {kind: iter(row[kind]) for kind in KINDS}
        spans: list[_Span] = []
        visuals, sounds = [], []
        for message in row["messages"]:
            assistant = message["role"] == "assistant"
            body = []
            for number, piece in enumerate(PLACEHOLDER.split(message["content"])):
                if number % 2 == 0:
                    body.append(_Span(encode(piece), assistant))
                elif isinstance(
                    probed := self._probe(piece, file.source(next(media[piece]))), Sound
                ):
                    sounds.append(probed)
                    body.append(_Span(probed.slots))
                else:
                    visuals.append(probed)
                    body.append(_Span(probed))
            if assistant and self.config.text_audio_interval_ratio:
                body = _interleaved(body, self.config.text_audio_interval_ratio)
            header = [self.tokenizer.start, *encode(message["role"] + "\n")]
            spans += [
                _Span(header),
                *body,
                _Span([self.tokenizer.end], assistant),
                _Span(encode("\n")),
            ]

        shrunk = self._choose_grids(spans, [v for v in visuals if isinstance(v, Picture)])
        tokens = self._tokens(spans)
        tokens[0, 1] |= SHRUNK * shrunk
        return Layout(tokens, visuals, sounds)

    def _probe(self, kind: str, source: Source) -> Picture | Film | Sound:
        config = self.config
        with naming(source):
            if kind == "image":
                return Picture(source, probe_image(source))
            if kind == "audio":
                slots = math.ceil(audio_seconds(source) * config.audio_tokens_per_second)
                return Sound(source, max(1, slots))
            assert not isinstance(source, bytes)
            require_file(source)
            info = probe_video(source)
        frames = sampled_frames(info.frames, info.fps, config.max_num_frame, config.max_fps)
        return Film(source, info, frames)

    def _length(self, span: _Span) -> int:
        content = span.content
        if isinstance(content, list | int):
            return content if isinstance(content, int) else len(content)
        return 1 if self.bucketed else content.tiles * self.config.image_token_length

    def _choose_grids(self, spans: list[_Span], pictures: list[Picture]) -> bool:
        """Give pictures the largest grids at which the row fits. True if they had to shrink."""
        config = self.config
        choose = anyres if config.process_type == "anyres" else dynamic
        for most in range(config.max_patch_grid, 0, -1):
            least = min(config.min_patch_grid, most)
            for picture in pictures:
                picture.tiling = choose(*picture.extent[1:], config.image_size, least, most)
            if (length := sum(map(self._length, spans))) <= config.max_length:
                return most < config.max_patch_grid
        even = " even with one tile for each image," if pictures else ""
        raise RowError(f"has {length:,} tokens,{even} over data.max_length={config.max_length}")

    def _tokens(self, spans: list[_Span]) -> NDArray[np.int32]:
        tokens, end = np.zeros((sum(map(self._length, spans)), 2), np.int32), 0
        for span in spans:
            own = tokens[end : (end := end + self._length(span))]
            if isinstance(span.content, list):
                own[:, 0], own[:, 1] = span.content, LABELLED * span.labelled
            elif isinstance(span.content, int):
                own[:] = self.tokenizer.audio, AUDIO_SLOT
            else:
                own[:, 0] = self.tokenizer.image
                own[:: self.config.image_token_length, 1] = 0 if self.bucketed else TILE_START
        return tokens


def _interleaved(body: list[_Span], ratio: list[int]) -> list[_Span]:
    """A turn's text and audio slots in alternating stretches; the last pair of counts repeats."""
    slots = sum(span.content for span in body if isinstance(span.content, int))
    if not slots:
        return body
    text = [id_ for span in body if isinstance(span.content, list) for id_ in span.content]
    spans = [span for span in body if isinstance(span.content, Picture | Film)]
    counts, done = chain(ratio, cycle(ratio[-2:])), 0
    while done < len(text) or slots:
        spans.append(_Span(text[done : (done := done + next(counts))], labelled=True))
        spans.append(_Span(taken := min(slots, next(counts))))
        slots -= taken
    return spans
