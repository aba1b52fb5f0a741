"""Reducing a message to the words that the harness itself wrote.

A message is our wording with values filled in, and a value can be anything: a row of the data, a
word of the user's command, the text of their exception. A result stores only the finished text.
So the list of what is allowed is the string literals of this package, and whatever a message holds
besides them is left out. A new message is therefore safe without any care from its author.

A literal of three words or more is a *phrase*, and is kept wherever it occurs. The text between
two phrases is kept only if it quotes nothing, and all its words are figures or shorter literals.
"""

import builtins
import re
from collections.abc import Collection, Iterator
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import NamedTuple

OMITTED = "…"

_PHRASE_WORDS = 3
# A path or a dotted key is one word, so no part of a file's name passes for a word of ours.
_LETTERS = r"""[^\s.,:;=()\[\]{}<>'"`…]+"""
_WORD = re.compile(rf"{_LETTERS}(?:[.,']{_LETTERS})*")
# We write large counts with commas. A long run of digits is more likely an id from the data.
_NUMBER = r"(\d{1,4}|\d{1,3}(,\d{3})+)(\.\d{1,6})?(e[-+]\d\d)?"
_FIGURE = re.compile(rf"[-+]?{_NUMBER}([–×x]{_NUMBER})?[%×]?")
_QUOTE = re.compile(r"""["`]|(?<!\w)'|'(?!\w)""")
# A literal is split into sentences, so that rewording one leaves the others known in old results.
_SENTENCE_END_OR_FIELD = re.compile(r"(?<=\w)\.\s|\{[\w:.,%!]*\}")


class _Wording(NamedTuple):
    phrases: dict[tuple[str, ...], set[tuple[str, ...]]]  # by their first words
    words: set[str]  # of the literals that are too short to be phrases


def own_words(message: str, allowed: Collection[str] = ()) -> str:
    """Return the message with "…" for each part that is not our wording.

    `allowed` holds further words that may stay, as `words_of` splits them.
    """
    found = list(_WORD.finditer(message))
    words = tuple(match[0] for match in found)
    spans: list[list[int]] = []  # of phrases, with those that overlap joined
    for at in range(len(words)):
        candidates = _wording().phrases.get(words[at : at + _PHRASE_WORDS], ())
        if lengths := [len(each) for each in candidates if words[at : at + len(each)] == each]:
            start, end = found[at].start(), found[at + max(lengths) - 1].end()
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
    parts, done = [], 0
    for start, end in spans:
        parts += [_between_phrases(message[done:start], allowed), message[start:end]]
        done = end
    return "".join([*parts, _between_phrases(message[done:], allowed)])


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def _between_phrases(text: str, allowed: Collection[str]) -> str:
    found = list(_WORD.finditer(text))
    if not found or (not _QUOTE.search(text) and all(_is_ours(m[0], allowed) for m in found)):
        return text
    first, last = found[0], found[-1]
    if isinstance(kind := getattr(builtins, first[0], None), type) and issubclass(kind, Exception):
        return f"{text[: first.end()]}: {OMITTED}" if found[1:] else text  # its type is no secret
    return f"{text[: first.start()]}{OMITTED}{text[last.end() :]}"


def _is_ours(word: str, allowed: Collection[str]) -> bool:
    known = _wording().words
    is_literal = word in known or word.removesuffix("s") in known
    return is_literal or word in allowed or bool(_FIGURE.fullmatch(word))


@cache
def _wording() -> _Wording:
    """Collect the package's literals from its bytecode, which is quick and imports nothing."""
    wording = _Wording({}, set())
    for path in Path(__file__).parents[1].rglob("*.py"):
        for literal in _strings_in(SourceFileLoader(path.stem, str(path)).get_code(path.stem)):
            for part in _SENTENCE_END_OR_FIELD.split(literal):
                words = tuple(words_of(part))
                if len(words) < _PHRASE_WORDS:
                    wording.words.update(words)
                else:
                    wording.phrases.setdefault(words[:_PHRASE_WORDS], set()).add(words)
    return wording


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _strings_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from _strings_in(each)
