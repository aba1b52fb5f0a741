"""A conversation with tools has the text and the labels that Qwen's own templates give it."""

import json
from importlib.metadata import distribution

import pytest

from tests.support.mixes import SHAREGPT_WITH_TOOLS, TOOLS, WITH_TOOLS, text_and_labels

pytestmark = pytest.mark.libraries


def rendered(template, messages):
    """Return transformers' text, and the part of it that the template marks as generated."""
    from transformers.utils.chat_template_utils import render_jinja_template

    path = distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja")
    (text,), spans = render_jinja_template(
        [messages], TOOLS, chat_template=path.read_text(), return_assistant_tokens_mask=True
    )
    # The template also marks the line break after a turn, which no model is asked to write.
    return text, "".join(text[start:end].removesuffix("\n") for start, end in spans[0])


def test_tool_calls_in_each_form(tmp_path):
    expected = rendered("qwen2_5_training", WITH_TOOLS)
    as_the_api_gives_it = json.loads(json.dumps(WITH_TOOLS))
    for call in (call for turn in as_the_api_gives_it for call in turn.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for messages in (WITH_TOOLS, as_the_api_gives_it):
        assert text_and_labels(tmp_path, {"messages": messages, "tools": TOOLS})[:2] == expected
    assert text_and_labels(tmp_path, SHAREGPT_WITH_TOOLS)[:2] == expected


def test_reasoning_and_no_system_prompt(tmp_path):
    messages = [
        turn | {"reasoning_content": "Let me see."} if turn["role"] == "assistant" else turn
        for turn in WITH_TOOLS[1:]
    ]
    ours = text_and_labels(tmp_path, {"messages": messages, "tools": TOOLS})
    assert ours[:2] == rendered("qwen3_training", messages)
