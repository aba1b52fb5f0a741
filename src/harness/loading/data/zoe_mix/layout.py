"""Work out a row's tokens, and the media that fill its slots, without decoding any media.

That takes the tokenizer with its special tokens, and the geometry of tiles: how an image is cut,
and which frames of a video are taken. Measuring lengths and reading rows both use this module, so
they can't disagree.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, chain, cycle, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models

from harness.loading.data.tokenizer_file import (
    TextEncoder,
    as_version_0_writes,
    parse_tokenizer,
    read_tokenizer,
)
from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.data.zoe_mix.conversation import MEDIA_KINDS, is_url, split_placeholders
from harness.loading.data.zoe_mix.records import RowError
from harness.loading.data.zoe_mix.row_file import RowFile
from harness.loading.media.audio import audio_seconds
from harness.loading.media.image import ImageInfo, probe_image
from harness.loading.media.source import MediaError, Source, require_file
from harness.loading.media.video_file import Timeline, VideoInfo, read_timeline
from harness.loading.media.video_probe import probe_video
from harness.loading.plan import Ids, Shape
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.storage.location import Location
from harness.system.errors import InputError

_SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|audio_pad|>")
_BYTES_FINGERPRINT = "ecf914fd60d5cb24"  # stored loader states hold it


class ChatTokenizer:
    """The tokenizer that `data.tokenizer` names. `bytes` and None give a token for each byte.

    `start`, `end`, `image` and `audio` are the ids of the special tokens. `added` lists those that
    the user's tokenizer lacked.
    """

    def __init__(self, name: str | None, context: IndexContext) -> None:
        self._name = None if name == "bytes" else name
        self.fingerprint = _BYTES_FINGERPRINT
        try:
            if self._name:
                text = read_tokenizer(self._name, "data.tokenizer", context)
                tokenizer = parse_tokenizer(text)
                # It is of the file, since `to_str` differs between versions of `tokenizers`.
                self.fingerprint = digest(json.dumps(json.loads(text), sort_keys=True))
            else:
                tokenizer = _byte_tokenizer()
            self._encoder = TextEncoder(tokenizer, _SPECIAL_TOKENS)
        except ValueError as error:
            raise InputError(f"data.tokenizer={name} is no tokenizer.json: {error}") from None
        self.added = self._encoder.added if self._name else []
        self.start, self.end, self.image, self.audio = self._encoder.special_ids

    def v1_fingerprints(self, context: IndexContext) -> list[str]:
        """Return the fingerprints in states of version 1, under this `tokenizers` and under 0.x."""
        if not self._name:
            return [_BYTES_FINGERPRINT]
        text = read_tokenizer(self._name, "data.tokenizer", context)
        tokenizer = parse_tokenizer(text)
        ids = TextEncoder(tokenizer, _SPECIAL_TOKENS).special_ids
        special_tokens = dict(zip(_SPECIAL_TOKENS, ids, strict=True))
        return [digest(tokenizer.to_str()), digest(as_version_0_writes(text, special_tokens))]

    def warnings(self) -> list[str]:
        ids = dict(zip(_SPECIAL_TOKENS, self._encoder.special_ids, strict=True))
        if not self.added:
            return []
        tokens = ", ".join(f"{token} (id {ids[token]})" for token in self.added)
        return [
            f"The tokenizer lacks {tokens}, which got new ids after its vocabulary. The model's "
            f"embedding needs at least {max(ids.values()) + 1} rows."
        ]

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text) if text else []


def _byte_tokenizer() -> Tokenizer:
    """Return a tokenizer in which id 0 pads, and id b + 1 is the UTF-8 byte b."""
    vocabulary = {"<|pad|>": 0} | {f"<0x{byte:02X}>": byte + 1 for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


class Tiling(NamedTuple):
    """A grid of square tiles, and the height and width of the image that is centred on it."""

    rows: int
    columns: int
    height: int
    width: int

    @property
    def has_overview(self) -> bool:
        """Whether a view of the whole image comes before the grid."""
        return self.rows * self.columns > 1

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + self.has_overview

    def corner(self, size: int) -> tuple[int, int]:
        """Return the image's top and left offsets on a grid whose tiles have this side."""
        return (self.rows * size - self.height) // 2, (self.columns * size - self.width) // 2


