"""Cutting documents into spans, and typing each."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.loading.data.pinyin_stream.readings import SYLLABLE, readable, syllables
from harness.loading.plan import Ids
from harness.loading.shuffle import uniform

LONGEST = 7


class Spans(NamedTuple):
    """Of one piece. Places are in `text`, which is its documents with a line break after each."""

    text: NDArray[np.uint32]  # code points
    document_starts: Ids  # and the end of the last
    documents: Ids  # the one that holds each span
    starts: Ids
    lengths: Ids
    syllables: NDArray[np.uint8]  # of all their characters, in order
    typed: NDArray[np.uint8]  # all their letters, in order
    typed_lengths: Ids


def cut_spans(texts: list[str], odds: tuple[float, ...], seed: int, epoch: int) -> Spans:
    joined = "".join(f"{text}\n" for text in texts)
    text = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    bounds = np.cumsum([0, *(len(own) + 1 for own in texts)])
    places = np.flatnonzero(readable()[text])
    firsts = np.flatnonzero(np.diff(places, prepend=-2) != 1)  # of each run, in `places`
    ends = np.append(firsts[1:], len(places))[: len(firsts)]
    runs = zip(places[firsts].tolist(), (ends - firsts).tolist(), strict=True)
    readings = syllables([joined[start : start + length] for start, length in runs])

    # Chance depends on a document's text alone, and not on its file or its encoding.
    documents = np.searchsorted(bounds, places, side="right") - 1
    sums = np.array([zlib.crc32(own.encode(errors="surrogatepass")) for own in texts], np.int64)
    counters = (sums[documents] << 24) + places - bounds[documents]
    wanted = 1 + (uniform(counters, "length", seed, epoch) * LONGEST).astype(np.int64)
    following = np.minimum(np.arange(len(places)) + wanted, np.repeat(ends, ends - firsts))
    starts = _chain(following.tolist())
    lengths = following[starts] - starts

    ways = np.searchsorted(
        np.cumsum(odds)[:-1], uniform(counters[starts], "way", seed, epoch) * sum(odds), "right"
    )
    shortening = np.repeat(np.array([0, 1, 0.5])[ways], lengths)
    initial_only = uniform(counters, "initial", seed, epoch) < shortening
    kept = (readings != 0) & ~(initial_only[:, None] & (np.arange(SYLLABLE) > 0))
    typed_ends = np.cumsum(kept.sum(axis=1))[starts + lengths - 1]
    return Spans(
        text,
        bounds,
        documents[starts],
        places[starts],
        lengths,
        readings,
        readings[kept],
        np.diff(typed_ends, prepend=0),
    )


def _chain(following: list[int]) -> Ids:
    starts, at, end = [], 0, len(following)
    while at < end:
        starts.append(at)
        at = following[at]
    return np.array(starts, np.int64)
