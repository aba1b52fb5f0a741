"""Convert every record to one typed row, so that files of any form and columns load together.

The columns beside a conversation are accounted for, so that no answer is trained without its
question. A column whose place is clear is moved there. One that holds part of the question but has
no clear place makes a bad row, and so does a `label` of 0 that may or may not reject the answer.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, TypeAlias

import pyarrow as pa
import xxhash

from harness.loading.data.zoe_mix.conversation import (
    ANSWERS,
    MEDIA_KINDS,
    PROMPTS,
    Conversation,
    Slot,
    as_list,
    fill_slots,
    first,
    is_url,
    mapping,
    parsed,
    plain_turns,
    read_conversation,
    split_placeholders,
)
from harness.loading.data.zoe_mix.records import RowError, as_text

LabelMeaning: TypeAlias = Literal["kto", "class", "unknown"]

_QUESTION_PART = re.compile(
    "|".join(PROMPTS) + "|input|problem|history|hint|passages?|paragraphs?|contexts?|documents?"
    r"|article|story|table|candidates|endings|(answer_|multiple_)?choices|options|[a-e]|op[a-e]"
    r"|(choice|option)_?[a-j\d]"
)
_EXTENSIONS = {
    "image": "jpg jpeg png webp bmp gif tif tiff avif heic",
    "video": "mp4 mov mkv webm avi m4v mpg mpeg flv wmv",
    "audio": "wav mp3 flac ogg opus m4a aac",
}
_KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
_MEDIA_NAMES = {
    "image": "image|img|picture|pic|photo",
    "video": "video|vid|clip",
    "audio": "audio|wav|sound|speech",
}
_FILE_COLUMN = re.compile(r"(media_?)?(file_?)?(file|name|path|media)s?")
_FILE_ENDING = r"s?(_?(file)?_?(name|path|url|bytes|base64)?s?)(_?\d+)?"
_ORIGIN = re.compile(r"(.*_)?(id|uid|uuid|key|source|src|origin|title)|(source|orig\w*)_.*")
_READ = {"messages", "conversations", "system", "tools", *ANSWERS, *MEDIA_KINDS}
_READ |= {f"{kind}s" for kind in MEDIA_KINDS}
_LONGEST_NAME = 40


def read_whole(record: Any, label_meaning: Callable[[], LabelMeaning]) -> Conversation:
    """Return a record's conversation with all that its columns add, or raise a RowError."""
    record = mapping(record, "is not a JSON object")
    conversation = read_conversation(record)
    if moved := _moved_question(record, conversation):
        conversation = read_conversation(record | moved)
    _check_question(record, conversation)
    _add_media(record, conversation)
    if _label(record) == 0 and "kto_tag" not in record:
        if label_meaning() == "kto":
            conversation.is_switched_off = True
        elif label_meaning() == "unknown":
            why = "has a `label` of 0, which may be a class number or mark a bad answer"
            remedy = "Rename the column: to `kto_tag` to leave such rows out, or else to `class`."
            conversation.faults.append(RowError(why, remedy))
    return conversation


def meaning_of_labels(records: Iterable[Any]) -> LabelMeaning:
    """Work out from all of a file's records what the numbers in its `label` column are."""
    is_kto, is_answer, zeros = True, True, 0
    answers: set[str] = set()  # of the rows labelled 0; two are enough
    for each in records:
        record = mapping(each, "") if isinstance(each, dict) else {}
        if (label := _label(record)) is None:
            continue
        if label not in (0, 1):
            return "class"
        answer = first(record, ANSWERS)
        is_kto &= "completion" in record  # as TRL names it
        is_answer &= parsed(answer) == label
        if label == 0 and len(answers) < 2:
            zeros += 1
            answers.add(str(answer))
    if is_answer:
        return "class"
    names_class = zeros > 1 and len(answers) == 1
    return "kto" if is_kto and not names_class else "unknown"


def _label(record: dict[str, Any]) -> float | None:
    label = parsed(record.get("label"))
    return label if type(label) in (int, float) else None


def _moved_question(record: dict[str, Any], conversation: Conversation) -> dict[str, Any]:
    """Return the columns to replace, so that the conversation has the whole question."""
    keys = [key for key in PROMPTS if any(_texts(record.get(key)))]
    if not keys:
        return {}
    turns = parsed(record.get("messages") or record.get("conversations"))
    if turns and isinstance(turns, list):
        roles = [turn.role for turn in conversation.turns if turn.role != "system"]
        if roles[:1] == ["user"] or _holds(_asked(conversation), record[keys[0]]):
            return {}
        question = record[keys[0]]
        if not isinstance(question, list):
            question = [{"role": "user", "content": question}]
        start = max(0, len(turns) - len(roles))  # past the system's turns
        return {"messages": [*turns[:start], *question, *turns[start:]]}

    if not all(isinstance(record[key], str) for key in keys):
        return {}
    asked = _asked(conversation)
    if all(_holds(asked, record[key]) for key in keys):
        return {}
    for key in keys:  # such as a `prompt` that is the `question` in a template
        if all(_holds(_plain(record[key]), record[other]) for other in keys):
            return {"instruction": record[key]}
    if keys[0] == "instruction" and len(keys) == 2:
        return {"instruction": "\n".join(record[key] for key in keys)}
    return {}


