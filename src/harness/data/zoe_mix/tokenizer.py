"""The tokenizer, with the special tokens that ChatML and media need."""

from tokenizers import Tokenizer, decoders, models

from harness.contracts.errors import InputError
from harness.contracts.workload import Preparation
from harness.data.tokenizer_file import load_tokenizer
from harness.storage.tables import digest

SPECIAL = ("<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|audio_pad|>")


class ChatTokenizer:
    def __init__(self, name: str | None, prep: Preparation) -> None:
        try:
            tokenizer = (
                _byte_tokenizer() if name is None else load_tokenizer(name, "data.tokenizer", prep)
            )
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
