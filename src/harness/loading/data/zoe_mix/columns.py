"""Account for the columns beside a conversation, so that no answer is trained without its question.

A column whose place is clear is moved there. One that holds part of the question but has no clear
place makes a bad row, and so does a `label` of 0 that may or may not reject the answer.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

from harness.loading.data.zoe_mix.conversation import (
    ANSWERS,
    PROMPTS,
    Conversation,
    as_list,
    first,
    mapping,
    parsed,
    read_conversation,
)
from harness.loading.data.zoe_mix.media_slots import MEDIA_KINDS, Slot, split_placeholders
from harness.loading.data.zoe_mix.records import RowError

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
