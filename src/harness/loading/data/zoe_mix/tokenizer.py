"""The tokenizer, with the special tokens that ChatML and media need."""

import json

from tokenizers import Tokenizer, decoders, models

from harness.loading.data.tokenizer_file import read_tokenizer
from harness.loading.data.tokenizer_versions import (
    TextEncoder,
    as_version_0_writes,
    parse_tokenizer,
)
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.system.errors import InputError

_SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|audio_pad|>")
_BYTES_FINGERPRINT = "ecf914fd60d5cb24"  # stored loader states hold it


class ChatTokenizer:
    """The tokenizer that `data.tokenizer` names. `bytes` and None give a token for each byte.

    `start`, `end`, `image` and `audio` are the ids of the special tokens. `added` lists those that
    the user's tokenizer lacked.
    """

    def __init__(self, name: str | None, context: IndexContext) -> None:
        self._name = None if name == "bytes" else name
        self.fingerprint = _BYTES_FINGERPRINT
        try:
            if self._name:
                text = read_tokenizer(self._name, "data.tokenizer", context)
                tokenizer = parse_tokenizer(text)
                # It is of the file, since `to_str` differs between versions of `tokenizers`.
                self.fingerprint = digest(json.dumps(json.loads(text), sort_keys=True))
            else:
                tokenizer = _byte_tokenizer()
            self._encoder = TextEncoder(tokenizer, _SPECIAL_TOKENS)
        except ValueError as error:
            raise InputError(f"data.tokenizer={name} is no tokenizer.json: {error}") from None
        self.added = self._encoder.added if self._name else []
        self.start, self.end, self.image, self.audio = self._encoder.special_ids

    def v1_fingerprints(self, context: IndexContext) -> list[str]:
        """Return the fingerprints in states of version 1, under this `tokenizers` and under 0.x."""
        if not self._name:
            return [_BYTES_FINGERPRINT]
        text = read_tokenizer(self._name, "data.tokenizer", context)
        tokenizer = parse_tokenizer(text)
        ids = TextEncoder(tokenizer, _SPECIAL_TOKENS).special_ids
        special_tokens = dict(zip(_SPECIAL_TOKENS, ids, strict=True))
        return [digest(tokenizer.to_str()), digest(as_version_0_writes(text, special_tokens))]

    def warnings(self) -> list[str]:
        ids = dict(zip(_SPECIAL_TOKENS, self._encoder.special_ids, strict=True))
        if not self.added:
            return []
        tokens = ", ".join(f"{token} (id {ids[token]})" for token in self.added)
        return [
            f"The tokenizer lacks {tokens}, which got new ids after its vocabulary. The model's "
            f"embedding needs at least {max(ids.values()) + 1} rows."
        ]

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text) if text else []


def _byte_tokenizer() -> Tokenizer:
    """Return a tokenizer in which id 0 pads, and id b + 1 is the UTF-8 byte b."""
    vocabulary = {"<|pad|>": 0} | {f"<0x{byte:02X}>": byte + 1 for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return tokenizer
