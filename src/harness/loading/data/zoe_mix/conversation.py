"""Read a record as a conversation, in whichever of the usual forms it has.

The forms are OpenAI's messages, ShareGPT's and LLaVA's `conversations`, the content parts of Qwen
and LLaMA-Factory, and Alpaca's columns. A field that would be trained on wrongly becomes one of the
conversation's faults, and any other field that is not used becomes one of its notes.

Placeholders are matched with the conversation's images, videos and audio. Tools, tool calls and
reasoning are written into the turns' text, as Qwen's ChatML template does.
"""

import base64
import binascii
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from urllib.parse import unquote

from harness.loading.data.zoe_mix.records import RowError, as_text

MEDIA_KINDS = ("image", "video", "audio")
_PLACEHOLDER = re.compile(r"(<\|?(?:image|video|audio)\|?>)")
_URL = re.compile(r"(?i)(?!s3:|file:)[a-z][a-z0-9+.-]+://")


@dataclass
class Slot:
    """A place in a turn for an image, a video or a recording."""

    kind: str
    source: Any = None  # if a content part names one
    spelling: str = ""  # in the text; a content part has none

    def __str__(self) -> str:
        return self.spelling or f"<{self.kind}>"


Piece: TypeAlias = str | Slot


def split_placeholders(text: str, text_tags: Iterable[str] = ()) -> list[Piece]:
    """Split a text at its placeholders. Those spelt as one of `text_tags` are ordinary text."""
    pieces: list[Piece] = [""]
    for number, part in enumerate(_PLACEHOLDER.split(text)):
        if number % 2 and part not in text_tags:
            pieces += [Slot(part.strip("<|>"), spelling=part), ""]
        else:
            pieces[-1] = f"{pieces[-1]}{part}"
    return pieces


def is_url(path: str | None) -> bool:
    return bool(path and _URL.match(path))


def fill_slots(
    slots: list[Slot], listed: dict[str, list[Any]]
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return a row's media columns, and by kind the listed media that found no slot."""
    by_kind = {kind: [slot for slot in slots if slot.kind == kind] for kind in MEDIA_KINDS}
    if listed["video"] and not by_kind["video"] and not listed["image"]:  # as in LLaVA-Video
        by_kind["video"] = [slot for slot in by_kind["image"] if slot.source is None]
        by_kind["image"] = [slot for slot in by_kind["image"] if slot.source is not None]
        for slot in by_kind["video"]:
            slot.kind, slot.spelling = "video", ""

    columns: dict[str, Any] = {"text_tags": []}
    left_over = {}
    for kind, kind_slots in by_kind.items():
        media, tag = [_media(item, kind) for item in listed[kind]], f"<{kind}>"
        # HTML has <video> and <audio>. It has no <image>, so a lone one has lost its file.
        may_be_text = kind != "image" or any(slot.source is not None for slot in kind_slots)
        if not media and may_be_text and any(slot.spelling == tag for slot in kind_slots):
            columns["text_tags"].append(tag)
            kind_slots = [slot for slot in kind_slots if slot.spelling != tag]
            for slot in kind_slots:
                slot.spelling = f"<|{kind}|>"
        has_all = len(media) >= len(kind_slots)
        taking = [slot for slot in kind_slots if has_all or slot.source is None]
        if len(taking) > len(media):
            raise _too_few(kind, len(taking), len(media))
        unplaced = iter(media)
        columns[kind] = [
            next(unplaced) if has_all or slot.source is None else _media(slot.source, kind)
            for slot in kind_slots
        ]
        left_over[kind] = list(unplaced)
    return columns, left_over


def _too_few(kind: str, placeholders: int, listed: int) -> RowError:
    plural = "s" * (placeholders > 1)
    return RowError(
        f"has {placeholders} <{kind}> placeholder{plural}, but lists "
        + (f"only {listed} of the files" if listed else f"no {kind}"),
        f"List a file for each in `{kind}s`.",
    )


def _media(item: Any, kind: str) -> dict[str, Any]:
    """Return an item's `path`, or its `bytes` if it is embedded."""
    if isinstance(item, dict):  # as `datasets` and OpenAI give it
        if isinstance(item.get("data"), str):
            item = f"data:;base64,{item['data']}"
        else:
            embedded = item.get("bytes")
            item = embedded if isinstance(embedded, bytes) else item.get("path") or item.get("url")
    if isinstance(item, str) and item.startswith("data:") and ";base64," in item[:100]:
        try:
            item = base64.b64decode(item.partition(",")[2])
        except (binascii.Error, ValueError):
            raise RowError(f"embeds its {kind} in damaged base64") from None
    if isinstance(item, bytes):
        if kind == "video":
            raise RowError("embeds a video; videos must be files")
        return {"bytes": item}
    if not isinstance(item, str) or "\0" in item:
        raise RowError(f"has a {type(item).__name__} where the path of its {kind} should be")
    is_file_url = item.lower().startswith("file://")
    return {"path": as_text(unquote(item[len("file://") :]) if is_file_url else item)}


_SYNONYMS = {
    "user": "human prompter",
    "assistant": "gpt chatgpt gpt4 gpt-4 bing bard claude bot model ai",
    "tool": "observation function function_response tool_response ipython",
    "tool_call": "function_call",
    "system": "",
    "developer": "",
}
_ROLES = {name: role for role, others in _SYNONYMS.items() for name in (role, *others.split())}
_ANSWERING = ("assistant", "tool_call")  # the roles that are trained on
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss", "train")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTENT = ("content", "value", "refusal")
_TURN_KEYS = {"role", "from", "tool_calls", "function_call", *_WEIGHTS, *_REASONING, *_CONTENT}
_BOOKKEEPING = {"id", "index", "tool_call_id", "markdown"}
PROMPTS = ("instruction", "prompt", "query", "question")
ANSWERS = ("output", "response", "completion", "answer")
_PREFERENCES = ("chosen", "rejected", "rejected_response")
_MEDIA_KEY = re.compile("(image|video|audio)s?(_(url|path|file)s?)?")
_LOSS_KEY = re.compile("mask|train|loss|weight")
_LONGEST_NAME = 40


@dataclass
class Turn:
    role: str
    pieces: list[Piece] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)  # each a name with arguments, or else text
    is_trained: bool = False


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)  # each a schema, or else text
    media: dict[str, list[Any]] = field(default_factory=dict)  # what its columns list, by kind
    notes: list[str] = field(default_factory=list)  # each is worded to follow a number of rows
    faults: list[RowError] = field(default_factory=list)  # why it is a bad row, though it parses
    is_switched_off: bool = False  # its label or weights say that none of it is to be trained on


