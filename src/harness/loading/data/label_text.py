"""The lines, words and numbers of the text files that give labels or classes."""

import re
import unicodedata
from decimal import Decimal

from harness.storage.location import Location
from harness.storage.text import read_lines
from harness.system.errors import InputError

SEPARATORS = ("\t", ",", ";", "|")
LABEL_COLUMNS = ("label", "class", "category", "target", "action", "y")
MOST_TITLE_LINES = 20
_LONGEST_LINE = 10_000

Lines = list[tuple[int, str]]  # with their numbers


def is_number(label: str) -> bool:
    return label.isascii() and label.isdecimal() and len(label) <= 18


def content_lines(path: Location) -> Lines:
    """Return the lines that are neither empty rows nor comments that start with `# `."""
    lines = [(n, line.strip("\r ")) for n, line in enumerate(read_lines(path), 1)]
    for number, line in lines:
        if len(line) > _LONGEST_LINE or "\0" in line:
            raise InputError(f"{path}, line {number}: this is no list. Save it as CSV.")
    skipped = re.compile(r'# |sep=.$|[ \t,;|"]*$')
    return [(n, line) for n, line in lines if not skipped.match(line)]


def clean_name(path: Location, number: int, name: str, unit: str = "line") -> str:
    """Return a name in Unicode's NFC form. One that is not UTF-8 is refused."""
    if not name.isascii() and any(0xD800 <= ord(character) <= 0xDFFF for character in name):
        raise InputError(f"{path}, {unit} {number}: this is not UTF-8. Save it as CSV UTF-8.")
    return unicodedata.normalize("NFC", name)


def plain_number(text: str) -> str:
    """Return a whole number saved as `+2`, `2,0` or `2.0e+00` as `2`, or else the text."""
    if not is_number(text) and re.fullmatch(r"[-+]?\d{1,18}([.,]0+|(\.\d+)?[eE]\+\d\d?)?", text):
        value = Decimal(text.replace(",", "."))
        if value == int(value):
            return str(int(value))
    return text


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
