"""Each character's reading, from pypinyin."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from pypinyin import lazy_pinyin
from pypinyin.constants import PINYIN_DICT, RE_HANS
from pypinyin.seg.mmseg import seg

SYLLABLE = 6  # letters, at most
CODE_POINTS = 0x110000
_AT_ONCE = 4096  # the segmenter's time grows with the square of a run's length


@cache
def readable() -> NDArray[np.bool_]:
    """By code point."""
    known = np.zeros(CODE_POINTS, bool)
    known[[code for code in PINYIN_DICT if RE_HANS.match(chr(code))]] = True
    return known


def syllables(runs: list[str]) -> NDArray[np.uint8]:
    """[characters, SYLLABLE] letters, padded with zeros, for runs of readable characters.

    pypinyin cuts a run into words and then reads each word alone. We do the same with its own
    parts, and remember each word, which is several times faster.
    """
    words = (
        word
        for run in runs
        for first in range(0, len(run), _AT_ONCE)
        for word in seg.cut(run[first : first + _AT_ONCE])
    )
    return np.frombuffer(b"".join(map(_reading, words)), np.uint8).reshape(-1, SYLLABLE)


@cache
def _reading(word: str) -> bytes:
    spelled = lazy_pinyin(word)
    if len(spelled) != len(word):  # a phrase that a user's dictionary gives too few syllables
        spelled = [lazy_pinyin(character)[0] for character in word]
    plain = (own.replace("ê", "e").encode("ascii", "replace") for own in spelled)
    return b"".join(own.ljust(SYLLABLE, b"\0")[:SYLLABLE] for own in plain)
