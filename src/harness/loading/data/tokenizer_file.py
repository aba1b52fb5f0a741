"""Loading a `tokenizers` tokenizer by its path or its hub name.

This module also holds everything that differs between the supported versions of `tokenizers`.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Tokenizer

from harness.loading.workload import IndexContext
from harness.storage.cache import cached_folder, digest
from harness.storage.text import open_text
from harness.system.errors import InputError

_FILE = "tokenizer.json"


def load_tokenizer(name: str, key: str, context: IndexContext) -> Tokenizer:
    """Load the tokenizer that `read_tokenizer` finds."""
    try:
        return parse_tokenizer(read_tokenizer(name, key, context))
    except ValueError as error:
        raise InputError(f"{key}={name} is no {_FILE}: {error}") from None


def read_tokenizer(name: str, key: str, context: IndexContext) -> str:
    """Return the text of a tokenizer.json, given its path, its folder or its name on the hub.

    A download is cached, so that ranks need no network. `key` is the setting to name in errors.
    """

    def download(folder: Path) -> None:
        context.progress.update(f"Downloading the tokenizer {name}", 0, None)
        from huggingface_hub import hf_hub_download  # slow to import

        try:
            # The file is kept as it is, since each version of `tokenizers` saves it differently.
            file = hf_hub_download(name, _FILE)
        except Exception as error:  # the hub's client raises many kinds
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{key}={name} is no local file, and can't be downloaded ({cause}). "
                f"Check the name, or give a {_FILE}."
            ) from None
        shutil.copyfile(file, folder / _FILE)

    path = Path(name).expanduser()
    if not os.path.exists(path):
        if path.is_absolute() or name.endswith((".json", ".txt")):
            raise InputError(f"{key}: {path} does not exist. Give a file, or a hub name.")
        path = cached_folder(
            context.cache_dir / "tokenizers-v2" / digest(name), download, context.progress
        )
    with open_text(path / _FILE if path.is_dir() else path) as file:
        return file.read()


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
