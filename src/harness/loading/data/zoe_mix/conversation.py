"""Read a record as a conversation, in whichever of the usual forms it has.

The forms are OpenAI's messages, ShareGPT's and LLaVA's `conversations`, the content parts of Qwen
and LLaMA-Factory, and Alpaca's columns. A field that may carry training signal and is not used
becomes one of the conversation's notes.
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
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss", "train")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CONTENT = ("content", "value", "refusal")
_TURN_KEYS = {"role", "from", "tool_calls", "function_call", *_WEIGHTS, *_REASONING, *_CONTENT}
_BOOKKEEPING = {"id", "index", "tool_call_id", "markdown"}
_PROMPTS = ("instruction", "prompt", "query", "question")
_ANSWERS = ("output", "response", "completion", "answer")
_PREFERENCES = ("chosen", "rejected", "rejected_response")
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


def read_conversation(record: Any) -> Conversation:
    """Return the conversation in a record, or raise a RowError."""
    record = _mapping(record, "is not a JSON object")
    conversation = Conversation()
    notes = conversation.notes
    turns = conversation.turns = [_turn(turn, notes) for turn in _listed_turns(record)]

    if system := _first(record, ("system", "system_prompt")):
        prompt = _turn({"role": "system", "content": system}, notes)
        if turns[0].role != "system":
            turns.insert(0, prompt)
        elif turns[0].pieces != prompt.pieces:
            notes.append("have a `system` column that is not used, since a turn is the system's")
    tools = _parsed(_first(record, ("tools", "functions")) or [])
    conversation.tools = [_schema(_parsed(tool)) for tool in _as_list(tools)]
    for kind in MEDIA_KINDS:
        listed = record.get(f"{kind}s") or record.get(kind) or []
        conversation.media[kind] = [item for item in _as_list(listed) if item]

    if any(record.get(key) for key in _PREFERENCES):
        notes.append("are preference pairs, whose `chosen` and `rejected` answers are not used")
    is_unwanted = _is_false(record.get("label")) or not _weight(
        record, ("kto_tag", "weight"), notes
    )
    for turn in turns if is_unwanted else ():
        turn.is_trained = False
    return conversation


def _listed_turns(record: dict[str, Any]) -> list[Any]:
    turns = _parsed(record.get("messages") or record.get("conversations"))
    if turns and isinstance(turns, list):
        return turns
    prompt, answer = _first(record, _PROMPTS), _first(record, _ANSWERS)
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
        answer = [{"role": "assistant", "content": answer, "reasoning": _first(record, _REASONING)}]
    history = []
    for pair in _as_list(_parsed(record.get("history") or [])):
        if isinstance(pair, list) and len(pair) == 2:
            history += [{"from": "user", "value": pair[0]}, {"from": "gpt", "value": pair[1]}]
        else:
            history.append(pair)
    if turns := [*history, *prompt, *(answer or [])]:
        return turns
    raise RowError("has no turn")


def _turn(value: Any, notes: list[str]) -> Turn:
    fields = _mapping(_parsed(value), "has a turn that is not an object")
    name, content = _first(fields, ("role", "from")), _first(fields, _CONTENT)
    calls = _as_list(_parsed(_first(fields, ("tool_calls", "function_call")) or []))
    reasoning = as_text(_first(fields, _REASONING) or "")
    if not isinstance(name, str) or (content is None and not calls and not reasoning):
        raise RowError("has a turn without `role` and `content`, or `from` and `value`")
    name = as_text(name).strip().lower()
    if name not in _ROLES:
        notes.append(f"have the unknown role `{name[:_LONGEST_NAME]}`, which is not trained on")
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

    weight = _weight(fields, _WEIGHTS, notes)
    turn.is_trained = turn.role in ("assistant", "tool_call") and bool(weight)
    if weight and not turn.is_trained and fields.keys() & _WEIGHTS:
        notes.append("give a weight to a turn that is not the assistant's, which is not trained on")
    known = _TURN_KEYS | _BOOKKEEPING | ({"name"} if turn.role == "tool" else set())
    for key in fields.keys() - known:
        if fields[key] not in ("", [], {}):
            notes.append(f"have a turn with `{key[:_LONGEST_NAME]}`, which is not used")
    return turn


def _add_part(turn: Turn, part: Any, notes: list[str]) -> None:
    """Add one part of a `content` list to its turn."""
    if isinstance(part, str):
        part = {"text": part}
    part = _mapping(part, "has a `content` list with a part that is not an object")
    untyped = next((key for key in ("text", *MEDIA_KINDS) if key in part), "")
    name = as_text(part.get("type", untyped)).strip().lower()
    kind = name.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    value = _first(part, (name, kind, f"{kind}_url", "value", "url", "path", "bytes", "text"))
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
        turn.calls += map(_call, _as_list(_parsed(content)))


def _call(call: Any) -> Any:
    call = _parsed(call)
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or "name" not in call:
        return call
    arguments = _first(call, ("arguments", "parameters", "args", "input"))
    return {
        "name": call["name"],
        "arguments": {} if arguments in (None, "") else _parsed(arguments),
    }


def _schema(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "name" in tool and tool.get("type") != "function"
    return {"type": "function", "function": tool} if is_bare else tool


def _weight(fields: dict[str, Any], keys: tuple[str, ...], notes: list[str]) -> Any:
    """Return the first of these fields as a number, which is 1 if there is none."""
    weight = _first(fields, keys)
    weight = 1 if weight is None else _parsed(weight.lower() if isinstance(weight, str) else weight)
    if weight not in (0, 1):
        notes.append("have weights other than 0 and 1, which count as 1")
        return 1
    return weight


def _is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def _is_text_or_parts(content: Any) -> bool:
    if not isinstance(content, list):
        return not isinstance(content, dict)
    return all(isinstance(part, dict) and "type" in part for part in content)


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any) -> Any:
    """Parse a string that holds JSON, which is how a table stores a column of mixed types."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _mapping(value: Any, complaint: str) -> dict[str, Any]:
    """Return an object with its keys in lower case and without its nulls."""
    if not isinstance(value, dict):
        raise RowError(complaint)
    return {key.strip().lower(): item for key, item in value.items() if item is not None}
