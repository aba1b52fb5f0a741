"""Cut documents into short spans of Chinese as a user types them, and turn those into batches.

A worker sends a piece's tokens and a few numbers for each sample, which is a hundredth of the size
of the samples' rows. The rows are gathered from them only when a batch is cut.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.data.pinyin_stream.vocabulary import (
    MAX_SYLLABLE_LETTERS,
    Vocabulary,
    readable,
    syllables,
)
from harness.loading.plan import IGNORE_INDEX, PLACE_BITS, Ids
from harness.loading.shuffle import uniform
from harness.loading.workload import Block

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


_ROW_LENGTH = 128
_HISTORY_LENGTH = MAX_SPAN_LENGTH + 1
_MAX_AFTER = 32  # characters of context after the span
# A row has eight segments: [CLS], before, [SEP], typed, [SEP], after, [SEP] and padding.
_SEGMENT_TYPES = np.array([0, 0, 0, 1, 1, 2, 2, 0])
_SPECIAL_TOKENS = 4
# A pool's tokens start with a whole row of padding, [CLS] and [SEP], at these positions.
_PAD, _START, _SEPARATOR = 0, _ROW_LENGTH, _ROW_LENGTH + 1


def encode(spans: Spans, vocabulary: Vocabulary) -> dict[str, NDArray[np.int32]]:
    """Return the two arrays of a piece's block.

    `tokens` holds the piece's text and then all its typed letters. `samples` has seven columns:
    where the span and its typed letters start in `tokens`; the lengths of the span, the typed
    letters, the context before and the context after; and the characters chosen so far.
    """
    starts, lengths, typed_lengths = spans.starts, spans.lengths, spans.typed_lengths
    document_starts = spans.document_starts[spans.documents]
    document_ends = spans.document_starts[spans.documents + 1] - 1  # without the line break
    after = np.minimum(document_ends - starts - lengths, _MAX_AFTER)
    room_before = _ROW_LENGTH - _SPECIAL_TOKENS - typed_lengths - after
    before = np.minimum(starts - document_starts, room_before)
    typed_starts = len(spans.text) + np.cumsum(typed_lengths) - typed_lengths

    # A span of k characters gives k + 1 samples, in which 0 to k characters have been chosen.
    # The last column first holds the number of the span's first sample, to count from.
    counts = lengths + 1
    first_samples = np.cumsum(counts) - counts
    columns = [starts, typed_starts, lengths, typed_lengths, before, after, first_samples]
    samples = np.repeat(np.column_stack(columns).astype(np.int32), counts, axis=0)
    samples[:, -1] = np.arange(len(samples)) - samples[:, -1]
    return {"tokens": vocabulary.ids[np.concatenate([spans.text, spans.typed])], "samples": samples}


class SamplePool:
    """The samples of several pieces, from which any can be gathered into rows of a batch."""

    def __init__(self, blocks: Sequence[Block], vocabulary: Vocabulary) -> None:
        tokens = [np.array([0] * _ROW_LENGTH + [vocabulary.start, vocabulary.separator])]
        samples, ids = [], []
        for block in blocks:
            block_samples = np.array(block.arrays["samples"].numpy())
            block_samples[:, :2] += sum(map(len, tokens))  # now positions in the pool's tokens
            tokens.append(block.arrays["tokens"].numpy())
            samples.append(block_samples)
            ids.append((int(block.ids[0]) << PLACE_BITS) + np.arange(len(block_samples)))
        self._tokens = np.concatenate(tokens, dtype=np.int64)
        self._samples = np.concatenate(samples)
        self.ids: Ids = np.concatenate(ids)

    def take(self, rows: Ids) -> dict[str, Any]:
        """Return the batch arrays of the samples at these positions in the pool."""
        start, typed_start, length, typed_length, before, after, chosen = self._samples[rows].T
        used = _SPECIAL_TOKENS + before + typed_length + after
        segments = [  # where each starts in the pool's tokens, and its length
            (_START, 1),
            (start - before, before),
            (_SEPARATOR, 1),
            (typed_start, typed_length),
            (_SEPARATOR, 1),
            (start + length, after),
            (_SEPARATOR, 1),
            (_PAD, _ROW_LENGTH - used),
        ]
        sources, counts = np.empty((2, len(rows), len(segments)), np.int64)
        for number, (source, count) in enumerate(segments):
            sources[:, number] = source
            counts[:, number] = count
        # Expand all segments into the position of each token, so that one gather builds the rows.
        counts = counts.ravel()
        destinations = np.cumsum(counts) - counts
        positions = np.repeat(sources.ravel() - destinations, counts)
        positions += np.arange(len(positions))
        types = np.repeat(np.tile(_SEGMENT_TYPES, len(rows)), counts)

        steps = np.arange(_HISTORY_LENGTH)
        history = np.where(steps < chosen[:, None], start[:, None] + steps, _PAD)
        return {
            "input_ids": self._tokens.take(positions).reshape(-1, _ROW_LENGTH),
            "token_type_ids": types.reshape(-1, _ROW_LENGTH),
            "attention_mask": np.arange(_ROW_LENGTH) < used[:, None],
            "history": self._tokens[history],
            "labels": self._tokens[np.where(chosen < length, start + chosen, _PAD)],
        }


def join_parts(parts: Sequence[dict[str, Any]], size: int) -> dict[str, NDArray[Any]]:
    """Concatenate results of `SamplePool.take`, and pad them to `size` samples."""
    missing = size - sum(len(part["labels"]) for part in parts)
    if missing:
        padding = {
            "input_ids": np.zeros((missing, _ROW_LENGTH), np.int64),
            "token_type_ids": np.zeros((missing, _ROW_LENGTH), np.int64),
            "attention_mask": np.zeros((missing, _ROW_LENGTH), bool),
            "history": np.zeros((missing, _HISTORY_LENGTH), np.int64),
            "labels": np.full(missing, IGNORE_INDEX),
        }
        parts = [*parts, padding]
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