def fit(height: int, width: int, rows: int, columns: int, size: int) -> Tiling:
    """Scale an image to be as large as the grid allows, keeping its aspect ratio."""
    scale = min(Fraction(rows * size, height), Fraction(columns * size, width))
    return Tiling(rows, columns, math.ceil(height * scale), math.ceil(width * scale))


@lru_cache(4096)
def anyres(height: int, width: int, size: int, min_grid: int, max_grid: int) -> Tiling:
    """Choose the grid that keeps the most pixels of an image, and of those the smallest.

    `min_grid` and `max_grid` bound the number of tiles on each side.
    """

    def merit(grid: tuple[int, int]) -> tuple[int, int]:
        rows, columns = grid
        if rows * width <= columns * height:
            kept = rows * size * (width * rows * size // height)
        else:
            kept = columns * size * (height * columns * size // width)
        return min(kept, height * width), -rows * columns

    sides = range(min_grid, max_grid + 1)
    grids = [(rows, columns) for columns in sides for rows in sides]
    return fit(height, width, *max(grids, key=merit), size)


@lru_cache(4096)
def dynamic(height: int, width: int, size: int, min_grid: int, max_grid: int) -> Tiling:
    """Choose the grid with the nearest aspect ratio, and stretch the image to fill it.

    Of grids with that ratio, it takes the largest that the image's pixels would half fill.
    `min_grid` and `max_grid` bound the number of tiles in all.
    """
    sides = range(1, max_grid + 1)
    grids = [(r, c) for r in sides for c in sides if min_grid <= r * c <= max_grid]

    def merit(grid: tuple[int, int]) -> tuple[float, bool, int]:
        rows, columns = grid
        tiles = rows * columns
        half_filled = 2 * height * width > tiles * size * size
        return -abs(columns / rows - width / height), half_filled, tiles if half_filled else -tiles

    rows, columns = max(grids, key=merit)
    return Tiling(rows, columns, rows * size, columns * size)


def sampled_frames(frames: int, fps: float, max_frames: int, max_fps: float) -> list[int]:
    """Return evenly spaced frame numbers: at most `max_frames`, and at most `max_fps` a second."""
    step = max(frames / (max_frames + 1), fps / max_fps)
    numbers = (math.floor(i * step) for i in range(max_frames))
    return [number for number in numbers if number < frames]


def timed_frames(timeline: Timeline, max_frames: int, max_fps: float) -> list[int]:
    """Return the frames on screen at evenly spaced times, for a video whose rate varies."""
    step = max(timeline.seconds / (max_frames + 1), 1 / max_fps)
    times = np.arange(max_frames) * step
    return [int(number) for number in timeline.frames_at(times[times < timeline.seconds])] or [0]


# Each token has an id and these flags.
LABELLED = 1  # the model is trained to predict it
TILE_START = 2  # it is the first token of a tile
AUDIO_SLOT = 4
SHRUNK = 8  # on a row's first token: its images got smaller grids, to fit data.max_length

MAX_TEXT_BYTES = 8 * 10**6  # in a row. A tokenizer needs over 100 bytes of memory for each token


class TooLongError(RowError):
    def __init__(self, why: str) -> None:
        super().__init__(why, "Pass data.too_long=skip or data.too_long=truncate.")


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
    is_cut: bool = False  # by `data.too_long=truncate`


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
        config, encode = self.config, self.tokenizer.encode
        truncates, is_huge = config.too_long == "truncate", row["text_bytes"] > MAX_TEXT_BYTES
        if is_huge and not truncates:
            raise TooLongError(f"the row is past the limit of {MAX_TEXT_BYTES // 10**6} MB of text")
        unplaced = {kind: iter(row[kind]) for kind in MEDIA_KINDS}
        spans: list[_Span] = []
        visuals, audios = [], []
        messages = _first_bytes(row["messages"]) if is_huge else row["messages"]
        for message, is_trained in zip(messages, row["trained"], strict=False):
            body = []
            for piece in split_placeholders(message["content"], row["text_tags"]):
                if isinstance(piece, str):
                    body.append(_Span(encode(piece), labelled=is_trained))
                    continue
                if is_url((item := next(unplaced[piece.kind]))["path"]):
                    raise RowError(f"its {piece.kind} is a URL, which is never fetched")
                media = self.probe(piece.kind, file.source(item))
                if isinstance(media, Audio):
                    audios.append(media)
                    body.append(_Span(media.slots))
                else:
                    visuals.append(media)
                    body.append(_Span(media))
            if message["role"] == "assistant" and config.text_audio_interval_ratio:
                body = _interleave(body, config.text_audio_interval_ratio, is_trained)
            spans += [
                _Span([self.tokenizer.start, *encode(message["role"] + "\n")]),
                *body,
                _Span([self.tokenizer.end], labelled=is_trained),
                _Span(encode("\n")),
            ]

        images = [visual for visual in visuals if isinstance(visual, Image)]
        shrunk = self._choose_grids(spans, images)
        length = sum(map(self._length, spans))
        if length > config.max_length and not truncates:
            even = " even with one tile for each image," if images else ""
            raise TooLongError(
                f"the row has {length:,} tokens,{even} over data.max_length={config.max_length}"
            )
        layout = Layout(self._tokens(spans), visuals, audios)
        if shrunk:
            layout.tokens[0, 1] |= SHRUNK
        return self._cut(layout, spans) if length > config.max_length or is_huge else layout

    def rows_that_may_not_fit(self, file: RowFile) -> Ids:
        """Return the rows for which a cheap upper bound on the length is over `data.max_length`.

        The bound needs no tokenizer and opens no media. It takes a token for each byte of text, one
        tile for an image, which can shrink to that, and the most frames for a video. A sound may
        have any length.
        """
        config = self.config
        tiles = file.media_counts("image") + file.media_counts("video") * config.max_num_frame
        bound = (
            file.column("text_bytes").fill_null(0).to_numpy() + tiles * config.image_token_length
        )
        return np.flatnonzero((bound > config.max_length) | (file.media_counts("audio") > 0))

    def _cut(self, layout: Layout, spans: list[_Span]) -> Layout:
        """Cut a row to `data.max_length`, or to before the media that would be cut in two."""
        starts = pairwise(accumulate(map(self._length, spans), initial=0))
        pairs = zip(spans, starts, strict=True)
        visuals = [ends for span, ends in pairs if isinstance(span.content, Image | Video)]
        slots = np.flatnonzero(layout.tokens[:, 1] & AUDIO_SLOT)
        counts = pairwise(accumulate((audio.slots for audio in layout.audios), initial=0))
        audios = [(slots[first], slots[last - 1] + 1) for first, last in counts]
        cut = self.config.max_length
        for start, end in sorted(visuals + audios, reverse=True):
            cut = start if start < cut < end else cut
        return Layout(
            layout.tokens[:cut].copy(),
            layout.visuals[: sum(end <= cut for _, end in visuals)],
            layout.audios[: sum(end <= cut for _, end in audios)],
            is_cut=True,
        )

    def probe(self, kind: str, source: Source) -> Visual | Audio:
        """Return what a row's layout needs to know of one piece of media."""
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
            timeline = None if self.bucketed else read_timeline(source, info)
        limits = config.max_num_frame, config.max_fps
        if timeline:
            return Video(source, info, timed_frames(timeline, *limits))
        return Video(source, info, sampled_frames(info.frames, info.fps, *limits))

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
            if sum(map(self._length, spans)) <= config.max_length:
                break
        return bool(images) and max_grid < config.max_patch_grid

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


def _first_bytes(messages: list[dict[str, str]]) -> Iterator[dict[str, str]]:
    """Yield as much of these messages as may be tokenized."""
    left = MAX_TEXT_BYTES
    for message in messages:
        content = message["content"][:left].encode()[:left]
        yield message | {"content": content.decode(errors="ignore")}
        if not (left := left - len(content)):
            return


def _interleave(body: list[_Span], ratio: list[int], labelled: bool) -> list[_Span]:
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
        spans += [_Span(text[start:end], labelled), _Span(slots)]
        start = end
        slots_left -= slots
    return spans
