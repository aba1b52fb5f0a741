"""Write tools, tool calls and reasoning into the turns' text, as Qwen's ChatML templates do."""

import json
from typing import Any

from harness.loading.data.zoe_mix.conversation import Conversation, Turn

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
