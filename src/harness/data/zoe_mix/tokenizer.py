"""The tokenizer, with the special tokens that ChatML and media need."""

import os
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from harness.contracts.errors import InputError
from harness.contracts.workload import Preparation
from harness.storage.atomic import replacing
from harness.storage.cache import building
from harness.storage.tables import digest
from harness.storage.text import open_text

SPECIAL = ("<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|audio_pad|>")


class ChatTokenizer:
    def __init__(self, name: str | None, prep: Preparation) -> None:
        try:
            tokenizer = _byte_tokenizer() if name is None else _load(name, prep)
            own = tokenizer.compile()
        except ValueError as error:
            raise InputError(f"data.tokenizer={name} is no tokenizer.json: {error}") from None
        self.added = [token for token in SPECIAL if own.token_to_id(token) is None] if name else []
        tokenizer.add_special_tokens(SPECIAL)
        tokenizer.padding = tokenizer.truncation = None
        self._compiled = tokenizer.compile()
        self.fingerprint = digest(tokenizer.to_str())
        self.start, self.end, self.image, self.audio = (
            self._compiled.token_to_id(token) or 0 for token in SPECIAL
        )

    def encode(self, text: str) -> list[int]:
        """Text that spells a special token stays text."""
        if not text:
            return []
        return self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=True).ids


def _byte_tokenizer() -> Tokenizer:
    """Id 0 pads, and id b + 1 is the UTF-8 byte b."""
    vocabulary = {"<|pad|>": 0} | {f"<0x{byte:02X}>": byte + 1 for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer


def _load(name: str, prep: Preparation) -> Tokenizer:
    path = Path(name).expanduser()
    if not os.path.exists(path):
        if path.is_absolute() or name.endswith(".json"):
            raise InputError(f"data.tokenizer: {path} does not exist. Give a file, or a hub name.")
        path = _downloaded(name, prep)
    with open_text(path / "tokenizer.json" if path.is_dir() else path) as file:
        return Tokenizer.from_str(file.read())


def _downloaded(name: str, prep: Preparation) -> Path:
    """Kept in our cache, so that ranks need no network."""
    entry = prep.cache_dir / "zoe_mix" / f"tokenizer-{digest(name)}.json"
    if not entry.exists():
        with building(entry, prep.progress):
            if not entry.exists():
                prep.progress.update(f"Downloading the tokenizer {name}", 0, None)
                try:
                    text = Tokenizer.from_pretrained(name).to_str()
                except Exception as error:  # the hub's client raises many kinds
                    cause = str(error).strip().partition("\n")[0]
                    raise InputError(
                        f"data.tokenizer={name} is no local file, and can't be downloaded "
                        f"({cause}). Check the name, or give a tokenizer.json."
                    ) from None
                with replacing(entry) as draft:
                    draft.write_text(text, "utf-8")
    return entry
