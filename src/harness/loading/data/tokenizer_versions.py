"""Everything that differs between `tokenizers` 0.x, which transformers needs, and 1.x."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import Tokenizer

_IS_VERSION_0 = tokenizers.__version__.startswith("0.")

# The fields that 0.x writes for a BPE model, in their order and with their defaults.
_BPE_FIELDS = {
    "type": "BPE",
    **dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")),
    **dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False),
}


def parse_tokenizer(text: str) -> Tokenizer:
    """Parse a tokenizer.json, or raise ValueError."""
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # 0.x raises the base class
        raise ValueError(str(error)) from None


def as_version_0_writes(text: str, special_tokens: Mapping[str, int]) -> str:
    """Return what `to_str` gives under 0.x for a tokenizer.json, after `TextEncoder` changed it.

    This is exact for a file that 0.20 or later saved, and for older byte-level BPE files.
    """
    tokenizer = json.loads(text) | {"truncation": None, "padding": None}
    added = {token["content"]: token for token in tokenizer.get("added_tokens") or []}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for content, id_ in special_tokens.items():
        added[content] = {"id": id_, "content": content, **flags, "special": True}
    tokenizer["added_tokens"] = [
        {key: token.get(key) for key in ("id", "content", *flags, "special")}
        for token in sorted(added.values(), key=lambda token: token["id"])
    ]
    for step in map(tokenizer.get, ("pre_tokenizer", "post_processor", "decoder")):
        if step and step.get("type") == "ByteLevel":
            step.setdefault("use_regex", True)
    if "merges" in (model := tokenizer["model"]):
        vocab = dict(sorted(model["vocab"].items(), key=lambda item: item[1]))
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
        fields = {key: model.get(key, default) for key, default in _BPE_FIELDS.items()}
        tokenizer["model"] = fields | {"vocab": vocab, "merges": merges}
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    """Return each token's id."""
    return dict(_ready(tokenizer).get_vocab())


class TextEncoder:
    """Turns text into ids, with no padding, truncation or added special tokens.

    It changes the tokenizer that it is given, by adding `special_tokens` to it.
    """

    def __init__(self, tokenizer: Any, special_tokens: Sequence[str]) -> None:
        known = _ready(tokenizer)
        self.added = [token for token in special_tokens if known.token_to_id(token) is None]
        tokenizer.add_special_tokens(list(special_tokens))
        if _IS_VERSION_0:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        else:
            tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = _ready(tokenizer)
        self.special_ids: list[int] = list(map(self._tokenizer.token_to_id, special_tokens))

    def encode(self, text: str) -> list[int]:
        """Return the text's ids. Text that spells a special token stays text."""
        if _IS_VERSION_0:
            self._tokenizer.encode_special_tokens = True  # each time, since pickling loses it
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=True
        )
        return list(encoding.ids)


def _ready(tokenizer: Any) -> Any:
    """Return the object that encodes: from 1.0, a tokenizer must be compiled first."""
    return tokenizer if _IS_VERSION_0 else tokenizer.compile()
