"""Look up each Chinese character's pinyin reading, and its token id in the vocabulary.

The readings come from pypinyin. The vocabulary is the built-in one, or a BERT tokenizer's.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pypinyin import lazy_pinyin
from pypinyin.constants import PINYIN_DICT, RE_HANS
from pypinyin.seg.mmseg import seg

from harness.loading.data.tokenizer_file import load_tokenizer, vocabulary_of
from harness.loading.workload import IndexContext
from harness.storage.text import open_text
from harness.system.errors import InputError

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


_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
# The built-in vocabulary's code points, which the manual lists too. They must never change,
# or a trained model's token ids would lose their meaning.
_RANGES = (
    (0x20, 0x7E),
    (0x2010, 0x2027),
    (0x3000, 0x303F),
    (0xFF01, 0xFF5E),
    (0x4E00, 0x9FFF),
    (0x3400, 0x4DBF),
    (0xE815, 0xE864),
    (0xF900, 0xFAFF),
    (0x20000, 0x323AF),
)


class Vocabulary(NamedTuple):
    """The token id of every character, and those of [CLS] and [SEP]."""

    ids: NDArray[np.int32]  # indexed by code point
    start: int
    separator: int
    size: int


def load_vocabulary(name: str | None, context: IndexContext) -> Vocabulary:
    """Return the vocabulary that `data.vocabulary` names, or the built-in one for None."""
    if name is None:
        codes = np.concatenate([np.arange(first, last + 1) for first, last in _RANGES])
        ids = np.full(CODE_POINTS, _SPECIAL.index("[UNK]"), np.int32)
        ids[codes] = len(_SPECIAL) + np.arange(len(codes))
        return Vocabulary(ids, start=2, separator=3, size=len(_SPECIAL) + len(codes))
    tokens = _read_tokens(name, context)
    if tokens.get("[PAD]") != 0 or not all(token in tokens for token in _SPECIAL):
        raise InputError(
            f"data.vocabulary={name} is not a BERT vocabulary: it needs {', '.join(_SPECIAL)}, "
            "with [PAD] as id 0, since label 0 ends the input."
        )
    ids = np.full(CODE_POINTS, tokens["[UNK]"], np.int32)
    characters = {token: id_ for token, id_ in tokens.items() if len(token) == 1}
    # An uncased vocabulary has no capitals, so they take the ids of the small letters.
    capitals = {c.upper(): id_ for c, id_ in characters.items() if c.isascii()}
    for character, id_ in (capitals | characters).items():
        ids[ord(character)] = id_
    return Vocabulary(ids, tokens["[CLS]"], tokens["[SEP]"], max(tokens.values()) + 1)


def _read_tokens(name: str, context: IndexContext) -> dict[str, int]:
    if name.lower().endswith(".txt"):
        with open_text(Path(name).expanduser()) as file:
            return {line.rstrip("\n"): number for number, line in enumerate(file)}
    return vocabulary_of(load_tokenizer(name, "data.vocabulary", context))
