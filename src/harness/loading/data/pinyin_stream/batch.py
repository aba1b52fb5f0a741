"""From spans to batches.

A worker sends a piece's tokens and a few numbers for each sample: a hundredth of what the samples'
rows would weigh. The rows are gathered from them when a batch is cut.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.loading.data.pinyin_stream.spans import LONGEST, Spans
from harness.loading.data.pinyin_stream.vocabulary import Vocabulary
from harness.loading.plan import PLACE_BITS, Ids
from harness.loading.workload import Block

WIDTH = 128
HISTORY = LONGEST + 1
_MOST_AFTER = 32
_SPECIAL_TOKENS = 4
# A row is [CLS] before [SEP] typed [SEP] after [SEP], and then padding.
_TYPES = np.array([0, 0, 0, 1, 1, 2, 2, 0])
_PAD, _START, _SEPARATOR = 0, WIDTH, WIDTH + 1  # places in a pool's tokens


def encode(spans: Spans, vocabulary: Vocabulary) -> dict[str, NDArray[np.int32]]:
    """`samples` has two places in `tokens`, of the span and of its typing, and then five counts."""
    starts, lengths, typed = spans.starts, spans.lengths, spans.typed_lengths
    first, following = (spans.document_starts[spans.documents + n] for n in (0, 1))
    after = np.minimum(following - 1 - starts - lengths, _MOST_AFTER)
    before = np.minimum(starts - first, WIDTH - _SPECIAL_TOKENS - typed - after)
    typed_starts = len(spans.text) + np.cumsum(typed) - typed
    # The last count is of the characters chosen so far. Here it holds what to subtract for that.
    columns = [
        starts,
        typed_starts,
        lengths,
        typed,
        before,
        after,
        np.cumsum(lengths + 1) - lengths - 1,
    ]
    samples = np.repeat(np.column_stack(columns).astype(np.int32), lengths + 1, axis=0)
    samples[:, -1] = np.arange(len(samples)) - samples[:, -1]
    return {"tokens": vocabulary.ids[np.concatenate([spans.text, spans.typed])], "samples": samples}


class SamplePool:
    def __init__(self, blocks: Sequence[Block], vocabulary: Vocabulary) -> None:
        tokens = [np.array([0] * WIDTH + [vocabulary.start, vocabulary.separator])]
        samples, ids = [], []
        for block in blocks:
            own = np.array(block.arrays["samples"].numpy())
            own[:, :2] += sum(map(len, tokens))
            tokens.append(block.arrays["tokens"].numpy())
            samples.append(own)
            ids.append((int(block.ids[0]) << PLACE_BITS) + np.arange(len(own)))
        self._tokens = np.concatenate(tokens, dtype=np.int64)
        self._samples = np.concatenate(samples)
        self.ids: Ids = np.concatenate(ids)

    def take(self, rows: Ids) -> dict[str, Any]:
        start, typed_start, length, typed, before, after, chosen = self._samples[rows].T
        used = _SPECIAL_TOKENS + before + typed + after
        segments = [
            (_START, 1),
            (start - before, before),
            (_SEPARATOR, 1),
            (typed_start, typed),
            (_SEPARATOR, 1),
            (start + length, after),
            (_SEPARATOR, 1),
            (_PAD, WIDTH - used),
        ]
        sources, counts = np.empty((2, len(rows), len(segments)), np.int64)
        for number, (source, count) in enumerate(segments):
            sources[:, number], counts[:, number] = source, count
        counts = counts.ravel()
        places = np.repeat(sources.ravel() - (np.cumsum(counts) - counts), counts)
        places += np.arange(len(places))
        steps = np.arange(HISTORY)
        history = np.where(steps < chosen[:, None], start[:, None] + steps, _PAD)
        return {
            "input_ids": self._tokens.take(places).reshape(-1, WIDTH),
            "token_type_ids": np.repeat(np.tile(_TYPES, len(rows)), counts).reshape(-1, WIDTH),
            "attention_mask": np.arange(WIDTH) < used[:, None],
            "history": self._tokens[history],
            "labels": self._tokens[np.where(chosen < length, start + chosen, _PAD)],
        }


def join_parts(parts: Sequence[dict[str, Any]], size: int) -> dict[str, NDArray[Any]]:
    if missing := size - sum(len(part["labels"]) for part in parts):
        blank = {
            "input_ids": np.zeros((missing, WIDTH), np.int64),
            "token_type_ids": np.zeros((missing, WIDTH), np.int64),
            "attention_mask": np.zeros((missing, WIDTH), bool),
            "history": np.zeros((missing, HISTORY), np.int64),
            "labels": np.full(missing, -100),
        }
        parts = [*parts, blank]
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
