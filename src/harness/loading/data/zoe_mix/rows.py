"""Convert every record to one typed row, so that files of any form and columns load together."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import pyarrow as pa

from harness.loading.data.zoe_mix.chatml import plain_turns
from harness.loading.data.zoe_mix.conversation import read_conversation
from harness.loading.data.zoe_mix.media_slots import (
    MEDIA_KINDS,
    Slot,
    fill_slots,
    split_placeholders,
)
from harness.loading.data.zoe_mix.records import RowError, as_text

NO_LABELS = "have no token that is trained on"

_MEDIA = pa.list_(pa.struct({"path": pa.string(), "bytes": pa.large_binary()}))
_CONTENT = {
    "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.large_string()})),
    **dict.fromkeys(MEDIA_KINDS, _MEDIA),
    "unused_media": pa.int32(),  # how many the record lists beyond its placeholders
}
SCHEMA = pa.schema(
    {
        **_CONTENT,
        "trained": pa.list_(pa.bool_()),  # for each message
        "text_tags": pa.list_(pa.string()),  # such as "<video>", where that is no placeholder
        "text_bytes": pa.int64(),  # an upper bound on the tokens of its text
        "notes": pa.list_(pa.string()),  # what the user should know, as in `Conversation`
        "line": pa.int64(),  # in a JSON Lines file
        "error": pa.string(),  # a bad row keeps its place, and has no content
        "error_as_released": pa.string(),  # see `fingerprint_size`
    }
)
_TOKENS_AROUND_TURN = 4


def to_row(record: Any, line: int | None) -> dict[str, Any]:
    """Convert what `read_records` yields into a row of SCHEMA. A bad record gives an error row."""
    try:
        if isinstance(record, RowError):
            raise record
        try:
            return _row(record) | {"line": line}
        except RecursionError:
            raise RowError("nests too deeply") from None
    except RowError as error:
        where = f"line {line} " if line else ""
        texts = {"error": str(error), "error_as_released": error.as_released}
        return {key: _storable(where + text) for key, text in texts.items()} | {"line": line}


def _row(record: Any) -> dict[str, Any]:
    conversation = read_conversation(record)
    turns, notes = plain_turns(conversation), conversation.notes
    for turn in turns:  # a schema, a call or reasoning may hold placeholders too
        runs = groupby(list(turn.pieces), lambda piece: isinstance(piece, str))
        turn.pieces = []
        for is_text, run in runs:
            turn.pieces += split_placeholders("".join(map(str, run))) if is_text else run
    slots = [piece for turn in turns for piece in turn.pieces if isinstance(piece, Slot)]
    row = fill_slots(slots, conversation.media, notes)
    messages = [{"role": t.role, "content": as_text("".join(map(str, t.pieces)))} for t in turns]
    if not any(turn.is_trained for turn in turns):
        notes.append(NO_LABELS)
    text_bytes = sum(len(text.encode()) for message in messages for text in message.values())
    return row | {
        "messages": messages,
        "trained": [turn.is_trained for turn in turns],
        "text_bytes": text_bytes + _TOKENS_AROUND_TURN * len(turns),
        "notes": list(dict.fromkeys(map(_storable, notes))),
    }


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def fingerprint_size(batches: Iterable[pa.RecordBatch], version: str) -> int:
    """Return the size that stands for a file's content in the fingerprint of stored states.

    It is that of an Arrow stream of the content and the errors. So the `_CONTENT` of a record that
    loads correctly, and a bad record's `RowError.as_released`, must keep their lengths.
    """
    schema = pa.schema(_CONTENT | {"error": pa.string()}, {"version": version})
    sink = pa.MockOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches:
            columns = [batch[name] for name in (*_CONTENT, "error_as_released")]
            writer.write_batch(pa.record_batch(columns, schema=schema))
    return int(sink.size())
