"""Cut documents into short spans of Chinese characters, and choose how a user types each."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.data.pinyin_stream.readings import MAX_SYLLABLE_LETTERS, readable, syllables
from harness.loading.plan import Ids
from harness.loading.shuffle import uniform

MAX_SPAN_LENGTH = 7
# The chance that a syllable is typed as its initial, in a span typed in full, as initials or mixed.
_INITIAL_CHANCES = np.array([0, 1, 0.5])


class Spans(NamedTuple):
    """The spans of one piece. Positions are in `text`."""

    text: NDArray[np.uint32]  # the documents' code points, with a line break after each document
    document_starts: Ids  # followed by the end of the last document
    documents: Ids  # the document that holds each span
    starts: Ids
    lengths: Ids
    syllables: NDArray[np.uint8]  # a row of letters for each character of the spans, in order
    typed: NDArray[np.uint8]  # the typed letters of all spans, in order
    typed_lengths: Ids


def cut_spans(texts: list[str], odds: tuple[float, ...], seed: int, epoch: int) -> Spans:
    """Cut the documents so that each readable character is in exactly one span.

    `odds` weighs the three ways of typing a span: in full, as initials, and mixed.
    """
    joined = "".join(f"{text}\n" for text in texts)
    code_points = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    document_starts = np.cumsum([0, *(len(text) + 1 for text in texts)])

    # From here on, only readable characters are numbered. `positions` maps them back to the text.
    positions = np.flatnonzero(readable()[code_points])
    documents = np.searchsorted(document_starts, positions, side="right") - 1
    phrase_starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1)
    phrase_lengths = np.diff(phrase_starts, append=len(positions))
    phrases = zip(positions[phrase_starts].tolist(), phrase_lengths.tolist(), strict=True)
    readings = syllables([joined[start : start + length] for start, length in phrases])

    # A character's random draws depend on its document's text, and not on the file or encoding.
    checksums = [zlib.crc32(text.encode(errors="surrogatepass")) for text in texts]
    offsets = positions - document_starts[documents]
    keys = (np.array(checksums, np.int64)[documents] << 24) + offsets

    # Draw the end of a span from every character, and keep the spans that follow one another.
    drawn_lengths = 1 + (uniform(keys, "length", seed, epoch) * MAX_SPAN_LENGTH).astype(np.int64)
    phrase_ends = np.repeat(phrase_starts + phrase_lengths, phrase_lengths)
    ends = np.minimum(np.arange(len(positions)) + drawn_lengths, phrase_ends)
    starts = _consecutive_starts(ends.tolist())
    lengths = ends[starts] - starts

    draws = uniform(keys[starts], "way", seed, epoch) * sum(odds)
    ways = np.searchsorted(np.cumsum(odds)[:-1], draws, side="right")
    initial_chances = np.repeat(_INITIAL_CHANCES[ways], lengths)
    initial_only = uniform(keys, "initial", seed, epoch) < initial_chances
    is_dropped = initial_only[:, None] & (np.arange(MAX_SYLLABLE_LETTERS) > 0)
    is_typed = (readings != 0) & ~is_dropped
    typed_ends = np.cumsum(is_typed.sum(axis=1))[starts + lengths - 1]
    return Spans(
        text=code_points,
        document_starts=document_starts,
        documents=documents[starts],
        starts=positions[starts],
        lengths=lengths,
        syllables=readings,
        typed=readings[is_typed],
        typed_lengths=np.diff(typed_ends, prepend=0),
    )


def _consecutive_starts(ends: list[int]) -> Ids:
    """Return where spans start, if the first starts at 0 and one from i ends at `ends[i]`."""
    starts = []
    start, count = 0, len(ends)
    while start < count:
        starts.append(start)
        start = ends[start]
    return np.array(starts, np.int64)