def read_conversation(record: Any) -> Conversation:
    """Return the conversation in a record, or raise a RowError."""
    record = mapping(record, "is not a JSON object")
    conversation = Conversation()
    notes = conversation.notes
    turns = conversation.turns = [_turn(turn, conversation) for turn in _listed_turns(record)]

    if system := first(record, ("system", "system_prompt")):
        prompt = _turn({"role": "system", "content": system}, conversation)
        if turns[0].role != "system":
            turns.insert(0, prompt)
        elif turns[0].pieces != prompt.pieces:
            notes.append("have a `system` column that is not used, since a turn is the system's")
    tools = parsed(first(record, ("tools", "functions")) or [])
    conversation.tools = [_schema(parsed(tool)) for tool in as_list(tools)]
    for kind in MEDIA_KINDS:
        listed = record.get(f"{kind}s") or record.get(kind) or []
        conversation.media[kind] = [item for item in as_list(listed) if item]

    answers = [turn for turn in turns if turn.role in _ANSWERING]
    is_preference = any(record.get(key) for key in _PREFERENCES)
    if is_preference and turns[-1].role in _ANSWERING:
        notes.append("have `chosen` or `rejected` answers beside their own, which are not used")
    elif is_preference:
        remedy = "To train on its `chosen` answer, make that the last turn."
        conversation.faults.append(RowError("is a preference pair", remedy))
    elif not answers:
        remedy = "Add a turn with the role `assistant`."
        conversation.faults.append(RowError("has no token that is trained on", remedy))

    if _is_false(record.get("label")) or not _weight(record, ("kto_tag", "weight"), conversation):
        conversation.is_switched_off = True
    elif answers and not conversation.faults:
        conversation.is_switched_off = not any(turn.is_trained for turn in answers)
    return conversation