def _check_question(record: dict[str, Any], conversation: Conversation) -> None:
    """Add a fault for each column that holds a part of the question which the turns lack."""
    keys = [key for key in record if _QUESTION_PART.fullmatch(key)]
    asked = _asked(conversation) if keys else ""
    for key in keys:
        if not _holds(asked, record[key]):
            why = f"has `{key}`, which is not in its question and would be lost"
            remedy = f"Write it into the question, or rename it to `meta_{key}` to do without it."
            conversation.faults.append(RowError(why, remedy))


def _add_media(record: dict[str, Any], conversation: Conversation) -> None:
    """List the media that other columns name, or add a fault where their use is not clear."""
    columns: dict[str, list[str]] = {}
    for key, value in record.items():
        is_read = key in _READ or _QUESTION_PART.fullmatch(key)
        if not (is_read or key.startswith("meta") or _ORIGIN.fullmatch(key)) and (
            kind := _media_kind(key, value)
        ):
            columns.setdefault(kind, []).append(key)
    for kind, keys in columns.items():
        pieces = (piece for turn in conversation.turns for piece in turn.pieces)
        parts = [p.source for p in pieces if isinstance(p, Slot) and p.kind == kind and p.source]
        names = {_file_name(item) for item in conversation.media[kind] + parts}
        files = {key: list(filter(None, as_list(parsed(record[key])))) for key in keys}
        media_keys = [key for key in keys if _named_kind(key) or _FILE_COLUMN.fullmatch(key)]
        if not (parts or any(conversation.media.values())) and len(media_keys) == 1:
            conversation.media[kind] = files[media_keys[0]]
            names = set(map(_file_name, conversation.media[kind]))
        for key in keys:
            # Beside embedded media, a path says where they came from.
            if all(name and (name in names or "" in names) for name in map(_file_name, files[key])):
                continue
            if files[key] != conversation.media[kind]:
                name = key[:_LONGEST_NAME]
                why = f"has `{name}`, whose {kind} would be lost"
                remedy = f"List it in `{kind}s`, or rename it to `meta_{name}` to do without it."
                conversation.faults.append(RowError(why, remedy))


def _media_kind(key: str, value: Any) -> str | None:
    """Return the kind of media that a column holds, going by its first item and its name."""
    item = next(filter(None, as_list(parsed(value))), None)
    if kind := _KINDS.get(_file_name(item).partition(".")[2].rpartition(".")[2]):
        is_prose = isinstance(item, str) and " " in item and "/" not in item
        return kind if not is_prose or _named_kind(key) or _FILE_COLUMN.fullmatch(key) else None
    if isinstance(item, dict):
        item = item.get("bytes") or item.get("path") or item.get("url")
    is_media = isinstance(item, bytes) or (
        isinstance(item, str) and (item.startswith("data:") or "/" in item)
    )
    return _named_kind(key) if is_media else None


def _named_kind(key: str) -> str | None:
    kinds = (
        k for k, names in _MEDIA_NAMES.items() if re.fullmatch(f"({names}){_FILE_ENDING}", key)
    )
    return next(kinds, None)


def _file_name(item: Any) -> str:
    """Return the last part of an item's path in lower case, or "" if it is embedded."""
    if isinstance(item, dict) and not item.get("bytes"):
        item = item.get("path") or item.get("url")
    if not isinstance(item, str) or item.startswith("data:"):
        return ""
    return item.partition("?")[0].replace("\\", "/").rpartition("/")[2].strip().lower()


def _asked(conversation: Conversation) -> str:
    """Return the text that comes before the last turn."""
    turns = conversation.turns[:-1]
    return _plain("".join(p for turn in turns for p in turn.pieces if isinstance(p, str)))


def _holds(plain: str, value: Any) -> bool:
    """Say whether a text from `_plain` has all the text of a column, in JSON or as it stands."""
    forms = value, parsed(value)
    return any(all(_plain(text) in plain for text in _texts(form)) for form in forms)


def _plain(text: str) -> str:
    """Drop what a copy of a text may differ in: placeholders, white space and letter case."""
    words = "".join(piece for piece in split_placeholders(text) if isinstance(piece, str))
    return "".join(words.split()).casefold()


def _texts(value: Any) -> Iterator[str]:
    """Yield the texts in a column. Of a turn or a content part, only the content counts."""
    if isinstance(value, dict):
        is_turn = value.keys() & {"role", "from", "type"}
        value = first(value, ("content", "value", "text")) if is_turn else list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif type(value) in (str, int, float):
        yield str(value)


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
