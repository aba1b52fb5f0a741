"""The tokenizer, with the special tokens that ChatML and media need."""

from tokenizers import Tokenizer, decoders, models

from harness.loading.data.tokenizer_file import load_tokenizer
from harness.loading.data.tokenizer_versions import TextEncoder
from harness.loading.workload import IndexContext
from harness.storage.cache import digest
from harness.system.errors import InputError

_SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|audio_pad|>")
# Stored loader states hold this. It is fixed because each version of `tokenizers` would write the
# same byte tokenizer as other text.
_BYTE_TOKENIZER_FINGERPRINT = "ecf914fd60d5cb24"


class ChatTokenizer:
    """The tokenizer that `data.tokenizer` names, or by default one with a token for each byte.

    `start`, `end`, `image` and `audio` are the ids of the special tokens. `added` lists those that
    the user's tokenizer lacked.
    """

    def __init__(self, name: str | None, context: IndexContext) -> None:
        try:
            if name:
                tokenizer = load_tokenizer(name, "data.tokenizer", context)
            else:
                tokenizer = _byte_tokenizer()
            self._encoder = TextEncoder(tokenizer, _SPECIAL_TOKENS)
        except ValueError as error:
            raise InputError(f"data.tokenizer={name} is no tokenizer.json: {error}") from None
        self.added = self._encoder.added if name else []
        self.fingerprint = digest(tokenizer.to_str()) if name else _BYTE_TOKENIZER_FINGERPRINT
        self.start, self.end, self.image, self.audio = self._encoder.special_ids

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