def _listed_turns(record: dict[str, Any]) -> list[Any]:
    turns = parsed(record.get("messages") or record.get("conversations"))
    if turns and isinstance(turns, list):
        return turns
    prompt, answer = first(record, PROMPTS), first(record, ANSWERS)
    if prompt is None and answer is not None:
        prompt = "" if record.get("input") else None
    if prompt is None or (answer is None and not record.keys() & _PREFERENCES):
        raise RowError(
            f"has no `messages` or `conversations`, only: {', '.join(record)[:200]}",
            "Give it one of those, or Alpaca's `instruction` and `output`.",
        )
    if not isinstance(prompt, list):
        parts = prompt, record.get("context", ""), record.get("input", "")
        prompt = [{"role": "user", "content": "\n".join(filter(None, map(as_text, parts)))}]
    if answer is not None and not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer, "reasoning": first(record, _REASONING)}]
    history = []
    for pair in as_list(parsed(record.get("history") or [])):
        if isinstance(pair, list) and len(pair) == 2:
            history += [{"from": "user", "value": pair[0]}, {"from": "gpt", "value": pair[1]}]
        else:
            history.append(pair)
    if turns := [*history, *prompt, *(answer or [])]:
        return turns
    raise RowError("has no turn")


def _turn(value: Any, conversation: Conversation) -> Turn:
    notes, faults = conversation.notes, conversation.faults
    fields = mapping(parsed(value), "has a turn that is not an object")
    name, content = first(fields, ("role", "from")), first(fields, _CONTENT)
    calls = as_list(parsed(first(fields, ("tool_calls", "function_call")) or []))
    reasoning = as_text(first(fields, _REASONING) or "")
    if not isinstance(name, str) or (content is None and not calls and not reasoning):
        raise RowError("has a turn without `role` and `content`, or `from` and `value`")
    name = as_text(name).strip().lower()
    if name not in _ROLES:
        remedy = "Use system, user, assistant or tool."
        faults.append(RowError(f"has the unknown role `{name[:_LONGEST_NAME]}`", remedy))
    turn = Turn(_ROLES.get(name, name), reasoning=reasoning, calls=list(map(_call, calls)))

    if turn.role == "tool_call":
        _add_calls(turn, content)
    elif turn.role == "tool" and not _is_text_or_parts(content):
        turn.pieces = [json.dumps(content, ensure_ascii=False)]
    elif isinstance(content, list):
        for part in content:
            _add_part(turn, part, notes)
    elif content is not None:
        turn.pieces = split_placeholders(as_text(content))

    weight = _weight(fields, _WEIGHTS, conversation)
    turn.is_trained = turn.role in _ANSWERING and bool(weight)
    if weight and not turn.is_trained and fields.keys() & _WEIGHTS:
        why = "gives a weight to a turn that is not the assistant's, and so can't be trained on"
        faults.append(RowError(why, "Remove the weight, or make it 0."))
    known = _TURN_KEYS | _BOOKKEEPING | ({"name"} if turn.role == "tool" else set())
    for key in sorted(fields.keys() - known):
        if fields[key] in ("", [], {}):
            continue
        what = f"a turn with `{key[:_LONGEST_NAME]}`, which is not used"
        if media := _MEDIA_KEY.fullmatch(key):
            remedy = f"List the file in the row's `{media[1]}s`, and put <{media[1]}> in the turn."
            faults.append(RowError(f"has {what}", remedy))
        elif _LOSS_KEY.search(key):
            faults.append(RowError(f"has {what}", "Give the turn a `weight` of 0 or 1 instead."))
        else:
            notes.append(f"have {what}")
    return turn


def _add_part(turn: Turn, part: Any, notes: list[str]) -> None:
    """Add one part of a `content` list to its turn."""
    if isinstance(part, str):
        part = {"text": part}
    part = mapping(part, "has a `content` list with a part that is not an object")
    untyped = next((key for key in ("text", *MEDIA_KINDS) if key in part), "")
    name = as_text(part.get("type", untyped)).strip().lower()
    kind = name.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    value = first(part, (name, kind, f"{kind}_url", "value", "url", "path", "bytes", "text"))
    if kind == "video" and isinstance(value, list):
        notes.append("list a video as frames, which are read as separate images")
        turn.pieces += [Slot("image", frame) for frame in value]
    elif kind in MEDIA_KINDS:
        turn.pieces.append(Slot(kind, None if value is part.get("text") else value))
    elif kind in ("reasoning", "thinking"):
        turn.reasoning += as_text(value)
    elif kind == "tool_call":
        _add_calls(turn, value)
    elif kind == "tool_use":
        turn.calls.append({"name": part.get("name"), "arguments": part.get("input", {})})
    elif kind in ("text", "refusal") or "text" in part:
        turn.pieces += split_placeholders(as_text(part.get("text", value)))
    else:
        raise RowError(
            f"has a `content` part of the unknown type `{name[:_LONGEST_NAME]}`",
            "Use text, image, video, audio, reasoning or tool_call.",
        )


