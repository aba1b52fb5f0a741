"""Bringing every record to one schema, so that files with clashing columns load together."""

import json
import re
from typing import Any

import pyarrow as pa

from harness.loading.data.zoe_mix.records import RowError

KINDS = ("image", "video", "audio")
PLACEHOLDER = re.compile(r"<\|?(image|video|audio)\|?>")

_MEDIA = pa.list_(pa.struct({"path": pa.string(), "bytes": pa.large_binary()}))
SCHEMA = pa.schema(
    {
        "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.large_string()})),
        **dict.fromkeys(KINDS, _MEDIA),
        "unused_media": pa.int32(),  # named by the record, but by no placeholder
        "error": pa.string(),  # a bad row keeps its place, and has this alone
    }
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def to_row(record: Any, line: int | None) -> dict[str, Any]:
    try:
        if isinstance(record, RowError):
            raise record
        return _row(_mapping(record, "is not a JSON object"))
    except RowError as error:
        why = f"line {line} {error}" if line else str(error)
        return {"error": why.encode(errors="replace").decode()}


def _row(record: dict[str, Any]) -> dict[str, Any]:
    turns = _decoded(record.get("messages") or record.get("conversations"))
    if not turns or not isinstance(turns, list):
        raise RowError(f"has no `messages` or `conversations`, only: {', '.join(record)[:200]}")
    messages = [_message(turn) for turn in turns]
    if (
        isinstance(record.get("system"), str)
        and record["system"]
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": _text(record["system"])})

    wanted = [kind for message in messages for kind in PLACEHOLDER.findall(message["content"])]
    row: dict[str, Any] = {"messages": messages, "unused_media": 0}
    for kind in KINDS:
        named = record.get(f"{kind}s") or record.get(kind) or []
        media = [
            _media(item, kind) for item in (named if isinstance(named, list) else [named]) if item
        ]
        if (count := wanted.count(kind)) > len(media):
            raise RowError(f"has {count} <{kind}> placeholders, but names only {len(media)}")
        row[kind] = media[:count]
        row["unused_media"] += len(media) - count
    return row


def _decoded(value: Any) -> Any:
    """A table stores a column of mixed types as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _mapping(value: Any, complaint: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RowError(complaint)
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _message(turn: Any) -> dict[str, str]:
    turn = _mapping(_decoded(turn), "has a turn that is not an object")
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(role, str) or content is None:
        raise RowError("has a turn without `role` and `content`, or `from` and `value`")
    if isinstance(content, list):
        content = "".join(map(_part, content))
    role = _text(role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": _text(content)}


def _part(part: Any) -> str:
    part = _mapping(part, "has a `content` list with a part that is not an object")
    return f"<{part['type']}>" if part.get("type") in KINDS else _text(part.get("text"))


def _text(value: Any) -> str:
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
