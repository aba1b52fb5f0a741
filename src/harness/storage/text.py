"""Read the text files that people write, however their editor saved them."""

import codecs
import csv
import io
import json
import math
from typing import Any, TextIO

import yaml

from harness.storage.location import Location
from harness.system.errors import InputError

MAX_JSON_BYTES = 4 * 10**9  # a JSON array is parsed whole
MAX_LIST_BYTES = 10**9
MAX_YAML_BYTES = 10**6

# UTF-32-LE comes before UTF-16-LE, because its byte-order mark starts with the other's.
_WITH_BYTE_ORDER_MARK = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8", "gb18030")
# Almost any bytes decode as GB18030 or UTF-16. These compete with them, so that such a file is
# refused and not misread. They are never accepted, since short GB18030 text can resemble them.
_REFUSED = ("big5", "shift_jis", "cp1252", "utf-8", "utf-32-le", "utf-32-be")


def detect_encoding(head: bytes, assumed: str | None = None) -> str | None:
    """Return the encoding of a file that starts with these bytes, or None if it is unclear.

    A byte-order mark decides, and then `assumed`. With neither, charset-normalizer chooses among
    UTF-8, GB18030 and UTF-16.
    """
    marked = [name for name in _WITH_BYTE_ORDER_MARK if head.startswith("\ufeff".encode(name))]
    if marked or assumed:
        return marked[0] if marked else assumed

    from charset_normalizer import CharsetMatch, from_bytes  # slow to import, and seldom needed

    is_wide = b"\0" in head
    accepted = ("utf-16-le", "utf-16-be") if is_wide else ("utf-8", "gb18030")
    candidates = [*accepted, *_REFUSED]
    sample = _without_damage(head, accepted)
    if not is_wide:  # it scores only some excerpts, and ASCII words are alike in all candidates
        sample = b" ".join(word for word in sample.split() if not word.isascii())
    # Its default threshold of 0.2 refuses sound text that has many emoji or symbols.
    threshold = 1 if is_wide else math.inf
    matches = from_bytes(
        sample, cp_isolation=candidates, threshold=threshold, preemptive_behaviour=False
    )

    def rank(match: CharsetMatch) -> tuple[bool, float, int]:
        """Put valid UTF-8 first, since it is never an accident. A tie goes to the earlier name."""
        name = codecs.lookup(match.encoding).name
        return is_wide or name != "utf-8", match.chaos, candidates.index(name)

    best = codecs.lookup(min(matches, key=rank).encoding).name if matches else None
    return best if best in accepted else None


def _without_damage(head: bytes, encodings: tuple[str, ...]) -> bytes:
    """Drop the bytes that are bad even in the encoding that fits best.

    charset-normalizer rules out an encoding at its first bad byte. But a corpus may have a few,
    and `head` may end in the middle of a character.
    """

    def fit(encoding: str) -> tuple[int, int]:
        decoder = codecs.getincrementaldecoder(encoding)  # a cut at the end is no error to it
        text = decoder("ignore").decode(head)
        errors = len(decoder("replace").decode(head)) - len(text)
        # UTF-16 may decode in both byte orders, but only the right one sees a cut surrogate pair.
        return errors, len(text) if encoding.startswith("utf-16") else 0

    closest = min(encodings, key=fit)
    return head.decode(closest, "ignore").encode(closest)


def open_text(path: Location) -> TextIO:
    """Open a file as UTF-8 unless it has another byte-order mark, positioned after any mark.

    A byte that is not UTF-8 becomes a lone surrogate, as it does in a file name. That lets the
    caller name the one bad record, and read the others.
    """
    try:
        raw = path.open("rb")
        head = raw.read(4)
        encoding = detect_encoding(head, assumed="utf-8")
        assert encoding is not None
        mark = "\ufeff".encode(encoding)
        raw.seek(len(mark) if head.startswith(mark) else 0)
    except OSError as error:
        raise InputError(f"Can't open {path}: {error.strerror}. Check the path.") from None
    errors = "replace" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(raw, encoding, errors)


def _read_whole(path: Location, limit: int, remedy: str) -> str:
    with open_text(path) as file:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is over the limit of {limit // 10**6:,} MB. {remedy}")
        return file.read()


def read_lines(path: Location) -> list[str]:
    return _read_whole(path, MAX_LIST_BYTES, "Check that it is the right file.").split("\n")


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of one line of a CSV file, without the spaces around them."""
    (cells,) = csv.reader([line.replace("\r", " ")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def read_json_array(path: Location) -> list[Any]:
    """Parse a file that holds one JSON array, or raise an InputError that says where it is bad."""
    text = _read_whole(path, MAX_JSON_BYTES, "Split it into several files.")
    try:
        records = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} {where}: {error.msg}. Repair the JSON there.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path} nests too deeply, or holds an absurd number. Repair it."
        ) from None
    if not isinstance(records, list):
        raise InputError(f"{path} must hold a JSON array of records.")
    return records


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key. PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} stands twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Location) -> Any:
    """Parse a YAML file, or raise an InputError that says where it is bad."""
    text = _read_whole(path, MAX_YAML_BYTES, "Check that it is the right file.")
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Repair the YAML there.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(
            f"{path} is not YAML in UTF-8, or nests too deeply. Save it again."
        ) from None