def _add_calls(turn: Turn, content: Any) -> None:
    """Add the calls that a turn or a part spells out, as JSON or in a form of its own."""
    if isinstance(content, str) and (thought := re.match(r"(?s)\s*<think>(.*?)</think>", content)):
        turn.reasoning, content = turn.reasoning + thought[1], content[thought.end() :].strip()
    if isinstance(content, str) and "<tool_call>" in content:
        turn.pieces.append(as_text(content))
    elif content is not None:
        turn.calls += map(_call, as_list(parsed(content)))


def _call(call: Any) -> Any:
    call = parsed(call)
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or "name" not in call:
        return call
    arguments = first(call, ("arguments", "parameters", "args", "input"))
    return {
        "name": call["name"],
        "arguments": {} if arguments in (None, "") else parsed(arguments),
    }


def _schema(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "name" in tool and tool.get("type") != "function"
    return {"type": "function", "function": tool} if is_bare else tool


def _weight(fields: dict[str, Any], keys: tuple[str, ...], conversation: Conversation) -> Any:
    """Return the first of these fields as a number, which is 1 if there is none."""
    weight = first(fields, keys)
    weight = 1 if weight is None else parsed(weight.lower() if isinstance(weight, str) else weight)
    if weight not in (0, 1):
        why = "has a weight other than 0 or 1, which a batch's labels can't express"
        conversation.faults.append(RowError(why, "Make it 0 or 1."))
        return 1
    return weight


def _is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _is_text_or_parts(content: Any) -> bool:
    if not isinstance(content, list):
        return not isinstance(content, dict)
    return all(isinstance(part, dict) and "type" in part for part in content)


def first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parsed(value: Any) -> Any:
    """Parse a string that holds JSON, which is how a table stores a column of mixed types."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def mapping(value: Any, complaint: str) -> dict[str, Any]:
    """Return an object with its keys in lower case and without its nulls."""
    if not isinstance(value, dict):
        raise RowError(complaint)
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


# Models are trained on these exact words, so they are part of the format.
_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n{}\n"
    "</tools>\n\nFor each function call, return a json object with function name and arguments "
    "within <tool_call></tool_call> XML tags:\n<tool_call>\n"
    '{{"name": <function-name>, "arguments": <args-json-object>}}\n</tool_call>'
)


def plain_turns(conversation: Conversation) -> list[Turn]:
    """Return turns that have only a role and pieces of text or media."""
    turns: list[Turn] = []
    previous = ""  # the role of the turn before, as it was given
    for turn in conversation.turns:
        role, pieces = turn.role, list(turn.pieces)
        for call in turn.calls:
            pieces += ["\n" * any(pieces), f"<tool_call>\n{_json(call)}\n</tool_call>"]
        if turn.reasoning:
            reasoning = turn.reasoning.strip("\n")
            pieces.insert(0, f"<think>\n{reasoning}\n</think>\n\n")
        if role == "tool":
            role, pieces = "user", ["<tool_response>\n", *pieces, "\n</tool_response>"]
            goes_on = previous == "tool"
        else:
            follows_assistant = previous in ("assistant", "tool_call")
            goes_on = role == "tool_call" and follows_assistant
            goes_on = goes_on and turns[-1].is_trained == turn.is_trained
            role = "assistant" if role == "tool_call" else role
        if goes_on:
            turns[-1].pieces += ["\n" * any(turns[-1].pieces), *pieces]
        else:
            turns.append(Turn(role, pieces, is_trained=turn.is_trained))
        previous = turn.role

    if conversation.tools:
        if turns[0].role != "system":
            turns.insert(0, Turn("system"))
        tools = _TOOLS.format("\n".join(map(_json, conversation.tools)))
        turns[0].pieces += ["\n\n" * any(turns[0].pieces), tools]
    return turns


def _json(value: Any) -> str:
    """Write a call or a schema. One that was not JSON stays as it was written."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
