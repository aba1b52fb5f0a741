"""Convert every record to one schema, so that files with clashing columns load together.

A bad row's error message is stored in the cached table, whose size in bytes is part of the
fingerprint. Rewording one here or in records.py invalidates the stored states of such a mix.
"""

import json
import re
from typing import Any

import pyarrow as pa

from harness.loading.data.zoe_mix.records import RowError

MEDIA_KINDS = ("image", "video", "audio")
PLACEHOLDER = re.compile(r"<\|?(image|video|audio)\|?>")

_MEDIA = pa.list_(pa.struct({"path": pa.string(), "bytes": pa.large_binary()}))
SCHEMA = pa.schema(
    {
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.large_string()})),
        **dict.fromkeys(MEDIA_KINDS, _MEDIA),
        "unused_media": pa.int32(),  # how many the record lists beyond its placeholders
        "error": pa.string(),  # a bad row keeps its place, and has only this column
    }
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def to_row(record: Any, line: int | None) -> dict[str, Any]:
    """Convert what `read_records` yields into a row of SCHEMA. A bad record gives an error row."""
    try:
        if isinstance(record, RowError):
            raise record
        return _row(_mapping(record, "is not a JSON object"))
    except RowError as error:
        why = f"line {line} {error}" if line else str(error)
        return {"error": why.encode(errors="replace").decode()}


def _row(record: dict[str, Any]) -> dict[str, Any]:
    turns = _parse_if_text(record.get("messages") or record.get("conversations"))
    if not turns or not isinstance(turns, list):
        raise RowError(f"has no `messages` or `conversations`, only: {', '.join(record)[:200]}")
    messages = [_message(turn) for turn in turns]
    system = record.get("system")
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system)})

    placeholders = [kind for turn in messages for kind in PLACEHOLDER.findall(turn["content"])]
    row: dict[str, Any] = {"messages": messages, "unused_media": 0}
    for kind in MEDIA_KINDS:
        listed = record.get(f"{kind}s") or record.get(kind) or []
        if not isinstance(listed, list):
            listed = [listed]
        media = [_media(item, kind) for item in listed if item]
        count = placeholders.count(kind)
        if count > len(media):
            raise RowError(f"has {count} <{kind}> placeholders, but names only {len(media)}")
        row[kind] = media[:count]
        row["unused_media"] += len(media) - count
    return row


def _parse_if_text(value: Any) -> Any:
    """Parse a string as JSON, which is how a table stores a column of mixed types."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _mapping(value: Any, complaint: str) -> dict[str, Any]:
    """Return an object with its keys in lower case and without its nulls."""
    if not isinstance(value, dict):
        raise RowError(complaint)
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _message(turn: Any) -> dict[str, str]:
    turn = _mapping(_parse_if_text(turn), "has a turn that is not an object")
    role = turn.get("role", turn.get("from"))
    content = turn.get("content", turn.get("value"))
    if not isinstance(role, str) or content is None:
        raise RowError("has a turn without `role` and `content`, or `from` and `value`")
    if isinstance(content, list):
        content = "".join(map(_part, content))
    role = _text(role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": _text(content)}


def _part(part: Any) -> str:
    """Return the text of one part of a `content` list, or the placeholder for its media."""
    part = _mapping(part, "has a `content` list with a part that is not an object")
    return f"<{part['type']}>" if part.get("type") in MEDIA_KINDS else _text(part.get("text"))


def _text(value: Any) -> str:
    """Return a string or number as text, refusing the lone surrogates that bad bytes become."""
    if not isinstance(value, str | int | float):
        raise RowError(f"has a {type(value).__name__} where text should be")
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise RowError("is not valid UTF-8") from None


def _media(item: Any, kind: str) -> dict[str, Any]:
    if isinstance(item, dict):  # as `datasets` stores an Image or Audio column
        if isinstance(item.get("bytes"), bytes):
            if kind == "video":
                raise RowError("embeds a video; videos must be files")
            return {"bytes": item["bytes"]}
        item = item.get("path")
    if not isinstance(item, str) or "\0" in item:
        raise RowError(f"has a {type(item).__name__} where the path of its {kind} should be")
    return {"path": _text(item)}
