"""Read a record as a conversation, in whichever of the usual forms it has.

The forms are OpenAI's messages, ShareGPT's and LLaVA's `conversations`, the content parts of Qwen
and LLaMA-Factory, and Alpaca's columns. A field that would be trained on wrongly becomes one of the
conversation's faults, and any other field that is not used becomes one of its notes.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from harness.loading.data.zoe_mix.media_slots import MEDIA_KINDS, Piece, Slot, split_placeholders
from harness.loading.data.zoe_mix.records import RowError, as_text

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
