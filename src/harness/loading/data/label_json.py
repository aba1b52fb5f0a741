"""Turning the shapes that JSON label lists and class files come in into rows of cells."""

import json
from collections import Counter
from typing import Any

from harness.storage.location import Location
from harness.storage.text import read_lines
from harness.system.errors import InputError

_MOST_FIELDS = 200


def is_json(path: Location) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def read_json(path: Location) -> list[Any] | dict[str, Any]:
    """Parse a JSON array or object, or JSON Lines. A key that stands twice is refused."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{path} has the key {key[:80]} twice. Remove one of them.")
        return mapping

    decode = json.JSONDecoder(object_pairs_hook=without_repeats).decode
    lines, offset = read_lines(path), 0
    try:
        if path.suffix.lower() == ".json":
            try:
                value = decode("\n".join(lines))
            except json.JSONDecodeError as error:
                if error.msg != "Extra data":  # which is how JSON Lines look
                    raise
            else:
                if isinstance(value, list | dict):
                    return value
                raise InputError(f"{path} holds a single value. It needs a JSON array or object.")
        records = []
        for line in lines:
            records += [decode(line)] if line.strip() else []
            offset += 1
        return records
    except json.JSONDecodeError as error:
        where = f"line {offset + error.lineno}, column {error.colno}"
        raise InputError(f"{path}, {where}: {error.msg}. Repair the JSON there.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply, or has an absurd number. Repair it.") from None


def json_table(path: Location, value: list[Any] | dict[str, Any]) -> list[list[str]]:
    """Return a header, which is empty if the values have no names, and then each record's cells.

    A map's keys become the column `id`, and its plain values the column `label`.
    """
    if isinstance(value, dict):
        records = [
            _fields({"id": key, "" if isinstance(each, dict) else "label": each})
            for key, each in value.items()
        ]
    elif all(isinstance(each, dict) for each in value):
        records = [_fields(each) for each in value]
    else:
        return [[], *(list(map(cell, row if isinstance(row, list) else [row])) for row in value)]
    header = list(dict.fromkeys(name for record in records for name in record))
    if len(header) > _MOST_FIELDS:
        raise InputError(
            f"{path} has over {_MOST_FIELDS} different fields. Keep only the array or map that "
            "has an entry for each file."
        )
    return [header, *([record.get(name, "") for name in header] for record in records)]


def _fields(record: dict[str, Any]) -> dict[str, str]:
    """Return a record's cells by name. Those of a nested object are named `outer inner`."""
    fields: dict[str, str] = {}
    pending = [("", record)]
    for prefix, mapping in pending:
        for key, value in mapping.items():
            name = f"{prefix} {key}".strip()
            if isinstance(value, dict):
                pending.append((name, value))
            elif key == "segment" and isinstance(value, list) and len(value) == 2:
                fields["start"], fields["end"] = map(cell, value)
            else:
                fields[f"inner {name}" if name in fields else name] = cell(value)
    return fields


def cell(value: Any) -> str:
    """Return a JSON value as a CSV file would have it. A list of one value is that value."""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
