"""Convert every record to one typed row, so that files of any form and columns load together."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

import pyarrow as pa
import xxhash

from harness.loading.data.zoe_mix.chatml import plain_turns
from harness.loading.data.zoe_mix.columns import LabelMeaning, read_whole
from harness.loading.data.zoe_mix.conversation import Conversation
from harness.loading.data.zoe_mix.media_slots import (
    MEDIA_KINDS,
    Slot,
    fill_slots,
    is_url,
    split_placeholders,
)
from harness.loading.data.zoe_mix.records import RowError, as_text

SWITCHED_OFF = "are switched off by their label or weights, and are left out"

_MEDIA = pa.list_(pa.struct({"path": pa.string(), "bytes": pa.large_binary()}))
CONTENT = {
    "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.large_string()})),
    **dict.fromkeys(MEDIA_KINDS, _MEDIA),
}
_TOKENIZING = {
    "trained": pa.list_(pa.bool_()),  # for each message
    "text_tags": pa.list_(pa.string()),  # such as "<video>", where that is no placeholder
}
SCHEMA = pa.schema(
    {
        **CONTENT,
        **_TOKENIZING,
        "hash": pa.uint64(),  # of the columns above
        "text_bytes": pa.int64(),  # an upper bound on the tokens of its text
        "notes": pa.list_(pa.string()),  # what the user should know, as in `Conversation`
        "line": pa.int64(),  # in a JSON Lines file
        "error": pa.string(),  # a bad row keeps its place. It has no content unless it parses
    }
)
_TOKENS_AROUND_TURN = 4


def to_row(
    record: Any, line: int | None, label_meaning: Callable[[], LabelMeaning]
) -> dict[str, Any]:
    """Convert what `read_records` yields into a row of SCHEMA. A bad record gives an error row."""
    try:
        conversation, row, left_over = parse(record, lambda each: read_whole(each, label_meaning))
    except RowError as error:
        return {"line": line, "error": at_line(line, str(error))}
    _place_left_over(conversation, row, left_over)
    _check_media(conversation, row)
    texts = (text for message in row["messages"] for text in message.values())
    row["text_bytes"] = sum(len(text.encode()) for text in texts)
    row["text_bytes"] += _TOKENS_AROUND_TURN * len(row["messages"])
    # Unlike `repr`, `ascii` does not depend on Python's version of Unicode.
    content = ascii([row[key] for key in (*CONTENT, *_TOKENIZING)])
    row["hash"] = xxhash.xxh3_64_intdigest(content.encode())
    if conversation.is_switched_off:
        row["notes"] = [SWITCHED_OFF]
    elif conversation.faults:
        row["error"] = at_line(line, str(conversation.faults[0]))
    else:
        row["notes"] = list(dict.fromkeys(map(_storable, conversation.notes)))
    return row | {"line": line}


def at_line(line: int | None, why: str) -> str:
    """Return the text to store for a bad row."""
    return _storable(f"line {line} {why}" if line else why)


def parse(
    record: Any, read: Callable[[Any], Conversation]
) -> tuple[Conversation, dict[str, Any], dict[str, list[Any]]]:
    """Return a record's conversation, its content, and the media that have no placeholder."""
    if isinstance(record, RowError):
        raise record
    try:
        conversation = read(record)
        return conversation, *_content(conversation)
    except RecursionError:
        raise RowError("nests too deeply") from None


def _content(conversation: Conversation) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    turns = plain_turns(conversation)
    for turn in turns:  # a schema, a call or reasoning may hold placeholders too
        runs = groupby(list(turn.pieces), lambda piece: isinstance(piece, str))
        turn.pieces = []
        for is_text, run in runs:
            turn.pieces += split_placeholders("".join(map(str, run))) if is_text else run
    slots = [piece for turn in turns for piece in turn.pieces if isinstance(piece, Slot)]
    row, left_over = fill_slots(slots, conversation.media)
    messages = [{"role": t.role, "content": as_text("".join(map(str, t.pieces)))} for t in turns]
    return row | {"messages": messages, "trained": [turn.is_trained for turn in turns]}, left_over


def _place_left_over(
    conversation: Conversation, row: dict[str, Any], left_over: dict[str, list[Any]]
) -> None:
    """Put images and videos that have no placeholder before the first question, as LLaVA does.

    The place is not known if others of their kind have placeholders, nor for a sound, which may
    be the question or the spoken answer.
    """
    for kind, media in reversed(left_over.items()):
        if not media:
            continue
        question = next((turn for turn in row["messages"] if turn["role"] == "user"), None)
        if question and kind != "audio" and not row[kind]:
            question["content"] = f"<|{kind}|>\n" * len(media) + question["content"]
            row[kind] = media
        else:
            why = f"has no placeholder for {len(media)} of its {kind} files"
            conversation.faults.append(RowError(why, f"Put <{kind}> where each belongs."))


def _check_media(conversation: Conversation, row: dict[str, Any]) -> None:
    """Find the media that can't be read: URLs, and placeholders that have lost their file."""
    for kind in MEDIA_KINDS:
        if any(is_url(item.get("path")) for item in row[kind]):
            why = f"gives its {kind} as a URL, which is never fetched"
            conversation.faults.append(RowError(why, "Download it, and name the file."))
    for tag in row["text_tags"]:
        kind = tag.strip("<>")
        # A placeholder opens a question or closes it. HTML stands in a sentence, or has an end tag.
        placeholder = re.compile(rf"\A\s*{tag}(?! )|\n{tag}\s*\Z")
        questions = (turn["content"] for turn in row["messages"] if turn["role"] == "user")
        if any(placeholder.search(text) and f"</{kind}>" not in text for text in questions):
            why = f"has the placeholder {tag}, but lists no {kind}"
            conversation.faults.append(RowError(why, f"List its file in `{kind}s`."))
        conversation.notes.append(
            f"mention {tag} with no {kind} to put there, so it is kept as text"
        )


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
