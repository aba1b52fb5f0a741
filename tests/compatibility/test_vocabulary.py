"""A model trained on pinyin_stream's own vocabulary keeps the meaning of its token ids."""

import json

import pytest

from harness import open_loader

PAD, UNKNOWN, START, SEPARATOR = range(4)
RANGES = [
    (0x20, 0x7E),
    (0x2010, 0x2027),
    (0x3000, 0x303F),
    (0xFF01, 0xFF5E),
    (0x4E00, 0x9FFF),
    (0x3400, 0x4DBF),
    (0xE815, 0xE864),
    (0xF900, 0xFAFF),
    (0x20000, 0x323AF),
]
CHARACTERS = [chr(code) for first, last in RANGES for code in range(first, last + 1)]
TOKEN_IDS = {character: number for number, character in enumerate(CHARACTERS, SEPARATOR + 1)}


@pytest.mark.parametrize("stride", [199, pytest.param(1, marks=pytest.mark.slow)])
def test_each_character_keeps_its_token_id(tmp_path, stride):
    edges = [chr(code) for first, last in RANGES for code in (first - 1, first, last, last + 1)]
    text = "".join(edges + CHARACTERS[::stride])
    # Each document starts with a span of one character. The rest of it is that span's context.
    contexts = [f",{text[start : start + 31]}" for start in range(0, len(text), 31)]
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": f"银{context}"}) + "\n" for context in contexts))

    found = set()
    reading = "sampler=sequential", "backend.workers=0", "device=cpu"
    with open_loader("data=pinyin_stream", f"data.path={corpus}", *reading) as loader:
        for batch in loader:
            for tokens in batch["input_ids"][batch["labels"] == TOKEN_IDS["银"]].tolist():
                if tokens[:2] == [START, SEPARATOR]:
                    after_typed_letters = tokens[tokens.index(SEPARATOR, 2) + 1 :]
                    found.add(tuple(token for token in after_typed_letters if token != PAD))
    assert found == {
        (*(TOKEN_IDS.get(character, UNKNOWN) for character in context), SEPARATOR)
        for context in contexts
    }
