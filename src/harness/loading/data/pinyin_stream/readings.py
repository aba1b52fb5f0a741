"""Look up the pinyin reading of each Chinese character, with pypinyin."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from pypinyin import lazy_pinyin
from pypinyin.constants import PINYIN_DICT, RE_HANS
from pypinyin.seg.mmseg import seg

MAX_SYLLABLE_LETTERS = 6
CODE_POINTS = 0x110000
_MAX_SEGMENTED = 4096  # the segmenter's time grows with the square of its input's length


@cache
def readable() -> NDArray[np.bool_]:
    """Return a table, indexed by code point, of whether pypinyin can read the character."""
    known = np.zeros(CODE_POINTS, bool)
    known[[code for code in PINYIN_DICT if RE_HANS.match(chr(code))]] = True
    return known


def syllables(phrases: list[str]) -> NDArray[np.uint8]:
    """Return the reading of each character in these phrases, as a zero-padded row of letters.

    A phrase is an unbroken sequence of readable characters. pypinyin cuts one into words and then
    reads each word alone. We do the same with its segmenter, but remember each word's reading,
    which is several times faster.
    """
    words = (
        word
        for phrase in phrases
        for first in range(0, len(phrase), _MAX_SEGMENTED)
        for word in seg.cut(phrase[first : first + _MAX_SEGMENTED])
    )
    return np.frombuffer(b"".join(map(_reading, words)), np.uint8).reshape(-1, MAX_SYLLABLE_LETTERS)


@cache
def _reading(word: str) -> bytes:
    spelled = lazy_pinyin(word)
    if len(spelled) != len(word):  # a user's dictionary may give a word too few syllables
        spelled = [lazy_pinyin(character)[0] for character in word]
    letters = (syllable.replace("ê", "e").encode("ascii", "replace") for syllable in spelled)
    width = MAX_SYLLABLE_LETTERS
    return b"".join(syllable.ljust(width, b"\0")[:width] for syllable in letters)
